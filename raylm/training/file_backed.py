"""Building a model that does not fit into memory, by keeping its large tensors in temporary files.

The constructor runs unchanged and draws the same random numbers as ever, so this serves any family. A tensor that is
never written to, as when weights will be loaded instead, takes no room on the disk either.
"""

import mmap
import resource
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIN_BYTES = 1 << 20


class FileBackedTensors(TorchDispatchMode):
    """Moves each large new tensor to a memory-mapped file, and takes it out of memory again after each use."""

    def __init__(self) -> None:
        super().__init__()
        self._maps: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()  # By address.
        # Each mapping keeps a file open, and a large model has more tensors than the usual soft limit of 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if hard_limit != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        if _is_large(result) and result.untyped_storage().data_ptr() not in addresses:
            result = self._in_file(result, has_values=func is not torch.ops.aten.empty.memory_format)
            addresses.add(result.data_ptr())

        for address in addresses:
            if address in self._maps:
                self._maps[address].madvise(mmap.MADV_DONTNEED)  # The file keeps the content.
        return result

    def _in_file(self, tensor: Tensor, *, has_values: bool) -> Tensor:
        with tempfile.TemporaryFile(prefix="raylm-") as file:
            file.truncate(tensor.nbytes)
            mapped = mmap.mmap(file.fileno(), tensor.nbytes)
        storage = torch.frombuffer(mapped, dtype=tensor.dtype).untyped_storage()
        moved = torch.empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape, tensor.stride())
        self._maps[moved.data_ptr()] = mapped
        return moved.copy_(tensor) if has_values else moved


def _is_large(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_cpu and result.is_contiguous() and result.nbytes >= MIN_BYTES
