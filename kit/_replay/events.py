"""What each kind of event does to a run. The first time and on replay, it does the same."""

import contextvars
from collections.abc import Callable
from typing import Any

from .._model import records
from .._model.effects import ResumeChild
from .._model.errors import ChangedSharedObject
from .._model.records import Status
from .._model.values import failures
from .calls import Pending, PendingStep
from .divergence import diverged
from .state import RunState
from .tasks import Branch

_COMPLETED = Status.COMPLETED  # Looking up an enum's member is slow on 3.11.


def _created(run: RunState, event: records.Created) -> None:
    run.created, run.seed = event, event.seed


def _started(run: RunState, event: records.Started) -> None:
    created = run.created
    assert created is not None
    run.started_at, run.timeout = run.now, event.timeout
    coroutine = run.program.begin(created)
    run.main = run.loop.start_task(coroutine, Branch.root(created.seed), context=contextvars.Context())


def _done(run: RunState, event: records.Done) -> None:
    pending = _pending(run, event.call)
    ending = event.ending
    if ending.status is _COMPLETED:
        pending.future.settle(pending.value_of(ending.value))
    elif not pending.future.done():
        error = failures.error_of(ending, pending.issued.target)
        run.blame(error, run.seq)
        if type(pending) is PendingStep and pending.incident is not None:
            run.stands_for(error, pending.incident)
        if type(pending) is PendingStep and isinstance(error, ChangedSharedObject):
            run.misused(error)
        waiter = pending.future if pending.linked is None or pending.linked.done() else pending.linked
        waiter.settle(None, error)
        if pending.linked is not None and pending.future.done() and not pending.future.cancelled():
            pending.future.exception()  # Nobody has to ask a started child for its result.
    del run.pending[event.call]


def _linked(run: RunState, event: records.Linked) -> None:
    pending = _pending(run, event.call)
    pending.own = event.own
    if pending.linked is not None:
        pending.linked.settle(None)


def _failure_undone(run: RunState, event: records.FailureUndone) -> None:
    child = _pending(run, event.call)
    run.emit(ResumeChild(event.call, child.issued.target, event.ending, wanted=not child.stopping))


def _retrying(run: RunState, event: records.Retrying) -> None:
    step = _pending(run, event.call)
    assert isinstance(step, PendingStep)
    step.tries, step.retry_at = step.tries.and_one(event.began, event.wait), event.retry_at
    run.output.steps.append(step)


def _fired(run: RunState, event: records.Fired) -> None:
    timer = run.timers.pending.pop(event.call, None)
    if timer is None:
        raise diverged(run, "a timer firing", "had cancelled that timer")
    # anyio checks the time in its callback, and today's code may ask for a longer wait than was recorded.
    loop = run.loop
    now, loop.now = loop.now, max(loop.now, timer.run_time)
    loop.invoke(timer.handle)
    loop.now = now


def _message(run: RunState, event: records.Message) -> None:
    channel = run.channels.get(event.channel)
    codec = channel.wanted_as() if channel else None
    if channel is None or codec is None:
        raise diverged(run, f"the receipt of {event.name!r}", "was not waiting for it")
    channel.buffer.append((event, codec, codec.decode(event.value)))
    channel.wake()


def _cancelled(run: RunState, event: records.Cancelled) -> None:
    if run.cancelled is None and run.main is not None:
        run.cancelled, run.cancelled_at = event, run.seq
        run.main.cancel()


def _resumed(run: RunState, _: records.Resumed | records.Forked) -> None:
    for step in run.pending.values():
        if isinstance(step, PendingStep):
            step.forget_attempts()


def _forked(run: RunState, event: records.Forked) -> None:
    run.seed = event.seed
    if run.started_at is not None:
        run.started_at = run.now
    _resumed(run, event)


def _pending(run: RunState, call: str) -> Pending:
    if call not in run.pending:
        raise diverged(run, f"the end of call {call}", "never made that call")
    return run.pending[call]


APPLY: dict[type, Callable[[RunState, Any], None]] = {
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
