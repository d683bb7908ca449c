"""What an operator can do to a run: pause, resume, fork and delete it."""

from collections.abc import Iterator, Mapping

from .._model.errors import RunClosed, RunExists, UsageError
from .._model.records import (
    CallKind,
    Cancelled,
    Done,
    Event,
    FailureUndone,
    Forked,
    Issued,
    Linked,
    Message,
    Resumed,
    SetAside,
    Status,
    Turn,
    encode,
    standing_turns,
)
from . import awaiters, lifecycle, reads
from .moves import move
from .rows import Awaiter, Details, Gate, InboxItem, RunRow
from .transaction import APPEND_TURN, Transaction

_AWAITS_ANOTHER_RUN = ("child", "start", "send", "cancel")


async def pause(tx: Transaction, run_id: str) -> None:
    row = await tx.get(run_id)
    if row.closed_at is not None:
        raise RunClosed(f"run {run_id!r} is {row.status}, so it cannot be paused")
    if row.status is Status.BLOCKED:
        row.details.blocked_by_code = False  # So that it waits for `resume`, not for the next deploy.
        tx.save(row)
        return
    move(tx, row, "pause")
    row.wake_at = None
    if row.gate != Gate.SLOT:
        row.gate = None
        lifecycle.move_line(tx, row)
    tx.save(row)


async def resume(tx: Transaction, run_id: str) -> None:
    row = await tx.get(run_id)
    if row.damaged:
        raise UsageError(f"run {run_id!r} cannot be resumed, because its row is damaged; fork or terminate it")
    if row.status is Status.FAILED:
        await _reopen(tx, row)
    elif row.closed_at is not None:
        raise RunClosed(f"run {run_id!r} is {row.status}, so it cannot be resumed; fork it instead")
    elif row.halted:
        lift_halt(tx, row)


async def resume_child(tx: Transaction, parent: RunRow, call: str, run_id: str) -> bool:
    """Resume a failed child whose failure has had no effect but on this call. Returns whether it could."""
    child, awaiter = await tx.find(run_id), Awaiter(parent.id, parent.seed, call)
    if child is None or child.details.told != awaiter or child.details.parent_pk != parent.pk:
        return False
    if child.details.policy == "abandon":  # It has a life of its own, and nobody may be waiting for it.
        return False
    try:
        await _reopen(tx, child, for_parent=True)
    except (UsageError, reads.Damaged):
        return False
    child.details.told = None
    await awaiters.add(tx, child, awaiter)
    return True


def lift_halt(tx: Transaction, row: RunRow) -> None:
    details = row.details
    if details.halted_at is not None:
        details.suspended += max(0, tx.now - details.halted_at)
    details.halted_at = details.error = None
    details.crashes, details.on_trial = 0, False
    if row.owner is not None:
        move(tx, row, "resume")
    else:
        move(tx, row, "resume to wait" if details.begun and details.admitted else "resume to queue")
        lifecycle.enqueue(tx, row)


async def _reopen(tx: Transaction, row: RunRow, for_parent: bool = False) -> None:
    await tx.flush()
    turns = await reads.turns(tx.sql, row.pk)
    since = row.details.failed_at or len(turns)
    superseded = [(seq, turn) for seq, turn in standing_turns(turns) if seq >= since]
    if effect := row.details.sealed_by or _effect_of(superseded):
        raise UsageError(
            f"run {row.id!r} cannot be resumed, because its failure has had effects: {effect}. "
            f"Use fork(at={since}) or an earlier checkpoint to go on in a new run."
        )
    if (told := row.details.told) is not None and not for_parent:
        raise UsageError(
            f"run {row.id!r} cannot be resumed by itself, because run {told.run_id!r} has been told of its failure. "
            f"If that is its parent and failed too, resume the parent. Or use fork(at={since}) to go on in a new run."
        )
    failure, unread = (await lifecycle.ending_of(tx, row)).failure, await reads.inbox(tx.sql, row.pk)
    await tx.fetch("DELETE FROM kit_endings WHERE run = ?", row.pk)
    tx.write(APPEND_TURN, row.pk, len(turns), encode(Turn(max(tx.now, turns[-1].at), Resumed(since, failure))))
    await _deliver_again(tx, row, turns, [turn for _, turn in superseded], unread)
    row.details.halted_at, row.closed_at, row.queued_at = row.closed_at, None, None
    row.details.admitted = False
    tx.changes.endings.pop(row.id, None)
    await lifecycle.count_child(tx, row, +1)
    lift_halt(tx, row)


def _effect_of(superseded: list[tuple[int, Turn]]) -> str | None:
    for seq, turn in superseded:
        if isinstance(turn.event, Forked):  # Undoing that would give it the keys and ids of its source.
            return "it was forked after that"
        stopped = {call.id for call in turn.calls if call.kind == "stop"}
        for call in turn.calls:
            # A step that was stopped in the turn that issued it never began.
            if call.target or (call.kind == "step" and call.id not in stopped):
                return f"at checkpoint {seq} it went on to {'cancel' if call.kind == 'stop' else 'call'} {call.name}"
    return None


def _taken_in(superseded: list[Turn], kinds: Mapping[str, CallKind]) -> Iterator[tuple[int, Event]]:
    """What the superseded turns took in, and when, except for the failures of steps."""
    for turn in superseded:
        event = turn.event.message if isinstance(turn.event, SetAside) else turn.event
        if isinstance(event, Message):
            yield event.sent_at, event
        elif (
            isinstance(event, Linked)
            or event == Cancelled(timed_out=False)
            or (isinstance(event, Done) and (kinds[event.call] != "step" or event.ending.status is Status.COMPLETED))
        ):
            yield turn.at, event


async def _deliver_again(
    tx: Transaction, row: RunRow, turns: list[Turn], superseded: list[Turn], unread: list[InboxItem]
) -> None:
    """Write the inbox anew, so that the run takes everything in the order that it would have."""
    kinds = {call.id: call.kind for turn in turns for call in turn.calls if call.kind != "stop"}
    await tx.fetch("DELETE FROM kit_inbox WHERE run = ?", row.pk)
    tx.changes.posted.pop(row.pk, None)
    row.details.unread = row.details.inbox_size = 0
    for at, event in (*_taken_in(superseded, kinds), *((item.at, item.event) for item in unread)):
        row.inbox_seq += 1  # Not `tx.post`: events keep their times, and signals the numbers that a fork knows them by.
        tx.put_in_inbox(row, InboxItem(row.inbox_seq, at, _failure_undone(event, kinds) or event))


def _failure_undone(event: Event, kinds: Mapping[str, CallKind]) -> FailureUndone | None:
    """A failed child is resumed only once its parent runs again, since it may share the parent's slot."""
    if isinstance(event, Done) and event.ending.status is Status.FAILED and kinds.get(event.call) in ("child", "start"):
        return FailureUndone(event.call, event.ending)
    return None


async def fork(tx: Transaction, run_id: str, at: int, fork_id: str, seed: str) -> RunRow:
    source = await tx.get(run_id)
    if await tx.find(fork_id) is not None:
        raise RunExists(f"run {fork_id!r} exists; choose another id for the fork")
    await tx.flush()
    turns = await reads.turns(tx.sql, source.pk)
    if not 0 <= at <= len(turns):
        raise UsageError(f"run {run_id!r} has checkpoints 0 to {len(turns) - 1}, so it cannot be forked at {at}")
    at = max(at, 1)  # Every run needs its arguments.
    if call := _open_call(turns[:at]):
        raise UsageError(
            f"run {run_id!r} cannot be forked at {at}, where it waits on its child or peer {call.target!r}; "
            "choose a checkpoint before that call or after its end"
        )
    details = Details(source.details.fingerprint, source.details.original_workflow, begun=at > 1)
    details.timeout, details.earlier_turns = source.details.timeout, source.details.earlier_turns
    details.history_size = source.details.history_size
    row = RunRow(
        await tx.unused_pk(), fork_id, source.workflow, source.queue, source.queue_key, source.priority,
        None, tx.now, Status.PENDING, seed, inbox_seq=source.inbox_seq, details=details,
    )  # fmt: skip
    await tx.fetch(
        "INSERT INTO kit_journal SELECT CAST(? AS bigint), seq, turn FROM kit_journal WHERE run = ? AND seq < ?",
        row.pk, source.pk, at,
    )  # fmt: skip
    marker = Turn(max(tx.now, turns[at - 1].at), Forked(run_id, seed), ended=turns[at - 1].ended)
    tx.write(APPEND_TURN, row.pk, at, encode(marker))
    await _copy_feeds(tx, source, row, details.earlier_turns + at)
    await _copy_unread(tx, source, row, turns, at)
    lifecycle.enqueue(tx, row)
    return row


def _open_call(turns: list[Turn]) -> Issued | None:
    open_calls: dict[str, Issued] = {}
    for _, turn in standing_turns(turns):
        if isinstance(turn.event, Done):
            open_calls.pop(turn.event.call, None)
        open_calls |= {call.id: call for call in turn.calls if call.kind in _AWAITS_ANOTHER_RUN}
    return next(iter(open_calls.values()), None)


async def _copy_feeds(tx: Transaction, source: RunRow, row: RunRow, before: int) -> None:
    await tx.fetch(
        "INSERT INTO kit_feeds SELECT CAST(? AS bigint), name, seq, turn, attempt, value FROM kit_feeds "
        "WHERE run = ? AND turn < ?",
        row.pk, source.pk, before,
    )  # fmt: skip
    last = await tx.fetch("SELECT name, max(seq) FROM kit_feeds WHERE run = ? GROUP BY name", row.pk)
    row.details.feeds = {name: seq for name, seq in last}


async def _copy_unread(tx: Transaction, source: RunRow, row: RunRow, turns: list[Turn], at: int) -> None:
    """Copy the signals that had arrived by the cut, but that the workflow took later or not at all."""
    arrived = turns[at].seen if at < len(turns) else source.inbox_seq
    taken = {turn.event.number for _, turn in standing_turns(turns[: at + 1]) if isinstance(turn.event, Message)}
    later = [turn.event for turn in turns] + [item.event for item in await reads.inbox(tx.sql, source.pk)]
    signals = {event.number: event for event in later if isinstance(event, Message) and event.reply_key is None}
    for number, signal in signals.items():
        if number <= arrived and number not in taken:
            tx.put_in_inbox(row, InboxItem(number, signal.sent_at, signal))


async def delete(tx: Transaction, run_id: str) -> None:
    row = await tx.get(run_id)
    if row.closed_at is None:
        raise UsageError(f"run {run_id!r} is {row.status}; cancel or terminate it before you delete it")
    await lifecycle.erase(tx, [row])
