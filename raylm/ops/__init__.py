"""Fast paths, each beside the plain twin that it is tested against."""

import torch


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 at least; float64 stays."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(tensor: torch.Tensor) -> torch.autocast:
    """A block in which autocast leaves products on this tensor's device alone."""
    return torch.autocast(tensor.device.type, enabled=False)


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which autocast would multiply this tensor."""
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype
