"""Import and export: models in the layouts of other libraries.

Start with `export.py` or `importing.py`, which read and write the files. `transformers_config.py`,
`transformers_layout.py` and `rwkv_layout.py` only translate settings and weights. For an export,
`transformers_files.py` makes the configs and the tokenizer's files, `model_card.py` the README and `local_paths.py` the
provenance, and `destination.py` puts the folder in place.
"""
