"""What the loop tells whoever started it, and what it asks in return. It imports without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raylm.storage import Place


@dataclass(frozen=True)
class Started:
    step: int
    steps: int
    parameters: int
    flops_per_token: float
    tokens_per_step: float
    epochs: dict[str, float]  # By source, at the end of the run.
    workers: int
    device: str
    precision: str


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float | None
    tokens_per_s: float


@dataclass(frozen=True)
class Recorded:
    record: dict[str, Any]  # As in metrics.jsonl.


@dataclass(frozen=True)
class Sampled:
    record: dict[str, Any]  # As in samples.jsonl.


@dataclass(frozen=True)
class Saved:
    step: int


@dataclass(frozen=True)
class WorkersPlaced:
    group: str  # The cluster's name for what the workers hold.


@dataclass(frozen=True)
class Notice:
    text: str
    is_warning: bool = False


Event = Started | Stepped | Recorded | Sampled | Saved | WorkersPlaced | Notice
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Hooks:
    tell: Listener = lambda event: None  # Called by the leader only.
    should_stop: Callable[[], bool] = lambda: False  # Asked by the leader after each step.
    saved: Callable[[Place, int], None] = lambda place, step: None  # Called by all workers, for each checkpoint.
