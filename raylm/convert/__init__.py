"""Import and export: models in the layouts of other libraries.

Start with `export.py` or `importing.py`, which read and write the files. `transformers_layout.py` and `rwkv_layout.py`
only translate settings and weights. `model_card.py` writes the README of an export.
"""
