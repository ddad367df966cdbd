"""The stored formats: run folders, checkpoints, model folders, sweep folders and the metrics log."""
