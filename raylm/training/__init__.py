"""The training loop and its parts: one step, parallelism, optimizers, evaluation, saving and restoring.

Start with `loop.py`. Nothing here imports Ray or knows which family it trains.
"""
