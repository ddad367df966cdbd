"""Groups sequences of unequal length into the forward passes of scoring and generation."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch

from raylm.models.structures import Cache
from raylm.ops.dispatch import device_type

T = TypeVar("T")


class PassSize(NamedTuple):
    positions: int  # The most that a pass holds, cached ones included. A longer sequence gets a pass of its own.
    overhead: int  # Starting a pass takes about as long as computing this many tokens.

    @classmethod
    def on(cls, device: torch.device) -> "PassSize":
        """A CPU has to read all weights in each pass. A GPU also waits for the host to launch each kernel."""
        return cls(positions=4096, overhead=64) if device_type(device) == "cpu" else cls(positions=8192, overhead=2048)


def batches_by_length(
    items: Iterable[T], length_of: Callable[[T], int], size: PassSize, cached: int = 0
) -> Iterator[list[T]]:
    """Yield batches, longest first. A batch ends when it is full, or when its padding costs more than another pass.

    Each item follows `cached` positions, which take memory but no time.
    """
    batch: list[T] = []
    padding = 0
    for item in sorted(items, key=length_of, reverse=True):
        if batch:
            longest = length_of(batch[0])
            padding += longest - length_of(item)
            if padding > size.overhead or (len(batch) + 1) * (cached + longest) > size.positions:
                yield batch
                batch = []
                padding = 0
        batch.append(item)
    if batch:
        yield batch


def select_rows(cache: Cache, rows: list[int], device: torch.device) -> Cache:
    """Return a new cache with copies of these rows, which may repeat. It needs `Family.cache_is_batch_first`."""
    indices = torch.tensor(rows, device=device)
    selected = Cache(cache.length)
    for layer, tensors in cache.layers.items():
        selected.layers[layer] = {name: tensor.index_select(0, indices) for name, tensor in tensors.items()}
    return selected
