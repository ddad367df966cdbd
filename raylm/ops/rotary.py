"""Rotary positions: components (2j, 2j + 1) of a head turn by position × frequency j."""

from functools import lru_cache

import torch
from torch import Tensor

from raylm.ops import wide


def frequencies(size: int, base: float) -> tuple[float, ...]:
    return tuple(base ** (-2 * pair / size) for pair in range(size // 2))


def turns(rates: tuple[float, ...], start: int, length: int, like: Tensor) -> Tensor:
    """Cosines and sines as [length, 1, pairs, 2]. They are no buffer of a module, so no cast can round them."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return _table(rates, 1 << (start + length).bit_length(), like.device, dtype)[start : start + length]


@lru_cache(maxsize=32)
def _table(rates: tuple[float, ...], length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        angles = torch.outer(torch.arange(length, dtype=torch.float64), torch.tensor(rates, dtype=torch.float64))
        return torch.stack([angles.cos(), angles.sin()], -1)[:, None].to(device, dtype)


def rotate_plain(x: Tensor, turns: Tensor) -> Tensor:
    """x is [batch, length, heads, size]."""
    (a, b), (cos, sin) = wide(x).unflatten(-1, (-1, 2)).unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """`rotate_plain` as one complex product. The compiler has no complex numbers, and fuses the plain form anyway."""
    if torch.compiler.is_compiling():
        return rotate_plain(x, turns)
    pairs = wide(x).unflatten(-1, (-1, 2))
    if pairs.storage_offset() % 2 or any(stride % 2 for stride in pairs.stride()[:-1]):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2).to(x.dtype)
