"""Paths and URIs, locks, and the Hugging Face hub."""

from raylm.storage.place import Place, digest, in_uploaded_folder, is_uri, not_visible, storage_root, to_json

__all__ = ["Place", "digest", "in_uploaded_folder", "is_uri", "not_visible", "storage_root", "to_json"]
