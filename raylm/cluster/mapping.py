"""Ray Data as `map`. Its own readers are not used, since they silently misread ordinary files."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray.data

from raylm.cluster.resources import WorkerResources
from raylm.errors import RaylmError


def map_in_order(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    def work(row: dict[str, bytes]) -> dict[str, bytes]:
        return {"result": pickle.dumps(_caught(function, pickle.loads(row["item"])))}

    rows = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items))
    context = rows.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    batches: Any = rows.map(work).iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow")
    for batch in batches:
        yield from (_raised(pickle.loads(result)) for result in batch["result"].to_pylist())


def on_each_worker(function: Callable[[int, int], Any], crew: WorkerResources) -> list[Any]:
    workers = min(crew.most, crew.capacity)
    task = ray.remote(_caught).options(num_cpus=crew.resources["CPU"], num_gpus=crew.resources.get("GPU", 0))
    return [*map(_raised, ray.get([task.remote(function, rank, workers) for rank in range(workers)]))]


def _caught(function: Callable[..., Any], *arguments: Any) -> Any:
    """An error that raylm explains comes back as a value, so that the user gets its message and no more."""
    try:
        return function(*arguments)
    except RaylmError as error:
        return error


def _raised(result: Any) -> Any:
    if isinstance(result, RaylmError):
        raise result
    return result
