"""Runs a function on the cluster, once for each item or once for each worker.

Ray Data serves only as a parallel `map`. Its own readers are not used, because they silently misread ordinary files.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray.data

from raylm.cluster.resources import WorkerResources, data_node_selector
from raylm.errors import RaylmError

TASK_MEMORY_BYTES = 1 << 30  # What a packing task needs at most. Ray then starts no more of them than a node can hold.


def map_in_order(function: Callable[[Any], Any], items: Sequence[Any], gpus: int = 0) -> Iterator[Any]:
    """Yield `function(item)` for each item, in the items' order. With `gpus`, each call has one of that many GPUs."""

    # Items and results travel as pickled bytes, so that Ray Data does not convert them to Arrow types.
    def apply(row: dict[str, bytes]) -> dict[str, bytes]:
        result = _result_or_error(function, pickle.loads(row["item"]))
        return {"result": pickle.dumps(result)}

    rows = [{"item": pickle.dumps(item)} for item in items]
    dataset = ray.data.from_items(rows, override_num_blocks=len(items))
    dataset.context.execution_options.preserve_order = True
    dataset.context.execution_options.label_selector = None if gpus else data_node_selector()
    dataset.context.enable_progress_bars = False

    if gpus:
        # Ray ends a process after each task that used a GPU. An actor keeps what the function has loaded there.
        class Actor:
            def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
                return apply(row)

        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=min(gpus, len(items)))
        results = dataset.map(Actor, compute=pool, num_gpus=1)
    else:
        results = dataset.map(apply, memory=TASK_MEMORY_BYTES)
    batches: Any = results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow")
    for batch in batches:
        for pickled in batch["result"].to_pylist():
            yield _raise_if_error(pickle.loads(pickled))


def call_on_each_worker(function: Callable[[int, int], Any], resources: WorkerResources) -> list[Any]:
    """Return `function(rank, world_size)` for each rank. Each call is a Ray task with one worker's resources."""
    world_size = min(resources.max_workers, resources.capacity)
    task = ray.remote(_result_or_error).options(
        num_cpus=resources.per_worker["CPU"],
        num_gpus=resources.per_worker.get("GPU", 0),
    )
    results = ray.get([task.remote(function, rank, world_size) for rank in range(world_size)])
    return [_raise_if_error(result) for result in results]


def _result_or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, but return a `RaylmError` as a value. If it were raised, Ray would add a traceback to it."""
    try:
        return function(*arguments)
    except RaylmError as error:
        return error


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, RaylmError):
        raise result
    return result
