"""What users are told about runs and schedules, as dataclasses so that a web framework can return them."""

from dataclasses import dataclass, fields
from datetime import datetime
from functools import partial
from operator import attrgetter

from ..._model.records import Status
from ..._model.times import SECOND, to_datetime
from ..._model.waits import Wait, Waits, in_words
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
class RunReport(RunInfo):
    """For the command and the dashboard."""

    waits: Waits
    """What `waiting_on` puts in words."""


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


async def reports(rows: list[RunRow], committer: Committer, now: int) -> list[RunReport]:
    needs_an_engine = any(row.closed_at is None and not row.halted for row in rows)
    live = await live_engines(committer) if needs_an_engine else []
    return [_report(row, _waits(row, live, now)) for row in rows]


def public(report: RunReport) -> RunInfo:
    return RunInfo(*_public_fields(report))


_public_fields = attrgetter(*(field.name for field in fields(RunInfo)))


def _report(row: RunRow, waits: Waits) -> RunReport:
    details = row.details
    started_at, closed_at = (None if at is None else to_datetime(at) for at in (details.started_at, row.closed_at))
    return RunReport(
        row.id, row.workflow, row.status, row.parent, in_words(waits), details.error, to_datetime(row.created_at),
        started_at, closed_at, row.queue, row.queue_key, row.priority, details.attempt, waits,
    )  # fmt: skip


def _waits(row: RunRow, live: list[engines.Serves], now: int) -> Waits:
    details = row.details
    if row.closed_at is not None:
        return ()
    if row.halted:
        return (Wait("resume"),)
    waits = details.waits if details.waits_as_text is None else (Wait("text", details.waits_as_text),)
    if row.gate == Gate.HELD:
        waits = (Wait("key", row.queue_key or "", row.queue),)
    elif row.gate == Gate.READY and not details.admitted:
        waits = (Wait("queue", target=row.queue),)
    elif row.status is Status.PENDING and details.not_before > now:
        waits = (Wait("delay" if details.attempt == 1 else "attempt", at=details.not_before),)
    is_served = any(row.workflow in it.workflows and row.queue in it.queues for it in live)
    return waits if is_served else (*waits, Wait("unserved", row.workflow, row.queue))
