"""Loading the next batch in a thread while the GPU trains on the current one."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def load_batches(load: Callable[[int], T], steps: range, device: torch.device) -> Generator[T, None, None]:
    """Yield `load(step)` for each step."""
    if device.type == "cpu":
        # On a CPU, a loader thread would only compete with the model for the same cores.
        yield from map(load, steps)
        return
    with ThreadPoolExecutor(max_workers=1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        yield from prefetched(pool, load, steps)


def prefetched(pool: Executor, load: Callable[[int], T], steps: range) -> Iterator[T]:
    """Like `map(load, steps)`, but the pool is always working on the next step."""
    if not steps:
        return
    current = pool.submit(load, steps[0])
    for step in steps[1:]:
        upcoming = pool.submit(load, step)
        yield current.result()
        current = upcoming
    yield current.result()
