"""Handing runs to engines, within their queues' limits.

Only the oldest waiting run of each `queue_key` is `READY`, so one key's backlog is never scanned.
"""

import msgspec

from .._model.queues import RunQueue
from .._model.records import Status
from .._model.times import span
from . import lifecycle, reads
from .rows import Gate, RunRow
from .schema import STARTS
from .seam import Sql
from .transaction import Claimant, Transaction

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
_COUNT_START = STARTS.insert()


class Lane(msgspec.Struct):
    """The runs of one workflow in one queue."""

    workflow: str
    wake_at: int | None
    has_ready: bool


class NextWork(msgspec.Struct):
    """When a queue next has work, unless something changes first, and which workflows have a backlog."""

    due: int | None
    backlog: list[str]
    progressed: bool = False


async def survey(sql: Sql, queue: str, workflows: list[str]) -> list[Lane]:
    found = await sql.fetch(_SURVEY, queue, queue, workflows)
    return [Lane(name, wake_at, head is not None) for name, wake_at, head in found if (wake_at, head) != (None, None)]


def next_work(lanes: list[Lane], admits_at: int | None) -> NextWork:
    backlog = [lane.workflow for lane in lanes if lane.has_ready]
    times = [lane.wake_at for lane in lanes] + [admits_at if backlog else None]
    return NextWork(min((at for at in times if at is not None), default=None), backlog)


async def claim(tx: Transaction, queue: RunQueue, workflows: list[str], most: int) -> NextWork:
    """Give the transaction's claimant up to `most` of the queue's most urgent runs."""
    claimant = tx.claimant
    if claimant is None or not await _is_registered(tx, claimant):
        return NextWork(None, [])
    free = None
    if queue.limited:
        await _lock_queue(tx, queue.name)
    if queue.concurrency is not None:
        query = "SELECT count(*) FROM kit_runs WHERE owner IS NOT NULL AND owner > 0 AND queue = ?"
        free = queue.concurrency - (await tx.fetch(query, queue.name))[0][0]
    rate = await _Rate.load(tx, queue)
    room = min(claimant.room, most, most if free is None else free)
    await tx.flush()
    lanes = await survey(tx.sql, queue.name, workflows)
    candidates = await _candidates(tx, queue, lanes, room, min(claimant.fresh_room, rate.left)) if room > 0 else []
    claimed = 0
    fresh: dict[int, str] = {}
    for row in sorted(candidates, key=_urgency):
        if claimed < room and (row.details.admitted or await _may_admit(tx, row, queue, rate, claimant)):
            fresh |= {} if row.details.begun else {row.pk: row.seed}
            _grant(tx, row, claimant)
            claimed += 1
    if fresh:
        tx.changes.first_turns |= await reads.first_turns(tx.sql, fresh)
    if free is not None and claimed >= free:
        return NextWork(None, [])  # Whoever frees a slot causes another look.
    if candidates or tx.moved_lines:
        await _move_lines(tx)
        await tx.flush()
        lanes = await survey(tx.sql, queue.name, workflows)
    result = next_work(lanes, await rate.opens_at(tx))
    result.progressed = any(row.id in tx.changes.rows for row in candidates)
    return result


async def _candidates(tx: Transaction, queue: RunQueue, lanes: list[Lane], room: int, fresh: int) -> list[RunRow]:
    lanes = [lane for lane in lanes if lane.has_ready or (lane.wake_at or 0) <= tx.now]
    # Without limits the order hardly matters, and equal shares keep one workflow from holding up the rest.
    share = room if queue.limited else max(1, room // max(1, len(lanes)))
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
        if lane.has_ready and fresh > 0:
            candidates += await tx.select(_READY, queue.name, lane.workflow, min(share, fresh))
    return candidates


def _urgency(row: RunRow) -> tuple[int, bool, int, int]:
    return -row.priority, not row.details.admitted, row.wake_at or row.queued_at or 0, row.pk


async def _may_admit(tx: Transaction, row: RunRow, queue: RunQueue, rate: "_Rate", claimant: Claimant) -> bool:
    if claimant.fresh_room <= 0 or rate.left <= 0:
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
    home = None if row.details.queue_named else claimant.workflows.get(row.workflow)
    return None if home == row.queue else home


def _grant(tx: Transaction, row: RunRow, claimant: Claimant) -> None:
    details = row.details
    claimant.room -= 1
    if not details.admitted or row.gate == Gate.READY:
        claimant.fresh_room -= 1
        details.admitted = True
        details.started_at = details.started_at or tx.now
        row.gate = Gate.SLOT if lifecycle.needs_slot(row) else None
        lifecycle.move_line(tx, row)
    row.owner, row.status, row.wake_at = claimant.engine, Status.RUNNING, None
    row.epoch += 1
    details.begun, details.waiting_on = True, None
    tx.save(row)


async def settle(tx: Transaction) -> None:
    """End a transaction. What it made runnable goes straight to its own engine, which saves a commit."""
    claimant = tx.claimant
    while True:
        if tx.moved_lines:
            await _move_lines(tx)
        if claimant is None or claimant.room <= 0:
            break
        runnable = [row for row in tx.changes.rows.values() if row.owner is None and _is_for(claimant, row, tx.now)]
        if not runnable or not await _is_registered(tx, claimant):
            break
        for row in sorted(runnable, key=_urgency):
            if claimant.room > 0 and (row.details.admitted or claimant.fresh_room > 0):
                _grant(tx, row, claimant)
        if not tx.moved_lines:
            break
    await tx.flush()


def _is_for(claimant: Claimant, row: RunRow, now: int) -> bool:
    if row.details.admitted:
        runnable = row.wake_at is not None and row.wake_at <= now
    else:
        runnable = row.gate == Gate.READY and (row.queue, row.workflow) not in claimant.backlog
        runnable = runnable and not _home_elsewhere(claimant, row)
    queue = claimant.queues.get(row.queue)
    return runnable and queue is not None and not queue.limited and row.workflow in claimant.workflows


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
    return bool(await tx.sql.fetch("SELECT 1 FROM kit_engines WHERE id = ? FOR KEY SHARE", claimant.engine))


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
