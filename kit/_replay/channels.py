"""Signals and requests inside a run.

A message stays in the stored inbox until a task waits for one of its name. It then moves to the buffer
and wakes that task, and leaves the buffer only as `receive` returns.
"""

import asyncio
from collections import deque
from typing import Any, TypeAlias

from .._model.records import Message
from .._model.values.codec import Codec

ChannelKey: TypeAlias = tuple[str, bool]
"""A name, and whether it is a request's."""


class Channel:
    def __init__(self) -> None:
        self.buffer: deque[tuple[Message, Codec, Any]] = deque()
        """Each message, with the value that one receiver's codec made of it."""
        self.receivers: dict[asyncio.Future[None], Codec] = {}

    def wanted_as(self) -> Codec | None:
        """The type that the longest-waiting receiver expects, if any is waiting."""
        return next((codec for waiter, codec in self.receivers.items() if not waiter.done()), None)

    def wake(self) -> None:
        """Wake the longest-waiting receiver, if there is something for it."""
        if self.buffer and (waiter := next((w for w in self.receivers if not w.done()), None)):
            waiter.set_result(None)
