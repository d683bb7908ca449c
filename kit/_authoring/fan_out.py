"""`kit.fan_out`: many calls side by side, with an outcome for each."""

import asyncio
import inspect
from collections.abc import Coroutine, Iterable
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

import msgspec

from .._model import limits
from .._model.effects import Abandon, CancelRun
from .._model.errors import RunCancelled, RunTimedOut, StepTimeout, UsageError
from .._model.times import SECOND, Duration, span
from .._replay.calls import Pending
from .._replay.execution import Execution
from .._replay.tasks import PatientFuture
from .context import durable
from .steps import StepCall, step_of
from .workflows import Call

T = TypeVar("T")
_Part: TypeAlias = StepCall | Call[Any] | Coroutine[Any, Any, Any]
_STARTS_PER_CALLBACK = 20


class Completed(msgspec.Struct, Generic[T], frozen=True):
    value: T
    run_id: str | None = None
    status: Literal["completed"] = "completed"
    error: None = None


class _Unsuccessful(msgspec.Struct, frozen=True):
    error: Exception
    run_id: str | None = None

    if not TYPE_CHECKING:  # Type checkers should go on asking for a look at `status` first.

        @property
        def value(self):
            raise AttributeError(f"this call is {self.status}, so it has no value: {self.error!r}") from self.error


class Failed(_Unsuccessful, frozen=True):
    status: Literal["failed"] = "failed"


class TimedOut(_Unsuccessful, frozen=True):
    """The call passed its own timeout, or had not ended at the fan-out's deadline."""

    status: Literal["timed_out"] = "timed_out"


Outcome: TypeAlias = Completed[T] | Failed | TimedOut


async def fan_out(
    calls: Iterable[Coroutine[Any, Any, T]],
    limit: int | None = None,
    timeout: Duration | None = None,
    on_timeout: Literal["cancel", "abandon"] = "cancel",
) -> list[Outcome[T]]:
    """Run step or workflow calls, at most `limit` at once, and return their outcomes in input order."""
    execution = await durable("kit.fan_out()")
    if not isinstance(calls, Iterable):
        raise UsageError("kit.fan_out() takes a list of calls, as in kit.fan_out([one(), another()])")
    checked = []
    for call in calls:
        checked.append(_take(call))
        if len(checked) % _STARTS_PER_CALLBACK == 0:
            await asyncio.sleep(0)  # A generator encodes each call's arguments, so share the host's loop.
    limits.check_count("limit", limit)
    limits.check_choice("on_timeout", on_timeout, "cancel", "abandon")
    length = None if timeout is None else span(timeout, "timeout")
    return await _FanOut(execution, checked, limit or len(checked), on_timeout == "abandon").run(length)


def _take(call: object) -> _Part:
    if isinstance(call, StepCall | Call):
        call.used = True
        return call
    if inspect.iscoroutine(call) and any(map(step_of, inspect.getcoroutinelocals(call).values())):
        return call  # An async decorator above a step, which holds that step.
    if isinstance(call, Coroutine):
        call.close()
    raise UsageError(f"kit.fan_out() takes calls of steps or workflows, not {call!r}; use asyncio.gather() for others")


class _FanOut:
    def __init__(self, execution: Execution, calls: list[_Part], limit: int, abandon: bool) -> None:
        self._execution = execution
        self._calls = calls
        self._limit = limit
        self._abandon = abandon
        self._running: dict[int, Pending | asyncio.Task[Any]] = {}
        self._outcomes: dict[int, Outcome[Any]] = {}
        self._expired = False
        self._wake_below = 0
        self._wakeup: PatientFuture[None] | None = None

    async def run(self, timeout: int | None) -> list[Outcome[Any]]:
        timer = None if timeout is None else self._execution.loop.call_later(timeout / SECOND, self._expire)
        try:
            for index, call in enumerate(self._calls if timeout is None or timeout > 0 else ()):
                await self._until_fewer_than(self._limit)
                if self._expired:
                    break
                self._start(index, call).add_done_callback(partial(self._finished, index))
                if (index + 1) % _STARTS_PER_CALLBACK == 0:
                    await asyncio.sleep(0)
            await self._until_fewer_than(1)
        except asyncio.CancelledError:
            if timer is not None:
                timer.cancel()  # The deadline must not end the wait for what is stopping.
            self._stop_all(abandon=False)
            await self._until_fewer_than(1, patiently=True)
            raise
        finally:
            if timer is not None:
                timer.cancel()
            self._stop_all(self._abandon and self._expired)
            for index, call in enumerate(self._calls):
                if type(call) is CoroutineType and index not in self._running:
                    call.close()  # If it never started, that was meant, and needs no warning.
        return [self._outcomes.get(index) or self._unfinished(index) for index in range(len(self._calls))]

    def _start(self, index: int, call: _Part) -> asyncio.Future[Any]:
        loop = self._execution.loop
        if isinstance(call, StepCall | Call):
            self._running[index] = pending = call.issue(self._execution)
            return pending.future
        # On this task's branch, so that adding or removing a decorator does not change the ids of the calls.
        self._running[index] = task = loop.start_task(call, loop.branch())
        return task

    async def _until_fewer_than(self, count: int, patiently: bool = False) -> None:
        while len(self._running) >= count and not self._expired and not self._execution.loop.is_closed():
            self._wake_below = count
            self._wakeup = PatientFuture(loop=self._execution.loop)
            self._wakeup.on_cancel = lambda: patiently
            await self._wakeup

    def _stop_all(self, abandon: bool) -> None:
        for pending in self._running.values():
            if isinstance(pending, Pending):
                child = pending.issued.target
                effect = None if not child else Abandon(child) if abandon else CancelRun(None, child)
                self._execution.stop(pending, effect)
            elif not pending.cancelling():
                pending.cancel()

    def _finished(self, index: int, future: asyncio.Future[Any]) -> None:
        run_id = _child_of(self._running.pop(index))
        error = RunCancelled("the call was cancelled") if future.cancelled() else future.exception()
        if not isinstance(error, Exception):
            self._outcomes[index] = Completed(future.result(), run_id)
        else:
            self._outcomes[index] = (TimedOut if isinstance(error, RunTimedOut | StepTimeout) else Failed)(
                error, run_id
            )
        if len(self._running) < self._wake_below:
            self._wake()

    def _expire(self) -> None:
        self._expired = True
        self._wake()

    def _wake(self) -> None:
        if self._wakeup is not None:
            self._wakeup.settle(None)

    def _unfinished(self, index: int) -> TimedOut:
        pending = self._running.get(index)
        error = TimeoutError(f"{'still running' if pending else 'not started'} at the fan-out's deadline")
        return TimedOut(error, _child_of(pending))


def _child_of(running: object) -> str | None:
    return running.issued.target or None if isinstance(running, Pending) else None
