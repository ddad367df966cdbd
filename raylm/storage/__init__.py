"""Access to files, whether they are on a local disk or in an object store. Nothing here imports torch.

Start with `place.py`, whose `Place` is a path or a URI with atomic writes. The other modules serve it or build on it:

    object_store, hub_store   S3 and GCS, and hf:// URIs; `remote` has what they share
    outages                   waiting for a store that does not answer
    lock                      keeps two processes from writing to one folder
    hub                       downloads tokenizers and models from the Hugging Face hub
"""

from raylm.storage.place import Place, digest, in_uploaded_folder, is_uri, not_visible, storage_root, to_json

__all__ = ["Place", "digest", "in_uploaded_folder", "is_uri", "not_visible", "storage_root", "to_json"]
