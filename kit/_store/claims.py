"""Handing runs to engines, within their queues' limits.

Only the oldest waiting run of each `queue_key` is `READY`, so one key's backlog is never scanned.
"""

from collections.abc import Collection

import msgspec

from .._model.queues import RunQueue
from .._model.times import span
from .._model.waits import Wait
from . import lifecycle, reads
from .moves import move, set_waits
from .room import Claimant
from .rows import Gate, RunRow
from .schema import STARTS
from .seam import Sql
from .transaction import Transaction

_SURVEY = """
    SELECT value,
        (SELECT min(wake_at) FROM kit_runs WHERE queue = ? AND workflow = value AND wake_at IS NOT NULL),
        (SELECT pk FROM kit_runs WHERE queue = ? AND workflow = value AND gate = 2
            ORDER BY priority DESC, queued_at, pk LIMIT 1)
    FROM unnest(?::text[]) AS value
"""
_WOKEN = """queue = ? AND workflow = ? AND wake_at IS NOT NULL AND wake_at <= ?
    ORDER BY wake_at LIMIT ? FOR UPDATE SKIP LOCKED"""
_READY = """queue = ? AND workflow = ? AND gate = 2
    ORDER BY priority DESC, queued_at, pk LIMIT ? FOR UPDATE SKIP LOCKED"""
_HEAD_OF_LINE = """queue = ? AND queue_key = ? AND gate < 3 AND queue_key IS NOT NULL
    ORDER BY gate DESC, queued_at, pk LIMIT 1 FOR UPDATE"""
# One probe of the index for each queue that has such runs, and none for a queue that is idle.
_QUEUES_WITH = """SELECT queue FROM (WITH RECURSIVE found(queue) AS (
    SELECT (SELECT queue FROM kit_runs WHERE {0} ORDER BY queue LIMIT 1)
    UNION ALL
    SELECT (SELECT queue FROM kit_runs WHERE {0} AND queue > found.queue ORDER BY queue LIMIT 1)
    FROM found WHERE found.queue IS NOT NULL
) SELECT queue FROM found) AS queues"""
_BUSY_QUEUES = f"{_QUEUES_WITH.format('gate = 2')} UNION {_QUEUES_WITH.format('wake_at IS NOT NULL')}"
_FEW_QUEUES = 3
_COUNT_START = STARTS.insert()


class LaneWork(msgspec.Struct):
    """What one workflow has waiting in one queue."""

    workflow: str
    wake_at: int | None
    has_ready: bool


class Claimed(msgspec.Struct):
    """How a claim went, and when to claim again."""

    due: int | None
    """When the queue next has work that the engine has room for, unless something changes first."""
    backlog: list[str] = []
    """The workflows that have runs in line."""
    short_of_room: bool = False
    """Work was left that the engine can take once it has more room."""
    progressed: bool = False


async def when_due(sql: Sql, queues: Collection[str], workflows: list[str], now: int) -> dict[str, int | None]:
    """When each of these queues next has work. Idle ones may be left out."""
    if len(queues) > _FEW_QUEUES:
        queues = [name for (name,) in await sql.fetch(_BUSY_QUEUES) if name in queues]
    return {name: _earliest(await _survey(sql, name, workflows), now) for name in queues}


async def _survey(sql: Sql, queue: str, workflows: list[str]) -> list[LaneWork]:
    found = await sql.fetch(_SURVEY, queue, queue, workflows)
    return [LaneWork(name, wake, head is not None) for name, wake, head in found if (wake, head) != (None, None)]


def _earliest(lanes: list[LaneWork], admits_at: int) -> int | None:
    times = [lane.wake_at for lane in lanes] + [admits_at for lane in lanes if lane.has_ready]
    return min((at for at in times if at is not None), default=None)


async def claim(tx: Transaction, queue: RunQueue, workflows: list[str], most: int) -> Claimed:
    """Give the transaction's claimant up to `most` of the queue's most urgent runs."""
    claimant = tx.claimant
    if claimant is None or not await _is_registered(tx, claimant):
        return Claimed(None)
    free = None
    if queue.limited:
        await _lock_queue(tx, queue.name)
    if queue.concurrency is not None:
        query = "SELECT count(*) FROM kit_runs WHERE owner IS NOT NULL AND owner > 0 AND queue = ?"
        free = queue.concurrency - (await tx.fetch(query, queue.name))[0][0]
    rate = await _Rate.load(tx, queue)
    most = min(claimant.runs, most, most if free is None else free)
    await tx.flush()
    lanes = await _survey(tx.sql, queue.name, workflows)
    candidates = await _candidates(tx, queue, lanes, claimant, most, rate) if most > 0 else []
    granted: list[RunRow] = []
    fresh: dict[int, str] = {}
    refused: set[str] = set()
    for row in sorted(candidates, key=_urgency):
        if not claimant.can_take(row, tx.now):
            refused.add(row.workflow)
        elif len(granted) < most and (row.details.admitted or await _may_admit(tx, row, queue, rate, claimant)):
            fresh |= {} if row.details.begun else {row.pk: row.seed}
            _grant(tx, row, claimant)
            granted.append(row)
    if fresh:
        tx.changes.first_turns |= await reads.first_turns(tx.sql, fresh)
    if free is not None and len(granted) >= free:
        return Claimed(None)  # Whoever frees a slot causes another look.
    if candidates or tx.moved_lines:
        await _move_lines(tx)
        await tx.flush()
        lanes = await _survey(tx.sql, queue.name, workflows)
    backlog = [lane.workflow for lane in lanes if lane.has_ready]
    within_room = [_within_room(it, queue, claimant, it.workflow in refused, tx.now) for it in lanes]
    progressed = any(row.id in tx.changes.rows for row in candidates)
    due = tx.now if granted and refused else _earliest(within_room, await rate.opens_at(tx))
    return Claimed(due, backlog, within_room != lanes, progressed)


def _within_room(lane: LaneWork, queue: RunQueue, claimant: Claimant, refused: bool, now: int) -> LaneWork:
    """The lane's work, less what has to wait for room."""
    is_due = lane.wake_at is not None and lane.wake_at <= now
    wake_at = None if is_due and (refused or claimant.runs <= 0) else lane.wake_at
    has_room = not refused and claimant.from_queue((queue.name, lane.workflow)) > 0
    return LaneWork(lane.workflow, wake_at, lane.has_ready and has_room)


async def _candidates(
    tx: Transaction, queue: RunQueue, lanes: list[LaneWork], claimant: Claimant, most: int, rate: "_Rate"
) -> list[RunRow]:
    lanes = [lane for lane in lanes if lane.has_ready or (lane.wake_at or 0) <= tx.now]
    # Without limits the order hardly matters, and equal shares keep one workflow from holding up the rest.
    share = most if queue.limited else max(1, most // max(1, len(lanes)))
    candidates = []
    for lane in lanes:
        if lane.wake_at is not None and lane.wake_at <= tx.now:
            for row in await tx.select(_WOKEN, queue.name, lane.workflow, tx.now, max(share, 32)):
                if row.halted:  # Only a damaged row is both.
                    lifecycle.block(tx, row, row.details.error or "", by_code=False)
                elif row.details.admitted:
                    candidates.append(row)
                else:
                    lifecycle.enqueue(tx, row)
                    lane.has_ready = True
    await _move_lines(tx)
    for lane in lanes:
        wanted = min(share, rate.left, claimant.from_queue((queue.name, lane.workflow)))
        if lane.has_ready and wanted > 0:
            candidates += await tx.select(_READY, queue.name, lane.workflow, wanted)
    candidates = list({row.pk: row for row in candidates}.values())  # A run that was given back can be both.
    await _measure(tx, [row for row in candidates if not row.details.history_size])
    return candidates


async def _measure(tx: Transaction, rows: list[RunRow]) -> None:
    if rows:
        query = "SELECT run, sum(length(turn)) FROM kit_journal WHERE run = ANY(?) GROUP BY run"
        sizes = {pk: int(size) for pk, size in await tx.fetch(query, [row.pk for row in rows])}
        for row in rows:
            row.details.history_size = sizes.get(row.pk, 0)


def _urgency(row: RunRow) -> tuple[int, bool, int, int]:
    return -row.priority, not row.details.admitted, row.wake_at or row.queued_at or 0, row.pk


async def _may_admit(tx: Transaction, row: RunRow, queue: RunQueue, rate: "_Rate", claimant: Claimant) -> bool:
    if rate.left <= 0:
        return False
    if home := _home_elsewhere(claimant, row):
        lifecycle.move_line(tx, row)
        row.queue, row.details.queue_named = home, True
        lifecycle.enqueue(tx, row)
        return False
    if queue.per_key is not None and lifecycle.needs_slot(row):
        query = "SELECT count(*) FROM kit_runs WHERE queue = ? AND queue_key = ? AND gate = 3"
        if (await tx.fetch(query, row.queue, row.queue_key))[0][0] >= queue.per_key:
            row.gate, row.queued_at = Gate.HELD, row.created_at  # First in line, for when a run of its key closes.
            tx.save(row)
            return False
    if row.details.started_at is None or not row.details.begun:
        rate.count(tx)
    return True


def _home_elsewhere(claimant: Claimant, row: RunRow) -> str | None:
    """A run that was started by name, without its code, may belong in another queue than the default."""
    home = None if row.details.queue_named else claimant.room.workflows.get(row.workflow)
    return None if home == row.queue else home


def _grant(tx: Transaction, row: RunRow, claimant: Claimant) -> None:
    details = row.details
    claimant.take(row)
    if not details.admitted or row.gate == Gate.READY:
        details.admitted = True
        details.started_at = details.started_at or tx.now
        row.gate = Gate.SLOT if lifecycle.needs_slot(row) else None
        lifecycle.move_line(tx, row)
    row.owner, row.wake_at, details.begun = claimant.room.engine, None, True
    row.epoch += 1
    move(tx, row, "claim")
    if details.crashes and row.awaits_trial:
        set_waits(tx, row, (Wait("trial"),), stalled_at=tx.now)


async def settle(tx: Transaction) -> None:
    """End a transaction. What it made runnable goes straight to its own engine, which saves a commit."""
    while tx.changes.rows or tx.moved_lines:
        if tx.moved_lines:
            await _move_lines(tx)
        if (claimant := tx.claimant) is None or claimant.runs <= 0:
            break
        runnable = [row for row in tx.changes.rows.values() if row.owner is None and _is_for(claimant, row, tx.now)]
        if not runnable or not await _is_registered(tx, claimant):
            break
        for row in sorted(runnable, key=_urgency):
            if claimant.can_take(row, tx.now):
                _grant(tx, row, claimant)
        if not tx.moved_lines:
            break
    await tx.flush()


def _is_for(claimant: Claimant, row: RunRow, now: int) -> bool:
    room = claimant.room
    if row.details.admitted:
        runnable = row.wake_at is not None and row.wake_at <= now
    else:
        runnable = row.gate == Gate.READY and row.lane not in room.backlog and not _home_elsewhere(claimant, row)
    queue = room.queues.get(row.queue) if runnable else None
    return queue is not None and not queue.limited and row.workflow in room.workflows


async def _move_lines(tx: Transaction) -> None:
    lines, tx.moved_lines = sorted(tx.moved_lines), {}
    for queue in dict.fromkeys(queue for queue, _ in lines):
        await _lock_queue(tx, queue)
    heads = [head for line in lines for head in await tx.select(_HEAD_OF_LINE, *line)]
    for head in heads:
        if head.gate == Gate.HELD:
            head.gate, head.queued_at = Gate.READY, tx.now  # Behind the other keys, so that they take turns.
            tx.save(head)


async def _lock_queue(tx: Transaction, queue: str) -> None:
    await tx.sql.lock(f"queue {queue}")


async def _is_registered(tx: Transaction, claimant: Claimant) -> bool:
    """An engine that was given up for dead must take nothing, since nobody would notice its real death."""
    engine, query = claimant.room.engine, "SELECT 1 FROM kit_engines WHERE id = ? FOR KEY SHARE"
    if engine not in tx.registered and await tx.sql.fetch(query, engine):
        tx.registered.add(engine)
    return engine in tx.registered


class _Rate:
    """The starts of one queue within its sliding window."""

    def __init__(self, queue: RunQueue, left: int, last: int) -> None:
        self.left = left
        self._queue = queue
        self._last = last

    @classmethod
    async def load(cls, tx: Transaction, queue: RunQueue) -> "_Rate":
        if queue.rate is None:
            return cls(queue, 2**31, 0)
        first = "(SELECT min(seq) FROM kit_starts WHERE queue = ?)"
        last = "(SELECT max(seq) FROM kit_starts WHERE queue = ?)"
        current = "(SELECT seq FROM kit_starts WHERE queue = ? AND at > ? ORDER BY seq LIMIT 1)"
        name, since = queue.name, tx.now - span(queue.rate[1])
        ((oldest, newest, kept),) = await tx.fetch(f"SELECT {first}, {last}, {current}", name, name, name, since)
        newest = newest or 0
        kept = kept or newest + 1
        if oldest is not None and oldest < kept:
            await tx.fetch("DELETE FROM kit_starts WHERE queue = ? AND seq < ?", name, kept)
        return cls(queue, queue.rate[0] - (newest + 1 - kept), newest)

    def count(self, tx: Transaction) -> None:
        if self._queue.rate is not None:
            self.left -= 1
            self._last += 1
            tx.write(_COUNT_START, self._queue.name, self._last, tx.now)

    async def opens_at(self, tx: Transaction) -> int:
        if self._queue.rate is None or self.left > 0:
            return tx.now
        oldest = await tx.fetch("SELECT at FROM kit_starts WHERE queue = ? ORDER BY seq LIMIT 1", self._queue.name)
        return int(oldest[0][0]) + span(self._queue.rate[1])
