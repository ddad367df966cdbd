"""Where the cache is. This module stands alone so that `raylm cache` need not import pyarrow to find it."""

from raylm.storage import Place, storage_root


def cache_root(cache_dir: str | None) -> Place:
    """The folder that holds prepared data sets, given the value of `data.cache_dir`."""
    return Place.of(cache_dir) if cache_dir else storage_root() / "cache"
