"""Schedules. A tick starts its run and moves the schedule on in one transaction, so it happens once."""

import logging
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from .._model.calendar import Calendar
from .._model.effects import Invocation, StartOptions
from .._model.records import Record, derive, encode
from .._model.times import SECOND, to_datetime
from . import lifecycle
from .schema import SCHEDULES
from .seam import Rows, Sql
from .transaction import Transaction

log = logging.getLogger("kit")
Overlap: TypeAlias = Literal["skip", "buffer", "cancel", "allow"]
_MISSED_AFTER = 60 * SECOND
_STRANDED = 0
"""The `wake_at` of a schedule that came due on a host without its zone. It stays due, for any host that has it."""
_LOOK_FOR_ZONES_EVERY = 60 * SECOND
_SAVE = SCHEDULES.upsert()


class Schedule(Record):
    name: str
    seed: str
    invocation: Invocation
    options: StartOptions
    calendar: Calendar
    jitter: int
    overlap: Overlap
    catch_up: int
    next_tick: int = 0
    last_run: str | None = None
    catching_up_to: int | None = None
    """Set while missed ticks take turns, because their runs must not overlap."""


class Listing(NamedTuple):
    schedule: Schedule
    error: str | None


def _readable(found: Rows) -> Iterator[Schedule]:
    """A damaged schedule is left out, so that the others go on and declaring it again repairs it."""
    for name, body in found:
        try:
            yield msgspec.msgpack.decode(body, type=Schedule)
        except (msgspec.DecodeError, TypeError):
            log.error("schedule %r is damaged and will not tick; declare it again with engine.schedule()", name)


async def listed(sql: Sql) -> list[Listing]:
    found = await sql.fetch("SELECT name, schedule, wake_at FROM kit_schedules ORDER BY name")
    stranded = {name for name, _, wake_at in found if wake_at == _STRANDED}
    schedules = _readable([(name, body) for name, body, _ in found])
    return [Listing(it, _why_stranded(it) if it.name in stranded else None) for it in schedules]


def _why_stranded(schedule: Schedule) -> str:
    return (
        f"it is held up, because an engine lacks the time zone {schedule.calendar.tz!r}; "
        "upgrade the tzdata package there, or declare the schedule with another tz="
    )


async def next_due(sql: Sql, workflows: list[str]) -> int | None:
    found = await sql.fetch("SELECT min(wake_at) FROM kit_schedules WHERE workflow = ANY(?)", workflows)
    return found[0][0]  # type: ignore[no-any-return]


async def put(tx: Transaction, given: Schedule) -> None:
    """Create or update it. Declaring it again at each start-up must not lose the ticks that were missed."""
    await tx.sql.lock(f"schedule {given.name}")
    schedule = msgspec.structs.replace(given, next_tick=given.calendar.after(tx.now))
    query = "SELECT name, schedule FROM kit_schedules WHERE name = ? FOR UPDATE"
    for old in _readable(await tx.fetch(query, given.name)):
        schedule.last_run = old.last_run
        if old.calendar == schedule.calendar:
            schedule.next_tick, schedule.catching_up_to = old.next_tick, old.catching_up_to
    _save(tx, schedule, schedule.next_tick)
    tx.changes.schedule_due = tx.now


async def remove(tx: Transaction, name: str) -> bool:
    return bool(await tx.fetch("DELETE FROM kit_schedules WHERE name = ? RETURNING name", name))


async def tick(tx: Transaction, workflows: list[str]) -> int | None:
    """Start the runs that are due. Returns when to look again."""
    query = "SELECT name, schedule FROM kit_schedules WHERE wake_at = ? AND workflow = ANY(?) ORDER BY name FOR UPDATE"
    stranded = list(_readable(await tx.fetch(query, _STRANDED, workflows)))
    rescued = [it for it in stranded if it.calendar.works_here]
    query = """UPDATE kit_schedules SET wake_at = NULL WHERE name IN (
        SELECT name FROM kit_schedules WHERE wake_at > ? AND wake_at <= ? AND workflow = ANY(?)
        ORDER BY wake_at LIMIT 100 FOR UPDATE
    ) RETURNING name, schedule"""
    due = _readable(await tx.fetch(query, _STRANDED, tx.now, workflows))
    for schedule in sorted([*rescued, *due], key=lambda it: it.name):
        if schedule.calendar.works_here:
            await _tick(tx, schedule)
        else:
            log.error("schedule %r: %s", schedule.name, _why_stranded(schedule))
            _save(tx, schedule, _STRANDED)
    await tx.flush()
    query = "SELECT min(CASE wake_at WHEN ? THEN ? ELSE wake_at END) FROM kit_schedules WHERE workflow = ANY(?)"
    return (await tx.fetch(query, _STRANDED, tx.now + _LOOK_FOR_ZONES_EVERY, workflows))[0][0]  # type: ignore[no-any-return]


async def _tick(tx: Transaction, schedule: Schedule) -> None:
    if schedule.next_tick > tx.now:
        _save(tx, schedule, schedule.next_tick)
        return
    (newest,) = schedule.calendar.latest(schedule.next_tick, tx.now, 1)
    previous = await tx.find(schedule.last_run) if schedule.last_run else None
    starting, waiting = _plan(schedule, newest, tx.now, busy=previous is not None and previous.closed_at is None)
    if schedule.overlap == "cancel" and previous is not None and starting:
        await lifecycle.cancel(tx, previous.id)
    for moment in starting:
        await _start(tx, schedule, moment)
    schedule.catching_up_to = waiting[-1] if waiting and schedule.overlap == "skip" else None
    schedule.next_tick = waiting[0] if waiting else schedule.calendar.after(newest)
    _save(tx, schedule, await _turn_of_next(tx, schedule) if waiting else schedule.next_tick)


def _plan(schedule: Schedule, newest: int, now: int, busy: bool) -> tuple[list[int], list[int]]:
    """Of the ticks that are due, those that start now and those that wait for the run before them."""
    overlap = schedule.overlap
    if not schedule.catch_up and overlap != "buffer" and now - newest > _MISSED_AFTER:
        return [], []
    ticks = schedule.calendar.latest(schedule.next_tick, schedule.catching_up_to or now, max(schedule.catch_up, 1))
    if overlap == "allow":
        return ticks, []
    if overlap == "cancel":
        return ticks[-1:], []
    if not busy:
        return ticks[:1], ticks[1:]
    # After downtime the previous run may be open only because it was interrupted, so missed ticks wait.
    missed = schedule.catching_up_to or now - schedule.next_tick > _MISSED_AFTER
    if overlap == "buffer" or (missed and schedule.catch_up):
        return [], ticks
    return [], []


async def _turn_of_next(tx: Transaction, schedule: Schedule) -> int | None:
    """None while the last run is open, whose close then wakes the schedule."""
    last = await tx.find(schedule.last_run) if schedule.last_run else None
    if last is None or last.closed_at is not None:
        return tx.now
    last.details.schedule = schedule.name
    tx.save(last)
    return None


async def _start(tx: Transaction, schedule: Schedule, moment: int) -> None:
    run_id = f"{schedule.name}@{to_datetime(moment).isoformat().replace('+00:00', 'Z')}"
    if await tx.find(run_id) is None:
        seed = derive(schedule.seed, run_id)
        delay = max(0, moment + int(derive(seed, "jitter"), 16) % (schedule.jitter + 1) - tx.now)
        options = msgspec.structs.replace(schedule.options, delay=delay if schedule.jitter else 0)
        await lifecycle.start(tx, run_id, seed, schedule.invocation, options)
    schedule.last_run = run_id


def _save(tx: Transaction, schedule: Schedule, wake_at: int | None) -> None:
    # Flushed by the next query, so that two changes to one schedule never share a statement.
    tx.write(_SAVE, schedule.name, schedule.invocation.workflow, wake_at, encode(schedule))
    tx.sql.announce()
