"""The engines on a database, and what becomes of the runs of one that stops, dies or freezes."""

import msgspec

from .._model.records import Record, Status, encode
from . import lifecycle, repairs
from .rows import RunRow
from .schema import ENGINES
from .seam import Sql
from .transaction import Transaction

SUSPECT_AFTER = 2
"""After this many crashes with no checkpoint between them, a run is tried apart from other suspects."""
_BLOCK_ALONE_AFTER = 4
_BLOCK_IN_COMPANY_AFTER = 8
_REGISTER = ENGINES.upsert()


class Serves(Record):
    workflows: list[str]
    queues: list[str]


class Peer(msgspec.Struct):
    id: int
    expired: bool
    serves: Serves


async def peers(sql: Sql) -> list[Peer]:
    found = await sql.fetch("SELECT id, expires_at, serves FROM kit_engines")
    now = await sql.steady_time() if found else 0
    return [Peer(id, expires_at < now, _decoded(serves)) for id, expires_at, serves in found]


def _decoded(serves: bytes) -> Serves:
    try:
        return msgspec.msgpack.decode(serves, type=Serves)
    except (msgspec.DecodeError, TypeError):  # It only informs, so damage must not stop the other engines.
        return Serves([], [])


async def renew(tx: Transaction, engine: int, lease: int, serves: Serves) -> bool:
    """Returns whether the engine was still registered. If not, it has lost every run that it owned."""
    registered = await tx.fetch("SELECT 1 FROM kit_engines WHERE id = ? FOR KEY SHARE", engine)
    tx.write(_REGISTER, engine, await tx.sql.steady_time() + lease, encode(serves))
    if not registered:
        await tx.flush()
        tx.sql.announce()
    return bool(registered)


async def join(tx: Transaction, engine: int, lease: int, serves: Serves) -> None:
    """Register the engine, and give runs that their code blocked another try with its code."""
    await renew(tx, engine, lease, serves)
    condition = "status = 'blocked' AND workflow = ANY(?) AND queue = ANY(?) ORDER BY id FOR UPDATE"
    for row in await tx.select(condition, serves.workflows, serves.queues):
        if row.details.blocked_by_code:
            repairs.lift_halt(tx, row)


async def retire(tx: Transaction, engine: int) -> None:
    """Release the runs of an engine that stops in good order."""
    await _release(tx, engine)


async def expire(tx: Transaction, engine: int) -> None:
    """Release a frozen engine's runs, unless it has renewed its lease meanwhile."""
    lease = await tx.fetch("SELECT expires_at FROM kit_engines WHERE id = ? FOR UPDATE", engine)
    if lease and lease[0][0] < await tx.sql.steady_time():
        await _release(tx, engine)


async def bury(tx: Transaction, engine: int) -> None:
    """Release a dead engine's runs, and count the crash against those that it was executing."""
    released = await _release(tx, engine)
    executing = [row for row in released if row.details.crashes < SUSPECT_AFTER or row.details.on_trial]
    on_trial = sum(row.details.on_trial for row in executing)
    most = _BLOCK_ALONE_AFTER if len(executing) == 1 else _BLOCK_IN_COMPANY_AFTER
    for row in executing:
        details = row.details
        details.crashes += 1
        if details.on_trial and on_trial == 1 and details.crashes >= most and not row.halted:
            reason = (
                f"its process died {details.crashes} times in a row while it ran, so it may be the cause. "
                "Fix the step that it is in, then resume it."
            )
            lifecycle.block(tx, row, reason, by_code=False)
        details.on_trial = False


async def _release(tx: Transaction, engine: int) -> list[RunRow]:
    await tx.fetch("DELETE FROM kit_engines WHERE id = ?", engine)
    rows = await tx.select("owner IS NOT NULL AND owner = ? ORDER BY id FOR UPDATE", engine)
    for row in rows:
        row.owner = None
        row.epoch += 1
        if not row.halted:
            row.status, row.details.waiting_on = Status.WAITING, "an engine"
        tx.wake(row, tx.now)
        tx.save(row)
    tx.sql.announce()
    return rows
