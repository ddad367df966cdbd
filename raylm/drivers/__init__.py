"""What each command does, from its settings to its result, and what the terminal and the trackers show.

Start with `pretraining.py`, which is the whole of `raylm pretrain`.

- `jobs.py` turns settings into the `Job` that workers train, with help from `continuing.py` and `provenance.py`.
- `stopping.py` turns Ctrl-C, SIGTERM and `raylm stop` into a stop request.
- `monitor.py` shows the training loop's events on the terminal, and `trackers/` sends them to trackers.
- `planning.py` is `raylm plan`, and `batches.py` is `raylm prepare --step`.
- `sweep/`, `compare/` and `check/` are the commands of those names.
"""
