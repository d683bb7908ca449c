"""The engines on a database, and what becomes of the runs of one that stops, dies or freezes."""

import msgspec

from .._model.records import Record, encode
from .._model.waits import Wait
from . import lifecycle, repairs
from .moves import move, set_waits
from .rows import RunRow
from .schema import ENGINES
from .seam import Sql
from .transaction import Transaction

_BLOCK_ALONE_AFTER = 4
_BLOCK_IN_COMPANY_AFTER = 8
_REGISTER = ENGINES.upsert()


class Serves(Record):
    workflows: list[str]
    queues: list[str]
    lease: int = 0


class Peer(msgspec.Struct):
    id: int
    serves: Serves
    expires_at: int
    time_left: int
    """Of its lease, by a clock that can jump. It informs people, and must not cost an engine its runs."""

    @property
    def renewal(self) -> tuple[int, int]:
        """Differs for each renewal of each engine."""
        return self.id, self.expires_at

    @property
    def lease(self) -> int:
        """A row that is damaged, or left from format 1, does not say how long it is."""
        return self.serves.lease or self.time_left


async def peers(sql: Sql) -> list[Peer]:
    found = await sql.fetch("SELECT id, expires_at, serves FROM kit_engines")
    now = await sql.shared_time() if found else 0
    return [Peer(id, _decoded(serves), expires_at, expires_at - now) for id, expires_at, serves in found]


def _decoded(serves: bytes) -> Serves:
    try:
        return msgspec.msgpack.decode(serves, type=Serves)
    except (msgspec.DecodeError, TypeError):  # It only informs, so damage must not stop the other engines.
        return Serves([], [])


async def renew(tx: Transaction, engine: int, serves: Serves) -> bool:
    """Returns whether the engine was still registered. If not, it has lost every run that it owned."""
    registered = await tx.fetch("SELECT expires_at FROM kit_engines WHERE id = ? FOR KEY SHARE", engine)
    expires_at = await tx.sql.shared_time() + serves.lease
    if registered and registered[0][0] == expires_at:  # Peers must see a change, even if the clock stands still.
        expires_at += 1
    tx.write(_REGISTER, engine, expires_at, encode(serves))
    if not registered:
        await tx.flush()
        tx.sql.announce()
    return bool(registered)


async def join(tx: Transaction, engine: int, serves: Serves) -> None:
    """Register the engine, and give runs that their code blocked another try with its code."""
    await renew(tx, engine, serves)
    condition = "status = 'blocked' AND workflow = ANY(?) AND queue = ANY(?) ORDER BY id FOR UPDATE"
    for row in await tx.select(condition, serves.workflows, serves.queues):
        if row.details.blocked_by_code:
            repairs.lift_halt(tx, row)


async def retire(tx: Transaction, engine: int) -> None:
    """Release the runs of an engine that stops in good order."""
    for row in await _deregister(tx, engine):
        _release(tx, row)


async def expire(tx: Transaction, peer: Peer) -> None:
    """Bury a frozen engine, unless it has renewed its lease since it was seen. A step can be what froze it."""
    if await tx.fetch("SELECT 1 FROM kit_engines WHERE id = ? AND expires_at = ? FOR UPDATE", peer.id, peer.expires_at):
        await bury(tx, peer.id)


async def bury(tx: Transaction, engine: int) -> None:
    """Release a dead engine's runs, and count the crash against those that it was executing."""
    owned = await _deregister(tx, engine)
    executing = [row for row in owned if row.details.stalled_at is None and not row.awaits_trial]
    for row in owned:
        _release(tx, row)
    on_trial = sum(row.details.on_trial for row in executing)
    most = _BLOCK_ALONE_AFTER if len(executing) == 1 else _BLOCK_IN_COMPANY_AFTER
    for row in executing:
        details = row.details
        details.crashes += 1
        if details.on_trial and on_trial == 1 and details.crashes >= most and not row.halted:
            reason = (
                f"its process died or froze {details.crashes} times in a row while it ran, so it may be the cause. "
                "Fix the step that it is in, or raise Engine(lease=) if that holds the GIL for long; then resume it."
            )
            lifecycle.block(tx, row, reason, by_code=False)
    for row in owned:
        row.details.on_trial = False


async def _deregister(tx: Transaction, engine: int) -> list[RunRow]:
    """Returns the runs that it owned."""
    await tx.fetch("DELETE FROM kit_engines WHERE id = ?", engine)
    tx.registered.discard(engine)
    tx.sql.announce()
    return await tx.select("owner IS NOT NULL AND owner = ? ORDER BY id FOR UPDATE", engine)


def _release(tx: Transaction, row: RunRow) -> None:
    row.owner = None
    row.epoch += 1
    move(tx, row, "release")
    set_waits(tx, row, (Wait("engine"),))
    tx.wake(row, tx.now)
