"""The benchmarks behind docs/performance.md. Each measures raylm beside a baseline.

Run `python -m benchmarks --help` for the options, and start reading at `measure`, which holds what they share.

- `throughput`: tokens per second of each family, and MFU. `srcn_baseline` holds one of its baselines.
- `time_to_loss`: training time to nanoGPT's loss. `nanogpt` is its baseline.
- `overhead`: what Ray Train costs. `empty_trainer` is its baseline for the start-up time.
- `preparation`: the speed and memory of tokenizing. `datatrove_baseline` is its baseline.
- `encoding`: preparing recordings, against real time and against the codec alone.
- `early_stopping`: ASHA against the full search.
- `drill`: recovery from killed processes.
"""
