"""How runs start, take input and close, and what that does to their parents, children and queues.

A function that raises a `kit.Error` does so before it changes anything.
"""

from .._model import limits
from .._model.effects import DEFAULT_QUEUE, Invocation, KeyedMessage, StartOptions
from .._model.errors import InboxFull, RunClosed, RunExists
from .._model.records import Cancelled, Created, Done, Ending, Status, Turn, encode
from .._model.times import NEVER
from . import awaiters, keys, reads
from .moves import move
from .rows import Awaiter, Details, Gate, RunRow
from .schema import ENDINGS, PARTS_OF_A_RUN, RELEASES, RUNS
from .transaction import APPEND_TURN, Transaction

_ADD_ENDING = ENDINGS.upsert()
_RELEASE = RELEASES.upsert()
_MOST_ERROR_TEXT = 2000


async def start(
    tx: Transaction,
    run_id: str,
    seed: str,
    invocation: Invocation,
    options: StartOptions,
    keyed: KeyedMessage | None = None,
    trace: dict[str, str] | None = None,
    parent: RunRow | None = None,
) -> RunRow:
    """Create the run, or join the one that has this id. A new run is the one that has this `seed`."""
    row = await tx.find(run_id)
    if row is not None and row.closed_at is not None and options.restart:
        await erase(tx, [row])
        row = None
    if row is None:
        details = Details(invocation.fingerprint, invocation.workflow, timeout=options.timeout, trace=trace or {})
        details.not_before = min(tx.now + options.delay, NEVER) if options.delay else 0
        queue, details.queue_named = options.queue or DEFAULT_QUEUE, options.queue is not None
        row = RunRow(
            await tx.unused_pk(), run_id, invocation.workflow, queue, options.queue_key, options.priority,
            parent.id if parent else None, tx.now, Status.PENDING, seed, details=details,
        )  # fmt: skip
        if parent is not None:
            _adopt(tx, parent, row)
        begin_history(tx, row, invocation)
        enqueue(tx, row)
    elif (row.details.original_workflow, row.details.fingerprint) != (invocation.workflow, invocation.fingerprint):
        same = row.details.original_workflow == invocation.workflow
        other = "other arguments" if same else f"another workflow, {row.details.original_workflow}"
        raise RunExists(f"run {run_id!r} was started with {other}; choose another id, or use engine.get()")
    if keyed is not None:
        await deliver(tx, row, keyed)
    return row


def _adopt(tx: Transaction, parent: RunRow, child: RunRow) -> None:
    held = ((parent.queue, parent.queue_key),) if parent.gate == Gate.SLOT and parent.queue_key else ()
    child.details.slots = parent.details.slots + held
    child.details.parent_pk = parent.pk
    child.details.trace = parent.details.trace
    parent.details.open_children += 1
    tx.save(parent)


def begin_history(tx: Transaction, row: RunRow, invocation: Invocation) -> None:
    created = Created(row.workflow, invocation.arguments, row.seed, invocation.positional)
    turn = tx.changes.first_turns[row.seed] = Turn(tx.now, created)
    row.details.history_size = len(body := encode(turn))
    tx.write(APPEND_TURN, row.pk, 0, body)


def enqueue(tx: Transaction, row: RunRow) -> None:
    """Put an unowned run where an engine will find it."""
    if row.details.admitted or row.details.not_before > tx.now:
        row.wake_at = max(row.details.not_before, tx.now)
    else:
        row.wake_at, row.queued_at = None, row.queued_at or tx.now
        row.gate = Gate.HELD if needs_slot(row) else Gate.READY
        move_line(tx, row)
    tx.save(row)


def needs_slot(row: RunRow) -> bool:
    return row.queue_key is not None and (row.queue, row.queue_key) not in row.details.slots


def move_line(tx: Transaction, row: RunRow) -> None:
    if row.queue_key is not None:
        tx.moved_lines[row.queue, row.queue_key] = None


async def send(tx: Transaction, run_id: str, keyed: KeyedMessage) -> bool:
    return await deliver(tx, await tx.get(run_id), keyed)


async def deliver(tx: Transaction, row: RunRow, keyed: KeyedMessage) -> bool:
    """Returns False for a repeated key."""
    if await keys.is_repeated(tx, row, keyed):
        return False
    if row.closed_at is not None:
        raise RunClosed(f"run {row.id!r} is {row.status}, so it cannot take {keyed.message.name!r}")
    if row.details.unread >= limits.UNREAD_SIGNALS:
        raise InboxFull(f"run {row.id!r} has {row.details.unread:,} unread signals; let it catch up first")
    keys.add(tx, row, keyed)
    tx.post(row, keyed.message)
    return True


async def cancel(tx: Transaction, run_id: str) -> None:
    """Does nothing to a run that has closed or has already been asked."""
    row = await tx.get(run_id)
    if _ask_to_cancel(tx, row):
        await close(tx, row, Ending(Status.CANCELLED))


def _ask_to_cancel(tx: Transaction, row: RunRow) -> bool:
    """Returns True if the run has no code to clean up, and should be closed at once instead."""
    if row.closed_at is not None or row.details.cancelling:
        return False
    if not row.details.begun:
        return True
    row.details.cancelling = True
    tx.post(row, Cancelled())
    return False


async def terminate(tx: Transaction, run_id: str) -> None:
    row = await tx.get(run_id)
    if row.closed_at is None:
        await close(tx, row, Ending(Status.TERMINATED))


async def fail(tx: Transaction, run_id: str, seed: str, ending: Ending) -> None:
    """Close a run whose code cannot be told that it has failed."""
    row = await tx.find(run_id)
    if row is not None and row.seed == seed and row.closed_at is None:
        await close(tx, row, ending)


async def close(tx: Transaction, row: RunRow, ending: Ending) -> None:
    closing = [(row, ending)]
    for row, ending in closing:  # It grows, since a family can be deeper than the stack.
        _mark_closed(tx, row, ending)
        release_kept_children(tx, row)
        if row.parent or row.details.awaiters or row.details.schedule:
            await _tell_family(tx, row, ending)
        if row.details.open_children:
            closing += await apply_close_policies(tx, row)


def _mark_closed(tx: Transaction, row: RunRow, ending: Ending) -> None:
    move(tx, row, ending.status)  # type: ignore[arg-type]
    row.closed_at = tx.now
    row.owner = row.wake_at = row.gate = None
    row.epoch += 1
    row.details.error = ending.failure.summary[:_MOST_ERROR_TEXT] if ending.failure else None
    move_line(tx, row)
    tx.write(_ADD_ENDING, row.pk, encode(ending))
    tx.changes.endings[row.id] = ending
    tx.save(row)


async def _tell_family(tx: Transaction, row: RunRow, ending: Ending) -> None:
    await count_child(tx, row, -1)
    for awaiter, waiting in await awaiters.take(tx, row):
        tell(tx, row, waiting, awaiter, ending)
    tx.save(row)
    if row.details.schedule is not None:
        query = "UPDATE kit_schedules SET wake_at = ? WHERE name = ? AND wake_at IS NULL"
        await tx.fetch(query, tx.now, row.details.schedule)
        tx.changes.schedule_due = tx.now


def tell(tx: Transaction, closed: RunRow, waiting: RunRow, awaiter: Awaiter, ending: Ending) -> None:
    tx.post(waiting, Done(awaiter.call, ending))
    if ending.status is Status.FAILED:
        if closed.details.told is None:
            closed.details.told = awaiter
        else:
            closed.details.sealed_by = f"run {waiting.id!r} has been told of it"


def release_kept_children(tx: Transaction, parent: RunRow) -> None:
    """Have `prune` look again at the children that it kept for this run. There may be too many to change here."""
    if parent.details.keeps_children:
        parent.details.keeps_children = False
        tx.write(_RELEASE, parent.id, tx.now)
        tx.save(parent)


async def count_child(tx: Transaction, child: RunRow, change: int) -> None:
    parent = await tx.find(child.parent) if child.parent else None
    if parent is not None and parent.pk == child.details.parent_pk:
        parent.details.open_children += change
        tx.save(parent)


async def apply_close_policies(tx: Transaction, parent: RunRow) -> list[tuple[RunRow, Ending]]:
    """Returns the children that have to close at once."""
    closing = []
    for child in await tx.select("parent = ? AND closed_at IS NULL ORDER BY pk FOR UPDATE", parent.id):
        details = child.details
        if details.parent_pk != parent.pk:
            continue
        slot = child.queue, child.queue_key
        if parent.closed_at is not None and slot in details.slots and slot not in parent.details.slots:
            # The slot that it shared was its parent's, so it now needs its own.
            details.slots = tuple(other for other in details.slots if other != slot)
            parent.details.sealed_by = f"its place in its queue has passed to its child {child.id!r}"
            child.gate = Gate.SLOT if details.admitted else child.gate
            tx.save(child)
        if details.policy == "abandon":
            continue
        parent.details.sealed_by = f"the close policy of its child {child.id!r} has been applied"
        if details.policy == "terminate" and not details.cancelling:
            closing.append((child, Ending(Status.TERMINATED)))
        elif _ask_to_cancel(tx, child):
            closing.append((child, Ending(Status.CANCELLED)))
    tx.save(parent)
    return closing


def block(tx: Transaction, row: RunRow, reason: str, by_code: bool) -> None:
    by_code = by_code and row.status is not Status.PAUSED
    move(tx, row, "block")
    row.wake_at, row.details.error = None, limits.printable(reason[:_MOST_ERROR_TEXT])
    row.details.halted_at, row.details.blocked_by_code = tx.now, by_code
    tx.changes.blocked.append(row)
    tx.save(row)


async def erase(tx: Transaction, rows: list[RunRow]) -> None:
    await tx.flush()
    for row in rows:
        for table in PARTS_OF_A_RUN:
            tx.write(table.delete("run"), row.pk)
        tx.write(RUNS.delete(), row.pk)
        tx.forget(row)
    await tx.flush()
    tx.sql.announce()


async def ending_of(tx: Transaction, closed: RunRow) -> Ending:
    await tx.flush()
    _, ending = await reads.run_and_ending(tx.sql, closed.id)
    assert ending is not None
    return ending
