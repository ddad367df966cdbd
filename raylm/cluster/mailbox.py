"""The actor through which a run's workers and its driver talk. It imports little, so that it starts quickly."""

import asyncio
from typing import Any, NamedTuple


class Arrived(NamedTuple):
    node: str
    group: str  # The workers' placement group.


class Ended(NamedTuple):
    finished: bool


class Failed(NamedTuple):
    """An error that a restart would only repeat."""

    error: Exception


class Mailbox:
    def __init__(self) -> None:
        self.letters: list[Any] = []
        self.has_letters, self.should_stop = asyncio.Event(), asyncio.Event()

    async def post(self, letter: Any) -> None:
        self.letters.append(letter)
        self.has_letters.set()

    async def take(self) -> list[Any]:
        await self.has_letters.wait()
        self.has_letters.clear()
        letters, self.letters = self.letters, []
        return letters

    async def ask_to_stop(self) -> None:
        self.should_stop.set()

    async def wait_for_stop(self) -> None:
        await self.should_stop.wait()
