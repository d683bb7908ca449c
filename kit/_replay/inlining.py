"""Making `wait_for` on Python 3.11 keep the order that it has on later Pythons.

Those run its coroutine in the caller's task. 3.11 uses a second task and a future, each of which costs a trip
through the ready queue, where other tasks would overtake. So their callbacks go to the front of the queue.
"""

import asyncio
from typing import Any

from .tasks import Task


class InlineTask(Task[Any]):
    def cancel(self, msg: Any = None) -> bool:
        with self.get_loop().jumping_the_queue():  # type: ignore[attr-defined]
            return super().cancel(msg)


class Relay(asyncio.Future[None]):
    """What `wait_for` itself waits on."""


def jumps_the_queue(subject: object) -> bool:
    """Whether the callbacks of this future do. A cancel from outside takes its turn, as it does later."""
    return type(subject) is InlineTask or (type(subject) is Relay and not subject.cancelled())
