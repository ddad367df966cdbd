"""The numerical kernels of the models, and helpers for choosing their precision.

Each op has a fast path and a plain twin. The twin, whose name ends in `_plain`, is the reference implementation: it
is written to be read, and the tests compare the fast path's outputs and gradients with it. Start with `dispatch.py`,
which lists the fast paths and decides where each is used.
"""

import torch


def upcast(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a half-precision tensor to float32. A float32 or float64 tensor is returned as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: torch.Tensor) -> torch.autocast:
    """Return a context manager that turns autocast off on this tensor's device."""
    return torch.autocast(tensor.device.type, enabled=False)


def matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with this tensor would run under the current autocast setting."""
    device_type = tensor.device.type
    can_be_cast = tensor.dtype != torch.float64 and device_type != "meta"  # For "meta", even asking is an error.
    if can_be_cast and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


# Released names, which users' stored families may import.
wide = upcast
product_dtype = matmul_dtype
