"""What each kind of event does to a run. The first time and on replay, it does the same."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._model import records
from .._model.effects import ResumeChild
from .._model.errors import ChangedSharedObject
from .._model.records import Status
from .._model.values import failures
from .calls import Pending, PendingStep
from .divergence import diverged
from .tasks import Branch

if TYPE_CHECKING:
    from .execution import Execution

_COMPLETED = Status.COMPLETED  # Looking up an enum's member is slow on 3.11.


def _created(execution: "Execution", event: records.Created) -> None:
    execution.created, execution.seed = event, event.seed


def _started(execution: "Execution", event: records.Started) -> None:
    created = execution.created
    assert created is not None
    execution.started_at, execution.timeout = execution.now, event.timeout
    coroutine = execution.program.begin(created)
    execution.main = execution.loop.start_task(coroutine, Branch.root(created.seed), context=contextvars.Context())


def _done(execution: "Execution", event: records.Done) -> None:
    pending = _pending(execution, event.call)
    ending = event.ending
    if ending.status is _COMPLETED:
        pending.future.settle(pending.value_of(ending.value))
    elif not pending.future.done():
        error = failures.error_of(ending, pending.issued.target)
        execution.blame(error, execution.seq)
        if type(pending) is PendingStep and pending.incident is not None:
            execution.incidents.append((error, pending.incident))
        if isinstance(error, ChangedSharedObject):
            execution.misused(error)
        waiter = pending.future if pending.linked is None or pending.linked.done() else pending.linked
        waiter.settle(None, error)
        if pending.linked is not None and pending.future.done() and not pending.future.cancelled():
            pending.future.exception()  # Nobody has to ask a started child for its result.
    del execution.pending[event.call]
    execution.changed_steps.pop(event.call, None)


def _linked(execution: "Execution", event: records.Linked) -> None:
    pending = _pending(execution, event.call)
    pending.own = event.own
    if pending.linked is not None:
        pending.linked.settle(None)


def _failure_undone(execution: "Execution", event: records.FailureUndone) -> None:
    child = _pending(execution, event.call)
    execution.emit(ResumeChild(event.call, child.issued.target, event.ending, wanted=not child.stopping))


def _retrying(execution: "Execution", event: records.Retrying) -> None:
    step = _pending(execution, event.call)
    assert isinstance(step, PendingStep)
    step.tries, step.retry_at = step.tries.and_one(event.began, event.wait), event.retry_at
    execution.changed_steps[event.call] = step


def _fired(execution: "Execution", event: records.Fired) -> None:
    timer = execution.timers.pending.pop(event.call, None)
    if timer is None:
        raise diverged(execution, "a timer firing", "had cancelled that timer")
    # anyio checks the time in its callback, and today's code may ask for a longer wait than was recorded.
    loop = execution.loop
    now, loop.now = loop.now, max(loop.now, timer.run_time)
    loop.invoke(timer.handle)
    loop.now = now


def _message(execution: "Execution", event: records.Message) -> None:
    channel = execution.channels.get(event.channel)
    codec = channel.wanted_as() if channel else None
    if channel is None or codec is None:
        raise diverged(execution, f"the receipt of {event.name!r}", "was not waiting for it")
    channel.buffer.append((event, codec, codec.decode(event.value)))
    channel.wake()


def _cancelled(execution: "Execution", event: records.Cancelled) -> None:
    if execution.cancelled is None and execution.main is not None:
        execution.cancelled, execution.cancelled_at = event, execution.seq
        execution.main.cancel()


def _resumed(execution: "Execution", _: records.Resumed | records.Forked) -> None:
    for id, step in execution.pending.items():
        if isinstance(step, PendingStep):
            step.forget_attempts()
            execution.changed_steps[id] = step


def _forked(execution: "Execution", event: records.Forked) -> None:
    execution.seed = event.seed
    if execution.started_at is not None:
        execution.started_at = execution.now
    _resumed(execution, event)


def _pending(execution: "Execution", call: str) -> Pending:
    if call not in execution.pending:
        raise diverged(execution, f"the end of call {call}", "never made that call")
    return execution.pending[call]


APPLY: dict[type, Callable[["Execution", Any], None]] = {
    records.Created: _created,
    records.Started: _started,
    records.Done: _done,
    records.Linked: _linked,
    records.FailureUndone: _failure_undone,
    records.Retrying: _retrying,
    records.Fired: _fired,
    records.Message: _message,
    records.Cancelled: _cancelled,
    records.Resumed: _resumed,
    records.Forked: _forked,
}
