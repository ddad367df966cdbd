"""What each command does, from its settings to its result, and what the terminal and the trackers show.

Start with `pretraining.py`, which is the whole of `raylm pretrain`.

- `jobs.py` turns settings into the `Job` that workers train, with help from `continuing.py` and `provenance.py`.
- `stopping.py` turns Ctrl-C, SIGTERM and `raylm stop` into a stop request.
- `monitor.py` shows the training loop's events on the terminal, and `tracker.py` sends them to Weights & Biases.
- `planning.py` is `raylm plan`, `batches.py` is `raylm prepare --step`, and `sweep/` is `raylm sweep`.
"""
