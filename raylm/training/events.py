"""The events that the loop emits, and the hooks through which its caller follows and stops it.

Under Ray, events are pickled and sent to the driver, which shows them. So this module imports no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raylm.storage import Place


@dataclass(frozen=True)
class Started:
    """Training begins, or resumes after `step` steps."""

    step: int
    steps: int
    parameters: int
    flops_per_token: float
    tokens_per_step: float
    epochs: dict[str, float]  # For each source of the data, at the end of the run.
    workers: int
    device: str
    precision: str


@dataclass(frozen=True)
class Stepped:
    """A step is done. It has no loss if its update was skipped."""

    step: int
    loss: float | None
    tokens_per_s: float


@dataclass(frozen=True)
class Recorded:
    """A record was added to metrics.jsonl."""

    record: dict[str, Any]


@dataclass(frozen=True)
class Sampled:
    """A record was added to samples.jsonl."""

    record: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    """The checkpoint of this step is complete."""

    step: int


@dataclass(frozen=True)
class WorkersPlaced:
    """Ray has reserved the workers' resources, in the placement group with this id."""

    group: str


@dataclass(frozen=True)
class Notice:
    """A message for the user."""

    text: str
    is_warning: bool = False


Event = Started | Stepped | Recorded | Sampled | Saved | WorkersPlaced | Notice
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Hooks:
    # Rank 0 calls this with each event.
    on_event: Listener = lambda event: None
    # This is called in each step. If it returns True on rank 0, all ranks save and stop after that step.
    should_stop: Callable[[], bool] = lambda: False
    # Every rank calls this after each checkpoint, with the checkpoint's folder and its step's metrics.
    saved: Callable[[Place, dict[str, Any]], None] = lambda place, metrics: None
