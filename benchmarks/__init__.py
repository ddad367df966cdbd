"""Each figure of docs/performance.md beside its baseline. See `python -m benchmarks --help`."""
