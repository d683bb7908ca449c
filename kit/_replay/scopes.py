"""Making anyio's cancel scopes repeatable, and letting the loop go idle under them.

A cancelled scope cancels its tasks in address order, and then polls, cancelling them again and again until
they have left it. On a real loop that busy wait ends because time passes. Here no time passes in a turn.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from . import stacks
from .handles import Handle
from .tasks import Task

_FUTILE_AFTER = 20
"""A task that comes back to one await this often absorbs cancels, as `asyncio.TaskGroup` does on its way out."""


class _Pace(IntEnum):
    EVERY_PASS = 0
    WHEN_IDLE = 1
    NEXT_TURN = 2


_USUAL_PACE = _Pace.EVERY_PASS  # Looking up an enum's member is slow on 3.11.


class Scopes:
    __slots__ = ("_countdown", "_fruitful", "_pace", "_ready", "polls", "wakeups")

    def __init__(self, ready: deque[Handle]) -> None:
        self.polls: list[Handle] = []
        self.wakeups: list[tuple[str, list[Handle]]] = []
        self._ready = ready
        self._countdown = 0
        self._pace = _USUAL_PACE
        self._fruitful = False

    def add_poll(self, handle: Handle) -> None:
        if not self.polls:
            self._countdown = len(self._ready)
        self.polls.append(handle)

    def poll_if_due(self, invoke: Callable[[Handle], None]) -> None:
        """Called before each callback, and once more when there is none."""
        ready, before = self._ready, len(self._ready)
        self._countdown -= 1
        if self._pace is not _Pace.NEXT_TURN and (not ready or (self._countdown < 0 and not self._pace)):
            polls, self.polls, self._fruitful = self.polls, [], False
            for handle in polls:
                invoke(handle)
            self._countdown = len(ready) - 1
            if self._fruitful:
                self._pace = _Pace.EVERY_PASS
            elif len(ready) > before:
                self._pace = _Pace(self._pace + 1)
        if not ready:
            self._pace = _Pace.EVERY_PASS

    @contextmanager
    def cancelling(self, task: Task[Any]) -> Iterator[None]:
        """Hold back what this wakes, to be put in task order."""
        place = [(frame.f_code, frame.f_lasti) for frame in stacks.suspended_frames(task.get_coro())]
        task.cancels_in_place = task.cancels_in_place + 1 if place == task.cancelled_in else 0
        task.cancelled_in = place
        self._fruitful |= task.cancels_in_place < _FUTILE_AFTER
        before = len(self._ready)
        yield
        woken = [self._ready.pop() for _ in range(len(self._ready) - before)]
        self.wakeups.append((task.branch.path, woken[::-1]))

    def release_wakeups(self) -> None:
        for _, woken in sorted(self.wakeups, key=lambda entry: entry[0]):
            self._ready += woken
        self.wakeups.clear()
