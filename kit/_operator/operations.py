"""What an operator is told about a run, and can do to it."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from .._engine.client.history import Checkpoint, History
from .._engine.client.info import RunInfo, ScheduleInfo
from .._model.records import HALTED, OPEN, Status
from .text import duration, relative

Repair: TypeAlias = Literal["pause", "resume", "cancel", "terminate"]

APPLIES_TO: dict[Repair, tuple[Status, ...]] = {
    "pause": (Status.PENDING, Status.RUNNING, Status.WAITING),
    "resume": (*HALTED, Status.FAILED),
    "cancel": OPEN,
    "terminate": OPEN,
}
MESSAGES = ("signal", "request", "set_aside")
"""The kinds of checkpoint whose `began` is when someone sent them."""
_SIGNAL = re.compile(r"signal '([^'\\]+)'")
_DUE = re.compile(r"(?<=timer )at (\d{4}-\d\d-\d\dT[\d:]{8}\+00:00)(?=$|[,;] )")
DONE = {"pause": "Paused", "resume": "Resumed", "cancel": "Asked to cancel", "terminate": "Terminated"}


def outcome(repair: Repair, before: Status, subject: str) -> str:
    """What a repair did to a run that had the status `before`."""
    if repair == "pause" and before is Status.BLOCKED:
        return f"Now {subject} stays blocked until it is resumed, even after a deploy."
    if before not in APPLIES_TO[repair]:
        return f"Nothing to {repair}: {subject} is {before}."
    if repair == "cancel" and before in HALTED:
        return f"Asked to cancel {subject}. It was {before}, so any clean-up waits until it is resumed."
    return f"{DONE[repair]} {subject}."


def waiting_for(info: RunInfo, now: datetime) -> str:
    """`waiting_on`, with how far off its timer is in place of the date."""

    def distance(found: re.Match[str]) -> str:
        try:
            return f"due {relative(datetime.fromisoformat(found[1]), now)}"
        except ValueError:  # It was part of a name.
            return found[0]

    return _DUE.sub(distance, info.waiting_on or "")


def awaited_signals(info: RunInfo) -> list[str]:
    return _SIGNAL.findall(info.waiting_on or "")


def age(info: RunInfo, now: datetime) -> str:
    return duration((info.closed_at or now) - info.created_at)


def rhythm(schedule: ScheduleInfo) -> str:
    if schedule.every is not None:
        return f"every {duration(timedelta(seconds=schedule.every))}"
    return f"{schedule.cron} ({schedule.tz})"


def ending(history: History) -> Checkpoint | None:
    """The checkpoint that holds a closed run's result or traceback."""
    return history[len(history.turns)] if history.ending else None


def is_error(checkpoint: Checkpoint) -> bool:
    """A run that was cancelled, say, has only that word for an error, and its kind says as much."""
    return checkpoint.error not in (None, checkpoint.kind)


def remarks(checkpoint: Checkpoint) -> Iterable[str]:
    if checkpoint.attempt and (checkpoint.attempt > 1 or checkpoint.kind == "attempt"):
        yield f"attempt {checkpoint.attempt}"
    if checkpoint.unread:
        yield "unread"
    if checkpoint.superseded:
        yield "superseded"
