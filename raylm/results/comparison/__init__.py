"""From the finished runs of `raylm compare` to its answer. Nothing here needs torch or Ray.

Start with `records.py`, which holds what the driver hands over, and `analysis.py`, which makes a `Comparison` of it.

- `cells.py` groups the runs. `verdicts.py` compares them with the statistics of `intervals.py`.
- `ladder.py` fits a law to each candidate's sizes, with `raylm/results/scaling.py`.
- `result.py` is the `Comparison`. `tables.py` and `wording.py` lay out its numbers.
- `files.py` writes the folder's files, with `figure.py` and its `fonts.py`, `latex.py` and `report.py`.
"""
