"""Ray Data as `map`. Its own readers are not used, since they silently misread ordinary files."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray.data

from raylm.errors import RaylmError


def map_in_order(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    def work(row: dict[str, bytes]) -> dict[str, bytes]:
        try:
            result = function(pickle.loads(row["item"]))
        except RaylmError as error:  # Brought back as a value, so that the user gets its message and no more.
            result = error
        return {"result": pickle.dumps(result)}

    rows = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items))
    context = rows.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    for batch in rows.map(work).iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
        for result in map(pickle.loads, batch["result"].to_pylist()):  # type: ignore[call-overload]
            if isinstance(result, RaylmError):
                raise result
            yield result
