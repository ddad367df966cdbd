"""What can be done with a trained model or a run: load it, generate from it, evaluate it and report on it.

Start with `model.py`, which holds the `Model` that `raylm.load` returns.

- `voice.py` is the part of a model that speaks, and `speech.py` holds what it returns.
- `finding.py` resolves the name that a user gives to a model folder.
- `scoring.py` is `raylm evaluate`. `task_scores.py` formats the scores of tasks, and `lm_eval.py` offers a model to
  lm-eval.
- `status.py` is `raylm status`. It finds runs with `run_folders.py`, and `status_table.py` lays out its rows.
- `report.py` is `raylm report`. It reads runs with `run_summary.py`, groups them with `comparability.py`, chooses
  charts with `report_charts.py`, draws them with `charts.py`, decodes speech with `report_samples.py` and fills
  `report.html` through `pages.py`.
- `comparison/` turns the runs of `raylm compare` into verdicts and files.
- `scaling.py` is `raylm.fit_scaling`, and `scaling_solver.py` its optimizer.
- `cache.py` is `raylm cache`. `cache_entries.py` says what a cache holds, and `cache_needs.py` who uses it.
"""
