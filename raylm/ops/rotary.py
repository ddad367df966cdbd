"""Rotary position embedding (RoPE): components (2j, 2j + 1) of each head are rotated by position × frequency j.

Source: Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding" (2021).

Shapes:
    x       [batch, length, heads, head_size]
    table   [length, 1, head_size / 2, 2], the cosine and the sine of each angle; the 1 broadcasts over the heads
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from raylm.ops import upcast
from raylm.ops.dispatch import is_simulating, use_fast_path
from raylm.ops.trials import Trial, TrialSetup

CACHED_TABLES = 32  # Each model needs one table for each power of two up to its context, at most.


def rotary_frequencies(size: int, base: float) -> tuple[float, ...]:
    """Return the frequency, in radians per position, of each pair of components in a head of this size."""
    return tuple(base ** (-2 * pair / size) for pair in range(size // 2))


def llama3_scaled(
    frequencies: tuple[float, ...], factor: float, original_context: int, low: float, high: float
) -> tuple[float, ...]:
    """Lower the slow frequencies, as Llama 3.1 does to extend its context.

    A frequency that completes fewer than `low` rotations within the original context is divided by `factor`. One that
    completes more than `high` is kept, and those in between are interpolated.
    """
    scaled = []
    for frequency in frequencies:
        rotations = original_context * frequency / math.tau
        if rotations <= low:
            kept = 0.0
        elif rotations >= high:
            kept = 1.0
        else:
            kept = (rotations - low) / (high - low)
        scaled.append(frequency * (kept + (1 - kept) / factor))
    return tuple(scaled)


def rotary_table(frequencies: tuple[float, ...], start: int, length: int, like: Tensor) -> Tensor:
    """Return the table for `length` positions from `start`, on the device of `like` and in at least float32.

    The table is cached here and is not a module's buffer, because casting the module to half precision would round it.
    """
    dtype = torch.promote_types(like.dtype, torch.float32)
    end = start + length
    next_power_of_two = 1 << end.bit_length()  # Decoding then reuses one table for many tokens.
    make_table = _cached_table.__wrapped__ if is_simulating() else _cached_table  # A fake tensor must not be cached.
    return make_table(frequencies, next_power_of_two, like.device, dtype)[start:end]


@lru_cache(maxsize=CACHED_TABLES)
def _cached_table(frequencies: tuple[float, ...], length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Training may reuse a table that was first built during inference, and autograd rejects inference tensors.
    with torch.inference_mode(False):
        positions = torch.arange(length, dtype=torch.float64)
        angles = torch.outer(positions, torch.tensor(frequencies, dtype=torch.float64))
        table = torch.stack([angles.cos(), angles.sin()], -1)
        return table[:, None].to(device, dtype)


def apply_rotary_plain(x: Tensor, table: Tensor) -> Tensor:
    even, odd = upcast(x).unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table.unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return rotated.flatten(-2).to(x.dtype)


def apply_rotary(x: Tensor, table: Tensor) -> Tensor:
    """Compute `apply_rotary_plain` as a single product of complex numbers."""
    if not use_fast_path("rotary", x):
        return apply_rotary_plain(x, table)

    pairs = upcast(x).unflatten(-1, (-1, 2))
    if not _can_view_as_complex(pairs):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    rotated = torch.view_as_complex(pairs) * torch.view_as_complex(table)
    return torch.view_as_real(rotated).flatten(-2).to(x.dtype)


def _can_view_as_complex(pairs: Tensor) -> bool:
    """`torch.view_as_complex` needs every pair to start at an even offset in the tensor's storage."""
    return pairs.storage_offset() % 2 == 0 and all(stride % 2 == 0 for stride in pairs.stride()[:-1])


def trial(setup: TrialSetup) -> Trial:
    batch, length, heads, head_size = setup.size(small=(2, 16, 2, 64), cpu=(16, 128, 4, 64), gpu=(8, 1024, 12, 128))
    x = setup.randn(batch, length, heads, head_size)
    table = rotary_table(rotary_frequencies(head_size, base=10000.0), start=0, length=length, like=x)
    return Trial(
        fast=lambda x: apply_rotary(x, table),
        twin=lambda x: apply_rotary_plain(x, table),
        inputs=(x,),
        shape=f"{batch} × {length} tokens, {heads} heads of {head_size}",
    )


# Released names, which users' stored families may import.
frequencies = rotary_frequencies


def turns(rates: tuple[float, ...], start: int, length: int, like: Tensor) -> Tensor:
    return rotary_table(rates, start, length, like)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    return apply_rotary(x, turns)


def rotate_plain(x: Tensor, turns: Tensor) -> Tensor:
    return apply_rotary_plain(x, turns)
