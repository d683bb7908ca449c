"""Tracebacks as they are stored: the user's frames only, in one chain across steps and runs."""

import os
import re
from itertools import dropwhile
from traceback import StackSummary, TracebackException

_KIT = __file__.removesuffix(os.path.join("_model", "values", "tracebacks.py"))
_THREAD_POOL = f"{os.sep}anyio{os.sep}"
_FIRST_LINKS, _LAST_LINKS = 4, 3
_BETWEEN_LINKS = "\n\nThe above exception was the direct cause of the following exception:\n\n"
_GAP = "(The exceptions in the middle of this chain are left out.)"
# Python draws a box around each member of an exception group, and so around the chain that the member brings.
_BOX_MARGIN = re.compile(r"^(?: +\| ?)+", re.MULTILINE)
_BOX_BOTTOM = re.compile(r"^ +\+-{36}\n", re.MULTILINE)
_BOX_TOP = "+-+---------------- 1 ----------------\n"


class OriginalTraceback(Exception):
    """The cause of a rebuilt exception, so that a printed traceback shows where it was first raised."""

    __module__ = "kit"


def as_cause(trace: str) -> OriginalTraceback:
    return OriginalTraceback(f"\n{_shortened(trace).rstrip()}")


def _shortened(trace: str) -> str:
    """The origin and the last links of a long chain.

    Each run that a failure passes through adds a link and stores the chain, so whole chains would take space that
    grows with the square of a family's depth.
    """
    links = _BOX_MARGIN.sub("", trace).split(_BETWEEN_LINKS)
    if len(links) <= _FIRST_LINKS + 1 + _LAST_LINKS:
        return trace
    origin = links[0].rpartition(_BOX_TOP)[2]
    return _BOX_BOTTOM.sub("", _BETWEEN_LINKS.join([origin, *links[1:_FIRST_LINKS], _GAP, *links[-_LAST_LINKS:]]))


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
