"""The calls in other runs that wait for a run's ending.

Most runs have one at most, which is kept in the run's own row. The rest have a row each, so that a join costs the
same however many came before it.
"""

from .._model.records import Status
from .rows import Awaiter, RunRow
from .schema import AWAITERS
from .transaction import Transaction

_ADD = AWAITERS.upsert()
_MANY = 32


async def add(tx: Transaction, row: RunRow, awaiter: Awaiter) -> None:
    # A long-lived run outlasts most who join it, so they are weeded whenever their number has doubled.
    if row.details.more_awaiters >= max(_MANY, 2 * row.details.live_awaiters):
        listening = await take(tx, row)
        for earlier, _ in listening:
            _append(tx, row, earlier)
        row.details.live_awaiters = len(listening)
    _append(tx, row, awaiter)


def _append(tx: Transaction, row: RunRow, awaiter: Awaiter) -> None:
    if row.details.awaiters:
        row.details.more_awaiters += 1
        tx.write(_ADD, row.pk, row.details.more_awaiters, awaiter.run_id, awaiter.seed, awaiter.call)
    else:
        row.details.awaiters = (awaiter,)
    tx.save(row)


async def take(tx: Transaction, row: RunRow) -> list[tuple[Awaiter, RunRow]]:
    """Remove all of the run's awaiters. Returns those that still listen, oldest first, each with its own run."""
    awaiters = list(row.details.awaiters)
    if row.details.more_awaiters:
        stored = await tx.fetch("DELETE FROM kit_awaiters WHERE run = ? RETURNING seq, run_id, seed, call_id", row.pk)
        awaiters += [Awaiter(*columns) for _, *columns in sorted(map(tuple, stored))]
    row.details.awaiters, row.details.more_awaiters, row.details.live_awaiters = (), 0, 0
    tx.save(row)
    await tx.prefetch([awaiter.run_id for awaiter in awaiters])
    found = [(awaiter, await tx.find(awaiter.run_id)) for awaiter in awaiters]
    # A failed run may yet be resumed, and then needs what it waited for.
    return [
        (awaiter, run)
        for awaiter, run in found
        if run is not None and run.seed == awaiter.seed and (run.closed_at is None or run.status is Status.FAILED)
    ]
