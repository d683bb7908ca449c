"""Clearing a workflow's stacks: at its end, for `continue_as_new`, and to free its memory."""

import asyncio
from typing import Any

from .tasks import PatientFuture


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
