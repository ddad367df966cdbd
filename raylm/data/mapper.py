"""How preparing data hands its work to a cluster, without knowing of Ray."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol


class Mapper(Protocol):
    """Applies a function to each item, perhaps on a cluster, and gives the results in order. `map` is one."""

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterable[Any]: ...


class DeviceChoice(NamedTuple):
    """A function for a `Mapper`, with a twin for one that can give it a GPU."""

    on_cpu: Callable[[Any], Any]
    on_gpu: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        return self.on_cpu(item)
