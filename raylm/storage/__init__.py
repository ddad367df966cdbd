"""Access to files, whether they are on a local disk or in an object store. Nothing here imports torch.

Start with `place.py`, whose `Place` is a path or a URI with atomic writes. `lock.py` keeps two processes from writing
to one folder, and `hub.py` downloads from the Hugging Face hub.
"""

from raylm.storage.place import Place, digest, in_uploaded_folder, is_uri, not_visible, storage_root, to_json

__all__ = ["Place", "digest", "in_uploaded_folder", "is_uri", "not_visible", "storage_root", "to_json"]
