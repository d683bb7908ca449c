"""Committing what an owner did with its run: new turns, their effects and the run's next state."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec

from .._model.effects import Abandon, CancelRun, Effect, Invocation, Publish, Reply, ResumeChild, Send, StartChild
from .._model.errors import Error, RunNotFound
from .._model.incidents import Incident
from .._model.records import Done, Ending, Event, Linked, Message, Status, derive
from .._model.times import NEVER
from .._model.values import failures
from .._model.waits import Waits
from . import awaiters, keys, lifecycle, reads, repairs
from .moves import move, set_waits
from .rows import Awaiter, Gate, InboxItem, RunRow
from .schema import FEEDS, INBOX
from .transaction import APPEND_TURN, Transaction

CheckChild: TypeAlias = Callable[[Any, str | None], None]
"""Is given a workflow and a queue, and raises `UsageError` if the engine should not start it there."""
_CONSUME = INBOX.delete()
_PUBLISH = FEEDS.insert()
_ACKNOWLEDGED = Ending(Status.COMPLETED)


class Park(msgspec.Struct):
    """Give the run up until `wake_at`, or until its inbox grows past `seen`."""

    wake_at: int | None
    waits: Waits
    seen: int


class GiveBack(Park):
    """Park a run whose steps this engine has no room for, and put it in line for any engine that has."""

    stalled_at: int
    is_untouched: bool
    """It has had one turn, which did nothing outside it. That is undone, so that its timers do not run in line."""


class HeldUp(msgspec.Struct):
    """What holds up a run that stays owned. See `Details.stalled_at`."""

    waits: Waits = ()
    stalled_at: int | None = None


class Close(msgspec.Struct):
    ending: Ending
    failed_at: int = 0
    incident: Incident | None = None


class Renew(msgspec.Struct):
    """Begin a fresh history: a continuation, or with `retry_wait` another attempt."""

    invocation: Invocation
    unread: list[Message]
    retry_wait: int | None = None
    deadline: int | None = None
    queue: str | None = None
    """The queue of the successor, if that is another workflow and names one."""


class Advance(msgspec.Struct, gc=False):
    """All that an owner commits for a run. With only `turns`, it needs nothing of the row but the fence."""

    run_id: str
    seed: str
    epoch: int
    first_seq: int = 0
    turns: list[bytes] = []
    consumed: Sequence[InboxItem] = ()
    effects: Sequence[Effect] = ()
    stash: Sequence[Event] = ()
    """Outcomes that the run cannot take now, to keep in its inbox."""
    block: str | None = None
    on_trial: bool = False
    held_up: HeldUp | None = None
    size: int = 0
    """Of the `turns`, in bytes."""
    growth: int = 0
    """Bytes to add to the size of its history."""
    then: Park | Close | Renew | None = None

    @property
    def changes_the_row(self) -> bool:
        parts = self.then or self.consumed or self.effects or self.stash or self.block or self.held_up
        return bool(parts or self.on_trial or self.growth)

    def touches(self) -> Sequence[str]:
        if not self.effects:
            return (self.run_id,)
        return [self.run_id, *(effect.run_id for effect in self.effects if not isinstance(effect, Publish | Reply))]


async def advance(change: Advance, check_child: CheckChild, tx: Transaction) -> RunRow | None:
    """Returns None, having written nothing, if the run is no longer the caller's."""
    row = tx.peek(change.run_id) or await tx.find(change.run_id)
    if row is None or row.epoch != change.epoch or row.seed != change.seed or row.owner is None:
        return None
    for seq, turn in enumerate(change.turns, change.first_seq):
        tx.write(APPEND_TURN, row.pk, seq, turn)
    if change.changes_the_row or row.details.crashes:
        row = await tx.get(change.run_id)
        await _change_row(tx, row, change, check_child)
    return row


async def _change_row(tx: Transaction, row: RunRow, change: Advance, check_child: CheckChild) -> None:
    for item in change.consumed:
        tx.write(_CONSUME, row.pk, item.seq)
        row.details.unread -= type(item.event) is Message
        row.details.inbox_size = max(0, row.details.inbox_size - item.size)
        tx.save(row)
    if change.growth:
        row.details.history_size += change.growth
        tx.save(row)
    for event in change.stash:
        tx.post(row, event)
    if row.details.crashes:
        _record_survival(tx, row, change)
    for effect in change.effects:
        await _apply(tx, row, effect, check_child)
    if row.closed_at is not None:  # One of its own effects brought its parent down.
        return
    if change.held_up is not None and not row.halted:
        set_waits(tx, row, change.held_up.waits, change.held_up.stalled_at)
    if change.block is not None:
        lifecycle.block(tx, row, change.block, by_code=True)
    if type(change.then) is Park:
        _park(tx, row, change.then)
    elif type(change.then) is GiveBack:
        await _give_back(tx, row, change.then)
    elif type(change.then) is Close:
        row.details.failed_at = change.then.failed_at
        if change.then.incident is not None:
            tx.changes.incidents[row.id] = change.then.incident
        await lifecycle.close(tx, row, change.then.ending)
    elif type(change.then) is Renew:
        await _renew(tx, row, change.then, change.first_seq + len(change.turns))


def _record_survival(tx: Transaction, row: RunRow, change: Advance) -> None:
    if change.on_trial:
        row.details.on_trial = True
        set_waits(tx, row, ())
    elif change.turns or (change.then is not None and type(change.then) is not GiveBack):
        row.details.crashes, row.details.on_trial = 0, False
    tx.save(row)


async def _apply(tx: Transaction, row: RunRow, effect: Effect, check_child: CheckChild) -> None:
    match effect:
        case Publish(feed, value, turn, attempt):
            seq = row.details.feeds.get(feed, 0) + 1
            row.details.feeds = {**row.details.feeds, feed: seq}
            tx.write(_PUBLISH, row.pk, feed, seq, row.details.earlier_turns + turn, attempt, value)
            tx.save(row)
        case Reply():
            await keys.store_reply(tx, row, effect)
        case Abandon(run_id):
            if (child := await tx.find(run_id)) is not None:
                child.details.policy = "abandon"
                tx.save(child)
        case CancelRun(call, run_id):
            with suppress(RunNotFound):
                await lifecycle.cancel(tx, run_id)
            if call is not None:
                tx.post(row, Done(call, _ACKNOWLEDGED))
        case ResumeChild(call, run_id, otherwise, wanted):
            if not (wanted and await repairs.resume_child(tx, row, call, run_id)):
                tx.post(row, Done(call, otherwise))
        case Send() | StartChild():
            try:
                await (_send(tx, row, effect) if isinstance(effect, Send) else _start(tx, row, effect, check_child))
            except Error as error:
                tx.post(row, Done(effect.call, failures.failed(error.with_traceback(None))))


async def _send(tx: Transaction, row: RunRow, effect: Send) -> None:
    await lifecycle.send(tx, effect.run_id, effect.keyed)
    tx.post(row, Done(effect.call, _ACKNOWLEDGED))


async def _start(tx: Transaction, parent: RunRow, effect: StartChild, check_child: CheckChild) -> None:
    check_child(effect.definition, effect.options.queue)
    child = await lifecycle.start(
        tx, effect.run_id, effect.seed, effect.invocation, effect.options, effect.keyed, parent=parent
    )
    if own := child.seed == effect.seed:
        child.details.policy = effect.policy
    ending = None if child.closed_at is None else await lifecycle.ending_of(tx, child)
    if effect.confirm:
        tx.post(parent, Linked(effect.call, own))
    awaiter = Awaiter(parent.id, parent.seed, effect.call)
    if ending is None:
        await awaiters.add(tx, child, awaiter)
    else:
        lifecycle.tell(tx, child, parent, awaiter, ending)
    tx.save(child)


def _park(tx: Transaction, row: RunRow, park: Park) -> None:
    row.owner = None
    move(tx, row, "release")
    row.details.waits = park.waits
    if park.wake_at is not None:
        tx.wake(row, park.wake_at)
    if row.inbox_seq > park.seen:
        tx.wake(row, tx.now)


async def _give_back(tx: Transaction, row: RunRow, back: GiveBack) -> None:
    details = row.details
    details.on_trial = False
    if back.is_untouched and not details.cancelling and not row.halted:
        await tx.fetch("DELETE FROM kit_journal WHERE run = ? AND seq > 0", row.pk)
        move(tx, row, "requeue")
        row.owner = row.gate = details.started_at = None
        details.admitted = details.begun = False
        details.suspended = 0
        lifecycle.enqueue(tx, row)
        return
    _park(tx, row, back)
    if not row.halted:
        set_waits(tx, row, back.waits, back.stalled_at)
        row.gate = Gate.READY


async def _renew(tx: Transaction, row: RunRow, renew: Renew, length: int) -> None:
    details = row.details
    if details.cancelling:
        await lifecycle.close(tx, row, Ending(Status.CANCELLED))
        return
    if renew.retry_wait is None:
        details.attempt, details.first_attempt_at, row.queued_at = 1, tx.now, tx.now
        details.waited = details.last_wait = details.not_before = 0
    else:
        details.attempt += 1
        details.waited, details.last_wait = min(details.waited + renew.retry_wait, NEVER), renew.retry_wait
        details.not_before = min(tx.now + renew.retry_wait, NEVER)
        for child, ending in await lifecycle.apply_close_policies(tx, row):
            await lifecycle.close(tx, child, ending)
    lifecycle.release_kept_children(tx, row)
    if tx.keeps_replaced:
        await tx.flush()
        tx.changes.replaced.append((row.id, await reads.turns(tx.sql, row.pk)))
    await tx.fetch("DELETE FROM kit_journal WHERE run = ?", row.pk)
    dropped = await tx.fetch("DELETE FROM kit_inbox WHERE run = ? AND name IS NULL RETURNING length(event)", row.pk)
    details.inbox_size = max(0, details.inbox_size - sum(size for (size,) in dropped))
    tx.changes.posted[row.pk] = [item for item in tx.changes.posted.get(row.pk, ()) if type(item.event) is Message]
    for message in renew.unread:
        tx.put_in_inbox(row, InboxItem(message.number, message.sent_at, message))
    row.seed, row.workflow, row.owner = derive(row.seed, "next"), renew.invocation.workflow, None
    move(tx, row, "requeue")
    details.earlier_turns += length
    details.begun, details.suspended, details.sealed_by = False, 0, None
    details.deadline = renew.deadline
    if renew.queue is not None and renew.queue != row.queue:
        lifecycle.move_line(tx, row)
        row.queue, row.gate, details.admitted, details.queue_named = renew.queue, None, False, True
    lifecycle.begin_history(tx, row, renew.invocation)
    if not row.halted:
        lifecycle.enqueue(tx, row)
