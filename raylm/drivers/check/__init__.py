"""`raylm check`: will this device, cluster and storage train, and how fast?

`driver.py` decides what runs where, `probes.py` holds the checks, and `findings.py` is their result.
"""
