"""The statuses that a stored run can move between. Every change of status passes through `move`."""

from typing import Literal, TypeAlias

from .._model.records import OPEN, Status
from .._model.waits import Waits
from .rows import RunRow
from .transaction import Transaction

Move: TypeAlias = Literal[
    "claim", "release", "requeue", "pause", "block", "resume", "resume to wait", "resume to queue",
    "completed", "failed", "cancelled", "terminated", "timed_out",
]  # fmt: skip

_PENDING, _RUNNING, _WAITING = Status.PENDING, Status.RUNNING, Status.WAITING
_PAUSED, _BLOCKED, _FAILED = Status.PAUSED, Status.BLOCKED, Status.FAILED
_STAYS_HALTED = {_PAUSED: _PAUSED, _BLOCKED: _BLOCKED}

MOVES: dict[Move, dict[Status, Status]] = {
    "claim": {_PENDING: _RUNNING, _WAITING: _RUNNING},
    "release": {_RUNNING: _WAITING} | _STAYS_HALTED,
    "requeue": {_RUNNING: _PENDING} | _STAYS_HALTED,
    "pause": {_PENDING: _PAUSED, _RUNNING: _PAUSED, _WAITING: _PAUSED} | _STAYS_HALTED,
    "block": dict.fromkeys(OPEN, _BLOCKED),
    "resume": {_PAUSED: _RUNNING, _BLOCKED: _RUNNING},
    "resume to wait": {_PAUSED: _WAITING, _BLOCKED: _WAITING},
    "resume to queue": {_PAUSED: _PENDING, _BLOCKED: _PENDING, _FAILED: _PENDING},
    "completed": dict.fromkeys(OPEN, Status.COMPLETED),
    "failed": dict.fromkeys(OPEN, _FAILED),
    "cancelled": dict.fromkeys(OPEN, Status.CANCELLED),
    "terminated": dict.fromkeys(OPEN, Status.TERMINATED),
    "timed_out": dict.fromkeys(OPEN, Status.TIMED_OUT),
}


def move(tx: Transaction, row: RunRow, how: Move) -> None:
    """What the run waited for goes with its old status."""
    try:
        row.status = MOVES[how][row.status]
    except KeyError:
        raise AssertionError(f"run {row.id!r} is {row.status}, from which there is no move {how!r}") from None
    set_waits(tx, row, ())


def set_waits(tx: Transaction, row: RunRow, waits: Waits, stalled_at: int | None = None) -> None:
    """The time for which a run is stalled does not count towards its timeout."""
    details = row.details
    if details.stalled_at is not None and stalled_at != details.stalled_at:
        details.suspended += max(0, tx.now - details.stalled_at)
    details.waits, details.stalled_at, details.waits_as_text = waits, stalled_at, None
    tx.save(row)
