"""What an operator is told about a run, and can do to it."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from .._engine.client.history import Checkpoint, History
from .._engine.client.info import RunInfo, RunReport, ScheduleInfo
from .._model.records import HALTED, OPEN, Status
from .._model.times import to_datetime
from .._model.waits import Wait, in_words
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


def waiting_for(report: RunReport, now: datetime) -> str:
    """`waiting_on`, with how far off its timer is in place of the date."""

    def with_distance(wait: Wait) -> Wait:
        return Wait("text", f"a timer due {relative(to_datetime(wait.at), now)}") if wait.kind == "due" else wait

    return in_words(tuple(map(with_distance, report.waits))) or ""


def awaited_signals(report: RunReport) -> list[str]:
    return [wait.name for wait in report.waits if wait.kind == "signal"]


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
