"""What users are told about runs and schedules, as dataclasses so that a web framework can return them."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..._model.records import Status
from ..._model.times import SECOND, to_datetime, to_text
from ..._store import engines
from ..._store.rows import Gate, RunRow
from ..._store.schedules import Listing
from ..base.committer import Committer


@dataclass(frozen=True, slots=True)
class RunInfo:
    id: str
    workflow: str
    status: Status
    parent: str | None
    waiting_on: str | None
    error: str | None
    created_at: datetime
    started_at: datetime | None
    closed_at: datetime | None
    queue: str
    queue_key: str | None
    priority: int
    attempt: int
    """Which try of the workflow's `retry` policy this is, from 1."""


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    name: str
    workflow: str
    cron: str | None
    every: float | None
    """In seconds."""
    tz: str
    overlap: str
    catch_up: int
    next_at: datetime
    last_run: str | None
    error: str | None = None
    """Why it is not ticking."""


def schedule_info(listing: Listing) -> ScheduleInfo:
    it, error = listing
    cron, every, tz = it.calendar.cron, it.calendar.every, it.calendar.tz
    return ScheduleInfo(
        it.name, it.invocation.workflow, cron, every and every / SECOND, tz,
        it.overlap, it.catch_up, to_datetime(it.next_tick), it.last_run, error,
    )  # fmt: skip


async def live_engines(committer: Committer) -> list[engines.Serves]:
    peers = [peer for peer in await committer.read(engines.peers) if peer.time_left >= 0]
    dead = await committer.patiently(partial(committer.database.dead, [peer.id for peer in peers]))
    return [peer.serves for peer in peers if peer.id not in dead]


async def run_infos(rows: list[RunRow], committer: Committer, now: int) -> list[RunInfo]:
    needs_an_engine = any(row.closed_at is None and not row.halted for row in rows)
    live = await live_engines(committer) if needs_an_engine else []
    return [_run_info(row, _waiting_on(row, live, now)) for row in rows]


def _run_info(row: RunRow, waiting_on: str | None) -> RunInfo:
    details = row.details
    started_at, closed_at = (None if at is None else to_datetime(at) for at in (details.started_at, row.closed_at))
    return RunInfo(
        row.id, row.workflow, row.status, row.parent, waiting_on, details.error, to_datetime(row.created_at),
        started_at, closed_at, row.queue, row.queue_key, row.priority, details.attempt,
    )  # fmt: skip


def _waiting_on(row: RunRow, live: list[engines.Serves], now: int) -> str | None:
    if row.closed_at is not None:
        return None
    if row.halted:
        return "resume"
    wait = row.details.waiting_on
    if row.gate == Gate.HELD:
        wait = f"earlier runs with the key {row.queue_key!r} in queue {row.queue!r}"
    elif row.gate == Gate.READY:
        wait = f"its turn in queue {row.queue!r}"
    elif row.status is Status.PENDING and row.details.not_before > now:
        wait = f"its {'start' if row.details.attempt == 1 else 'retry'} at {to_text(row.details.not_before)}"
    if not any(row.workflow in it.workflows and row.queue in it.queues for it in live):
        unserved = f"no live engine serves workflow {row.workflow!r} on queue {row.queue!r}"
        return f"{wait}; {unserved}" if wait else unserved
    return wait
