"""Waiting out the outages of a remote store."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from raylm.errors import UserError
from raylm.terminal import duration, warn

T = TypeVar("T")

PATIENCE_VARIABLE = "RAYLM_STORAGE_PATIENCE"  # In seconds.
DEFAULT_PATIENCE_SECONDS = 900.0  # Half of `cluster.timeout`, for which the other workers wait.
# A store that has never answered this process more likely has a wrong address than an outage.
FIRST_CONTACT_SECONDS = 10.0
FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 15.0
QUIET_SECONDS = 5.0  # A shorter outage is not worth a warning.

_stores_that_answered: set[str] = set()
_is_patient = ContextVar("is_patient", default=True)


class Outage(OSError):
    """A request failed in a way that may pass. The store may have said how many seconds to wait."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def patiently(store: str, request: Callable[[], T]) -> T:
    """Return the request's result. While it raises `Outage`, repeat it with exponential back-off."""
    # This is read before there is an outage, so that a wrong value shows at the start and not hours into a run.
    full_patience = number_from_environment(PATIENCE_VARIABLE, DEFAULT_PATIENCE_SECONDS)
    started_at = time.monotonic()
    delay = FIRST_DELAY_SECONDS
    has_warned = False
    while True:
        try:
            result = request()
        except Outage as outage:
            if outage.retry_after:
                assume_reachable(store)
            waited = time.monotonic() - started_at
            patience = _patience(store, full_patience)
            if waited >= patience:
                raise
            if not has_warned and store in _stores_that_answered and waited + outage.retry_after > QUIET_SECONDS:
                warn(f"Waiting up to {duration(patience)} for {store}: {outage}")
                has_warned = True
            # The jitter keeps many workers from all coming back at the same moment.
            time.sleep(min(outage.retry_after + delay * random.uniform(0.5, 1.0), patience - waited))
            delay = min(2 * delay, MAX_DELAY_SECONDS)
        else:
            assume_reachable(store)
            return result


def assume_reachable(store: str) -> None:
    """Give a store the full patience. A worker does this for those that its driver has reached."""
    _stores_that_answered.add(store)


@contextmanager
def without_waiting() -> Iterator[None]:
    """A block in which this thread makes each request only once, for work that is repeated anyway."""
    token = _is_patient.set(False)
    try:
        yield
    finally:
        _is_patient.reset(token)


def _patience(store: str, full_patience: float) -> float:
    if not _is_patient.get():
        return 0.0
    return full_patience if store in _stores_that_answered else min(full_patience, FIRST_CONTACT_SECONDS)


def number_from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise UserError(f"{variable}={text} is not valid: it should be a number, such as {default:g}.")
