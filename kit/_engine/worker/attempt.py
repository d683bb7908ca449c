"""One attempt of a step, as a task on the host's loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Literal, Protocol

import anyio

from ..._authoring.sleeping import release
from ..._authoring.step_scope import KeyUse, step_scope
from ..._authoring.steps import Step
from ..._model.errors import ChangedSharedObject, StepTimeout
from ..._model.records import Done, Retrying, derive
from ..._model.times import SECOND
from ..._replay import hooks
from ..._replay.calls import PendingStep
from ..base.environment import Environment
from ..base.telemetry import Telemetry
from .membership import Membership
from .run_machine import RunMachine
from .sharing import Loan, Sharing
from .verdict import Verdict

log = logging.getLogger("kit")


class Services(Protocol):
    """What an attempt needs of its executor."""

    loop: asyncio.AbstractEventLoop
    environment: Environment
    telemetry: Telemetry
    lease: Membership
    sharing: Sharing
    resources: tuple[object, ...]
    any_number_of_threads: anyio.CapacityLimiter
    process_is_exiting: bool

    def is_being_cancelled(self) -> bool: ...
    def ended(self, attempt: "Attempt", outcome: Done | Retrying, thread_goes_on: bool, now: int) -> None: ...
    def exited(self, attempt: "Attempt") -> None: ...
    def faulted(self, attempt: "Attempt", error: BaseException) -> None: ...
    def published(self, attempt: "Attempt", feed: str, value: bytes) -> None: ...
    def awaiting_a_run(self, attempt: "Attempt") -> AbstractContextManager[None]: ...


class Attempt:
    """An attempt ends when it has an outcome, and exits when its code has stopped.

    The two differ for a thread that has passed its timeout: it cannot be stopped, and keeps its slots.
    """

    __slots__ = (
        "_executor", "_row", "_stopping", "_thread", "function", "interruption", "is_async", "key_use", "number",
        "pending", "phase", "resources", "run", "run_id", "sleepers", "step", "task",
    )  # fmt: skip

    def __init__(self, executor: Services, run: RunMachine, pending: PendingStep) -> None:
        self.run = run
        self.pending = pending
        self.step: Step = pending.definition
        self.function, self.is_async = executor.environment.function_of(self.step)
        self.run_id = run.row.id
        self.number = pending.tries.count + 1
        self.resources = executor.resources
        self.key_use: KeyUse | None = None
        self.phase: Literal["new", "awaiting", "in a thread", "returned", "ended"] = "new"
        self.interruption: Literal["stop", "timeout", "abandon"] | None = None
        self.sleepers = 0
        self.task: asyncio.Task[None] | None = None
        self._executor = executor
        self._row = run.row
        self._stopping = False
        self._thread: concurrent.futures.Future[None] | None = None

    def start(self) -> None:
        # Not through the host's task factory, which may start it at once or give it a request's context.
        self.task = asyncio.Task(self._run(), loop=self._executor.loop, context=contextvars.Context())

    def stop(self) -> None:
        """Its outcome still comes, once it has stopped. A thread is waited for."""
        self._stopping = True
        self._interrupt("stop")

    def abandon(self) -> None:
        self._interrupt("abandon")
        self.interruption = "abandon"

    def _interrupt(self, why: Literal["stop", "timeout", "abandon"]) -> None:
        if self.interruption is None and self.phase != "returned" and self.phase != "ended":
            if self.phase == "in a thread" and why != "timeout":
                return
            self.interruption = why
            if self.phase != "new" and self.task is not None:
                self.task.cancel()

    # For the step's code

    @property
    def idempotency_key(self) -> str:
        return derive(self._row.seed, f"key/{self.pending.issued.id}")

    def now(self) -> int:
        return self._executor.environment.now()

    def publish(self, feed: str, value: bytes) -> None:
        if hooks.running_loop() is not self._executor.loop:
            self._executor.loop.call_soon_threadsafe(self.publish, feed, value)
        elif self.phase != "ended" and self.interruption != "abandon":
            self._executor.published(self, feed, value)

    async def sleep_until(self, when: int) -> None:
        if when <= self.now() or hooks.running_loop() is not self._executor.loop:
            await asyncio.sleep((when - self.now()) / SECOND)
            return
        woken = self._executor.loop.create_future()
        alarm = self._executor.environment.call_at(when, partial(release, woken))
        try:
            with self._sleeping():
                await woken
        finally:
            alarm.cancel()

    async def wait_for_run(self, changed: Awaitable[None]) -> None:
        if hooks.running_loop() is not self._executor.loop:
            await changed
            return
        with self._sleeping(), self._executor.awaiting_a_run(self):
            await changed

    @contextmanager
    def _sleeping(self) -> Iterator[None]:
        """Meanwhile it waits for time or for another run, so a fake clock need not wait for it."""
        self.sleepers += 1
        self._executor.environment.stir()
        try:
            yield
        finally:
            self.sleepers -= 1

    # The task

    async def _run(self) -> None:
        step_scope.set(self)
        try:
            await self._attempt()
        except (KeyboardInterrupt, SystemExit) as exit:
            self._executor.process_is_exiting = isinstance(exit, SystemExit)
            if self._executor.process_is_exiting:
                message = "the process is exiting from inside step %s of run %r, which will run again"
                log.error(message, self.step.name, self.run_id, exc_info=True, extra={"run_id": self.run_id})
            assert self.task is not None
            self.task.add_done_callback(asyncio.Task.exception)  # It leaves through the loop; do not log it too.
            raise
        except (Exception, asyncio.CancelledError) as fault:
            if self.interruption != "abandon" and not self._executor.is_being_cancelled():
                self._executor.faulted(self, fault)
        finally:
            self.phase = "ended"
            self.task = None  # Its context holds this attempt, and a cycle would be work for the collector.
            self._executor.exited(self)

    async def _attempt(self) -> None:
        executor, pending = self._executor, self.pending
        if executor.lease.lapsed:  # If the run has moved meanwhile, renewing abandons this attempt.
            await executor.lease.renew()
        loan = await executor.sharing.lend(self.run, pending) if pending.given.shared else None
        verdict = Verdict(pending, self.run_id, executor.environment.now())
        value, error = (None, asyncio.CancelledError()) if self.interruption else await self._call(verdict)
        self.phase = "returned"
        if self.key_use is not None:
            error = self.key_use.refusal or error
        if loan is not None:
            error = await self._complaint(loan) or error
        if self.interruption == "abandon":
            return
        now = executor.environment.now()
        if self._stopping and isinstance(error, asyncio.CancelledError):
            outcome: Done | Retrying = verdict.stopped()
        else:
            outcome = verdict.of(value, error, now, not self._stopping)
        overrun = self._thread if self._thread is not None and self.interruption and not self._thread.cancel() else None
        self.phase = "ended"
        executor.ended(self, outcome, overrun is not None, now)
        if overrun is not None:
            verdict.log(
                logging.WARNING, "has passed its timeout, but its thread cannot be stopped; a retry waits for it"
            )
            await self._outlast(overrun, None if isinstance(error, ChangedSharedObject) else loan)

    async def _outlast(self, thread: concurrent.futures.Future[None], loan: Loan | None) -> None:
        await asyncio.wrap_future(thread)
        if loan is not None and (complaint := await self._complaint(loan)):
            raise complaint  # It is too late to fail the step, so this blocks the run.

    async def _call(self, verdict: Verdict) -> tuple[Any, BaseException | None]:
        """What the step's function returned, or what it raised."""
        executor, timeout, given = self._executor, self.step.timeout, verdict.given
        timer = (
            None if timeout is None else executor.environment.call_later(timeout, partial(self._interrupt, "timeout"))
        )
        try:
            if self.step.retry is not None:
                verdict.begin(self.step.retry)
            executor.environment.attempt_begins(self.step, given)
            with executor.telemetry.step(self._row, self.step.name, self.number):
                self.phase = "awaiting"
                if self.is_async:
                    value = await given.call(self.function)
                else:
                    value = await self._in_a_thread(partial(given.call, self.function), verdict)
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except asyncio.CancelledError as cancel:
            if self.interruption == "timeout":  # The traceback shows where the step was when its time ran out.
                problem = f"step {self.step.name} took over {(timeout or 0) / SECOND:g} seconds"
                return None, StepTimeout(problem).with_traceback(cancel.__traceback__)
            if self.interruption is None and executor.is_being_cancelled():
                raise  # The host is cancelling every task. That is no outcome.
            return None, cancel
        except BaseException as error:
            return None, error
        finally:
            if timer is not None:
                timer.cancel()
        if self.is_async and timeout is not None and (took := self.now() - verdict.began) > timeout:
            verdict.log(
                logging.WARNING,
                f"returned after {took / SECOND:g} seconds, past its timeout, and its result stands. It blocked "
                "the event loop or swallowed its cancellation; a step that blocks should be a plain def",
            )
        return value, None

    async def _in_a_thread(self, call: Callable[[], Any], verdict: Verdict) -> Any:
        thread = self._thread = concurrent.futures.Future[None]()

        def guarded() -> Any:
            if not thread.set_running_or_notify_cancel():  # Its time ran out before the thread got to it.
                return None
            try:
                value = call()
                if not inspect.isawaitable(value) and self.interruption is None:
                    self.phase = "returned"  # The timeout does not cover the check.
                    verdict.check_early(value)
                return value
            except SystemExit as exit:  # In plain Python too, that would end only the thread.
                raise RuntimeError(f"step {self.step.name} called sys.exit({exit.code!r})") from exit
            finally:
                thread.set_result(None)

        self.phase = "in a thread"
        limiter = self._executor.any_number_of_threads
        value = await anyio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=limiter)
        self._thread = None
        if not inspect.isawaitable(value):
            return value
        self.phase = "awaiting"  # A plain function may wrap an async one, as many decorators do.
        return await value

    async def _complaint(self, loan: Loan) -> BaseException | None:
        while self.interruption != "abandon" and not self._executor.is_being_cancelled():
            with suppress(asyncio.CancelledError):  # The step may have left a cancel of its own task behind.
                return await loan.complaint()
        raise asyncio.CancelledError
