"""What raylm stores, and how it is read back. Nothing here imports torch.

Start with `run.py`, which lists the content of a run folder. `checkpoints.py`, `model_folder.py` and `metrics_log.py`
describe its parts, and `sweep_folder.py` a folder of runs. `job.py` holds what a worker needs to fill a run folder.
"""
