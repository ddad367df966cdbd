"""How preparing data hands its work to a cluster, without knowing of Ray."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Mapper(Protocol):
    """Applies a function to each item, perhaps on a cluster, and gives the results in order. `map` is one."""

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterable[Any]: ...


@dataclass(frozen=True)
class DeviceChoice:
    """A function for a `Mapper`, with a twin for one that can give it a GPU."""

    on_cpu: Callable[[Any], Any]
    on_gpu: Callable[[Any], Any]

    def __call__(self, item: Any) -> Any:
        return self.on_cpu(item)
