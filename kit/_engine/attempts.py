"""One attempt of a step, as a task on the host's loop."""

import asyncio
import contextvars
import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import anyio

from .._authoring.context import Current, step_scope
from .._authoring.sleeping import release
from .._authoring.steps import Step
from .._model.errors import StepTimeout
from .._model.records import Done, Ending, Retrying, Status, derive
from .._model.times import SECOND
from .._model.values import failures
from .._model.values.fingerprints import Arguments
from .._replay import hooks
from .._replay.calls import PendingStep
from .._store.rows import RunRow
from .environment import Environment
from .membership import Membership
from .telemetry import Telemetry

log = logging.getLogger("kit")

THREADS = 40
STOPPED = Ending(Status.CANCELLED)


class Bench:
    """What all of an engine's attempts share."""

    def __init__(
        self, environment: Environment, telemetry: Telemetry, resources: tuple[object, ...], lease: Membership
    ) -> None:
        self.lease = lease
        self.environment = environment
        self.telemetry = telemetry
        self.resources = resources
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.attempts: set[Attempt] = set()
        self.process_is_exiting = False
        # Not anyio's default limiter, which the host's web framework also draws on.
        self.threads = anyio.Semaphore(THREADS, fast_acquire=True)
        self.unlimited = anyio.CapacityLimiter(math.inf)
        self._slots: dict[Step, anyio.Semaphore] = {}

    def slots(self, step: Step, count: int) -> anyio.Semaphore:
        if step not in self._slots:
            self._slots[step] = anyio.Semaphore(count, fast_acquire=True)
        return self._slots[step]


class Listener(Protocol):
    row: RunRow

    def attempt_ended(self, outcome: Done | Retrying) -> None: ...
    def attempt_exited(self, attempt: "Attempt") -> None: ...
    def publish(self, feed: str, value: bytes, attempt: int) -> None: ...


class Attempt:
    """An attempt ends when it has an outcome, and exits when its code has stopped.

    The two differ for a thread that has passed its timeout: it cannot be stopped, and keeps its slot.
    """

    def __init__(self, bench: Bench, listener: Listener, pending: PendingStep) -> None:
        self.pending = pending
        self.step: Step = pending.definition
        self.run_id = listener.row.id
        self.resources = bench.resources
        self.number = pending.attempts + 1
        self.began: int | None = None
        self.sleepers = 0
        self.ended = False
        self._bench = bench
        self._listener = listener
        self._row = listener.row
        self._in_thread = self._stopping = self._timed_out = self._returned = False
        self._ending: Ending | None = None
        bench.attempts.add(self)
        self.task = bench.loop.create_task(self._run(), context=bench.context.copy())

    def stop(self) -> None:
        """Ask it to stop. Its outcome still comes, once it has."""
        if self._stopping or self not in self._bench.attempts:
            return
        self._stopping = True
        if self.began is None:
            self._end(Done(self.pending.issued.id, STOPPED))
            self._exit()
        if not self._in_thread and not self._timed_out:
            self.task.cancel()

    def abandon(self) -> None:
        """Stop it, and discard its outcome."""
        self.ended = True
        self.stop()

    # For the step's code

    def current(self) -> Current:
        return Current(self.run_id, self.number, derive(self._row.seed, f"key/{self.pending.issued.id}"))

    def now(self) -> int:
        return self._bench.environment.now()

    def publish(self, feed: str, value: bytes) -> None:
        if hooks.running_loop() is not self._bench.loop:
            self._bench.loop.call_soon_threadsafe(self.publish, feed, value)
        elif not self.ended:
            self._listener.publish(feed, value, self.number)

    async def sleep_until(self, when: int) -> None:
        if when <= self.now() or hooks.running_loop() is not self._bench.loop:
            return await asyncio.sleep((when - self.now()) / SECOND)
        woken = self._bench.loop.create_future()
        alarm = self._bench.environment.call_at(when, partial(release, woken))
        try:
            with self.sleeping():
                await woken
        finally:
            alarm.cancel()

    @contextmanager
    def sleeping(self) -> Iterator[None]:
        """Meanwhile it waits for time or for another run, so a fake clock need not wait for it."""
        self.sleepers += 1
        self._bench.environment.stir()
        try:
            yield
        finally:
            self.sleepers -= 1

    async def _run(self) -> None:
        step_scope.set(self)
        try:
            if self.step.concurrency is None:
                await self._attempt()
            else:
                async with self._bench.slots(self.step, self.step.concurrency):
                    await self._attempt()
        except (KeyboardInterrupt, SystemExit) as exit:
            self._bench.process_is_exiting = isinstance(exit, SystemExit)
            if self._bench.process_is_exiting:
                message = "the process is exiting from inside step %s of run %r, which will run again"
                log.error(message, self.step.name, self.run_id, exc_info=True, extra={"run_id": self.run_id})
            self.task.add_done_callback(asyncio.Task.exception)  # It leaves through the loop; do not log it too.
            raise
        finally:
            self._exit()
            del self.task  # Its context holds this attempt, and a cycle would be work for the collector.

    async def _attempt(self) -> None:
        step, arguments = self.step, self.pending.arguments
        if step.retry is not None:  # The next attempt must not see what this one does to them.
            arguments = Arguments(arguments, {}, step.receiver).copied()
        try:
            with self._bench.telemetry.step(self._row, step.name, self.number):
                value = await self._call(arguments)
                ending = self._ending or self._completed(value)
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if cancelled and self._stopping:
                self._conclude(STOPPED, None)
            elif cancelled and self._timed_out:
                self._fail(self._timeout_error(), error)
            elif cancelled and self.task.cancelling():
                raise  # The host is cancelling every task. That is no outcome.
            else:
                self._fail(error)
        else:
            self._conclude(ending, None, value)

    async def _call(self, arguments: dict[str, Any]) -> Any:
        function, is_async = self._bench.environment.implementation(self.step, arguments)
        args, kwargs = self.step.signature.unbind(arguments)
        if is_async and self.step.timeout is None and not self._bench.lease.lapsed:
            self.began = self.now()
            return await function(*args, **kwargs)
        async with AsyncExitStack() as stack:
            if not is_async:
                await stack.enter_async_context(self._bench.threads)
            if self._bench.lease.lapsed:  # If the run has moved meanwhile, renewing cancels this attempt.
                await self._bench.lease.renew()
            self.began = self.now()
            if self.step.timeout is not None:
                stack.callback(self._bench.environment.call_later(self.step.timeout, self._time_out).cancel)
            call = partial(function, *args, **kwargs)
            result = call() if is_async else await self._in_a_thread(call)
            # A plain function may wrap an async one, as many decorators do.
            return await result if is_async or inspect.iscoroutine(result) else result

    async def _in_a_thread(self, call: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                value = call()
            except SystemExit as exit:  # In plain Python too, that would end only the thread.
                raise RuntimeError(f"step {self.step.name} called sys.exit({exit.code!r})") from exit
            if not inspect.iscoroutine(value):
                self._returned = True
                # Checked here, a large value does not hold up the host. If this fails, perhaps only because
                # a task changed the value meanwhile, the check on the loop decides.
                with suppress(Exception):
                    self._ending = self._completed(value)
            return value

        self._in_thread = True
        try:
            return await anyio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=self._bench.unlimited)
        finally:
            self._in_thread = False

    def _completed(self, value: Any) -> Ending:
        payload, decoded = self.step.signature.result.round_trip(value)
        if decoded is not value:  # The workflow must not get the step's own object, since replay would not.
            self.pending.decoded = payload, decoded
        return Ending(Status.COMPLETED, payload)

    def _time_out(self) -> None:
        if self._returned:
            return
        self._timed_out = True
        if self._in_thread:
            self._fail(self._timeout_error())
        else:
            self.task.cancel()

    def _timeout_error(self) -> StepTimeout:
        return StepTimeout(f"step {self.step.name} took over {(self.step.timeout or 0) / SECOND:g} seconds")

    def _fail(self, error: BaseException, cause: BaseException | None = None) -> None:
        if cause is not None:
            error.__traceback__ = cause.__traceback__  # Shows where the step was when its time ran out.
        self._conclude(failures.failed(error), error)

    def _conclude(self, ending: Ending, error: BaseException | None, value: Any = None) -> None:
        id, began, policy = self.pending.issued.id, self.began or self.now(), self.step.retry
        retry_at = None
        if policy is not None and not self._stopping:
            times = self.number, self.pending.first_began or began, self.now()
            try:
                retry_at = (
                    policy.rejects_until(value, *times) if error is None else policy.next_attempt_at(error, *times)
                )
            except Exception as broken_policy:
                ending = failures.failed(broken_policy)
        if retry_at is None:
            self._end(Done(id, ending, self.number, began))
        else:
            failure = ending.failure or failures.capture(ValueError("the retry policy rejected the result"))
            self._end(Retrying(id, failure, self.number, began, retry_at))

    def _end(self, outcome: Done | Retrying) -> None:
        if not self.ended:
            self.ended = True
            self._listener.attempt_ended(outcome)

    def _exit(self) -> None:
        if self in self._bench.attempts:
            self._bench.attempts.remove(self)
            self._listener.attempt_exited(self)
            self._bench.environment.stir()
