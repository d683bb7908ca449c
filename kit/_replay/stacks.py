"""Finding the user's line, for messages."""

import asyncio
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import anyio

from .tasks import Branch

_KIT = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = tuple(
    path + os.sep for path in (_KIT, os.path.dirname(asyncio.__file__), os.path.dirname(anyio.__file__))
)
_CONTEXTLIB = os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")


def suspended_frames(awaitable: Any) -> Iterator[FrameType]:
    """The frames of a suspended coroutine, outermost first."""
    while awaitable is not None:
        frame = getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None)
        if frame is None:
            return
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def users_line(innermost_first: Iterable[tuple[FrameType, int | None]]) -> str | None:
    for frame, line in innermost_first:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_USERS) and path != _CONTEXTLIB:
            return f"{path}:{line} in {frame.f_code.co_name}"
    return None


def suspended_line(awaitable: Any) -> str | None:
    return users_line((frame, frame.f_lineno) for frame in reversed(list(suspended_frames(awaitable))))


def line_of(branch: Branch | None) -> str | None:
    """Where its task is suspended or, if that shows none of the user's code, where its creator is."""
    while branch is not None:
        if branch.tasks and (line := suspended_line(branch.tasks[0].get_coro())):
            return line
        branch = branch.parent
    return None


def raising_line(error: BaseException) -> str | None:
    return users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
