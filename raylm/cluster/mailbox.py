"""The actor through which a run's workers and its driver talk, and the messages that they send.

Workers post the training loop's events and the three messages below. The driver takes them, and can ask the workers
to stop. This module imports little, so that the actor starts quickly.
"""

import asyncio
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class WorkerArrived(NamedTuple):
    """A worker has started."""

    node_id: str
    placement_group_id: str


class LoopEnded(NamedTuple):
    """The training loop has returned, either at the run's end or because it was asked to stop."""

    finished: bool


class WorkerFailed(NamedTuple):
    """A worker met an error that a restart would only repeat."""

    error: Exception


class Mailbox:
    """Its methods are coroutines, so that a call that waits does not hold up the others."""

    def __init__(self) -> None:
        self.messages: list[Any] = []
        self.has_messages = asyncio.Event()
        self.should_stop = asyncio.Event()

    async def post(self, message: Any) -> None:
        self.messages.append(message)
        self.has_messages.set()

    async def take(self) -> list[Any]:
        """Wait until there is a message, then remove and return all that there are."""
        await self.has_messages.wait()
        self.has_messages.clear()
        messages = self.messages
        self.messages = []
        return messages

    async def ask_to_stop(self) -> None:
        self.should_stop.set()

    async def wait_for_stop(self) -> None:
        await self.should_stop.wait()


def start_mailbox() -> Any:
    """Start a mailbox on the driver's node, where it outlives the loss of any worker's node."""
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=this_node).remote()
