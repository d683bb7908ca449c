"""Clearing a workflow's stacks: at its end, for `continue_as_new`, and to free its memory."""

import asyncio
from typing import Any

from .loop import Loop
from .tasks import PatientFuture, Task


class Unloaded(BaseException):
    """Raised by durable calls while a run is unwound to free its memory."""


class Continuing(BaseException):
    """Unwinds a workflow that called `continue_as_new`."""


class Forever(PatientFuture[Any]):
    """Suspends code that will not unwind."""

    def cancel(self, msg: Any = None) -> bool:
        return True


def only_unwinding(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(only_unwinding, error.exceptions))
    return isinstance(error, asyncio.CancelledError | Continuing)


def is_continuing(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return only_unwinding(error) and error.subgroup(Continuing) is not None
    return isinstance(error, Continuing)


class Leftovers:
    """The tasks and generators that a workflow left running.

    A task is cancelled only once the tasks above it have ended. Until then it may be part of their
    clean-up, as a saga's compensations are, or about to get its one cancel from them. One that is
    cleaning up after a cancel is spared too, until it carries on, as it does after a timeout.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._unfinished: list[Task[Any]] = []
        self._spared: list[Task[Any]] = []

    def cancel(self) -> bool:
        """Cancel those whose time has come. Returns whether that gave the loop more to do."""
        while self._unfinished and self._unfinished[-1].done():
            self._unfinished.pop()
        if not self._unfinished:
            self._unfinished, self._spared = list(self._loop.tasks), list(self._loop.tasks)
        if not self._unfinished:
            self._loop.close_generators()
            self._unfinished = list(self._loop.tasks)
            return bool(self._unfinished)
        running = [task for task in self._spared if not task.done()]
        due = dict.fromkeys(task for task in running if task.is_orphan() and not task.is_cleaning_up())
        self._spared = [task for task in running if task not in due]
        for task in due:
            task.cancel()
        return bool(due)
