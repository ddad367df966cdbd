"""Runs at the start of each Python process of the tests, since conftest.py puts this folder on PYTHONPATH.

Importing torch and Ray creates many objects that never die. With Python's default threshold, a quarter of that
time goes into looking for garbage among them.
"""

import gc

gc.set_threshold(100_000)
