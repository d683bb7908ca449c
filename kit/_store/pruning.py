"""Deleting old closed runs.

A run stays while its parent is open, since the parent may signal it or join it by its id, unless the parent has
since continued as new. Such a run is marked `Gate.KEPT`, which takes it out of the index that `prune` walks. When
the parent lets go, it leaves a row in `kit_releases`, and `prune` takes the marks off again.
"""

from typing import NamedTuple

from . import lifecycle
from .rows import Gate, RunRow
from .transaction import Transaction

_BATCH = 100
_CLOSED = "closed_at IS NOT NULL AND gate IS NULL"


class Pruned(NamedTuple):
    deleted: int
    more: bool
    """Whether another batch may find more to do at once."""
    next_close: int | None
    """When the oldest run that is still too young closed."""


async def prune(tx: Transaction, closed_by: int) -> Pruned:
    """Delete one batch of the runs that closed by then."""
    if await _unmark_released(tx):
        return Pruned(0, True, None)
    condition = f"{_CLOSED} AND closed_at <= ? ORDER BY closed_at LIMIT ? FOR UPDATE SKIP LOCKED"
    old = await tx.select(condition, closed_by, _BATCH)
    await tx.prefetch({row.parent for row in old if row.parent})
    unwanted = [row for row in old if not await _keep_for_parent(tx, row)]
    if unwanted:
        await lifecycle.erase(tx, unwanted)
    ((next_close,),) = await tx.fetch(
        f"SELECT min(closed_at) FROM kit_runs WHERE {_CLOSED} AND closed_at > ?", closed_by
    )
    return Pruned(len(unwanted), len(old) == _BATCH, next_close)


async def _keep_for_parent(tx: Transaction, child: RunRow) -> bool:
    """Mark the run as kept if its parent may still want it. Returns whether it did."""
    parent = await tx.find(child.parent) if child.parent else None
    if parent is None or parent.closed_at is not None or (parent.queued_at or 0) > (child.closed_at or 0):
        return False
    child.gate = Gate.KEPT
    tx.save(child)
    if not parent.details.keeps_children:
        parent.details.keeps_children = True
        tx.save(parent)
    return True


async def _unmark_released(tx: Transaction) -> bool:
    """Unmark one batch of the children whose parents have let go. Returns whether there were any such parents.

    A parent that was resumed may have the same children marked again, so none are marked until this is through.
    """
    releases = await tx.fetch("SELECT parent FROM kit_releases LIMIT ? FOR UPDATE SKIP LOCKED", _BATCH)
    if not releases:
        return False
    parents = [parent for (parent,) in releases]
    children = await tx.select("parent = ANY(?) AND gate = 4 LIMIT ? FOR UPDATE", parents, _BATCH)
    for child in children:
        child.gate = None
        tx.save(child)
    if len(children) < _BATCH:
        await tx.fetch("DELETE FROM kit_releases WHERE parent = ANY(?)", parents)
    return True
