"""Tracebacks as they are stored: the user's frames only, in one chain across steps and runs."""

import os
from itertools import dropwhile
from traceback import StackSummary, TracebackException

_KIT = __file__.removesuffix(os.path.join("_model", "values", "tracebacks.py"))
_THREAD_POOL = f"{os.sep}anyio{os.sep}"


class OriginalTraceback(Exception):
    """The cause of a rebuilt exception, so that a printed traceback shows where it was first raised."""

    __module__ = "kit"


def as_cause(trace: str) -> OriginalTraceback:
    return OriginalTraceback(f"\n{trace.rstrip()}")


def from_users_frame(error: BaseException) -> BaseException:
    """`error`, whose traceback now begins where kit called the user's code."""
    trace = error.__traceback__
    while (
        trace
        and trace.tb_next
        and ((file := trace.tb_frame.f_code.co_filename).startswith(_KIT) or _THREAD_POOL in file)
    ):
        trace = trace.tb_next
    return error.with_traceback(trace)


def describe(error: BaseException) -> str:
    chain = [TracebackException.from_exception(error, lookup_lines=False)]
    for link in chain:
        chain += filter(None, [link.__cause__, link.__context__, *(link.exceptions or ())])
        frames = (frame for frame in link.stack if not frame.filename.startswith(_KIT))
        link.stack = StackSummary(dropwhile(lambda frame: _THREAD_POOL in frame.filename, frames))
    return "".join(chain[0].format()).replace("kit.OriginalTraceback: \n", "")
