"""From the finished runs of `raylm compare` to its answer. Nothing here needs torch or Ray.

Start with `records.py`, which holds what the driver hands over.
"""
