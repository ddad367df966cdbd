"""What can be done with a trained model or a run: load it, generate from it, evaluate it and report on it.

Start with `model.py`, which holds the `Model` that `raylm.load` returns.

- `finding.py` resolves the name that a user gives to a model folder.
- `scoring.py` is `raylm evaluate`.
- `report.py` is `raylm report`. It reads runs with `run_summary.py`, draws with `charts.py` and fills `report.html`.
"""
