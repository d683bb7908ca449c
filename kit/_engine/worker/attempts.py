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
from weakref import WeakValueDictionary

import anyio

from ..._authoring.sleeping import release
from ..._authoring.step_scope import StepCaller, step_scope
from ..._authoring.steps import Step
from ..._model.errors import StepTimeout
from ..._model.incidents import Incident
from ..._model.records import Done, Ending, Retrying, Status, derive
from ..._model.retry import Again, Trial
from ..._model.times import NEVER, SECOND
from ..._model.values import failures
from ..._model.values.copies import Given
from ..._model.values.tracebacks import from_users_frame
from ..._replay import hooks
from ..._replay.calls import PendingStep
from ..._store.rows import RunRow
from ..base.environment import Environment
from ..base.telemetry import Telemetry
from .membership import Membership
from .sharing import SharedObjects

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
        self.host_is_cancelling: Callable[[], object] = lambda: False
        self.outsiders: dict[int, object] = {}
        self.attempts: set[Attempt] = set()
        self.process_is_exiting = False
        # Not anyio's default limiter, which the host's web framework also draws on.
        self.threads = anyio.Semaphore(THREADS, fast_acquire=True)
        self.unlimited = anyio.CapacityLimiter(math.inf)
        self._slots: WeakValueDictionary[object, _Slots] = WeakValueDictionary()

    def slots(self, step: Step, count: int) -> "_Slots":
        """They last as long as an attempt holds or awaits one."""
        return self._slots.get((step.identity, count)) or self._slots.setdefault((step.identity, count), _Slots(count))


class _Slots:
    def __init__(self, count: int) -> None:
        self.semaphore = anyio.Semaphore(count, fast_acquire=True)


class Listener(Protocol):
    row: RunRow

    def shared_objects(self) -> SharedObjects: ...
    def fault(self, error: BaseException) -> None: ...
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
        self.number = pending.tries.count + 1
        self.key_holder: StepCaller | None = None
        self.began: int | None = None
        self.sleepers = 0
        self.ended = False
        self._bench = bench
        self._listener = listener
        self._row = listener.row
        self._in_thread = self._stopping = self._timed_out = self._returned = False
        self._checked: tuple[Any, Ending] | None = None
        self._trial: Trial | None = None
        bench.attempts.add(self)
        # Not through the host's task factory, which may start it at once or give it a request's context.
        self.task = asyncio.Task(self._run(), loop=bench.loop, context=contextvars.Context())

    @property
    def is_overrunning(self) -> bool:
        return self._timed_out and self._in_thread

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

    @property
    def idempotency_key(self) -> str:
        return derive(self._row.seed, f"key/{self.pending.issued.id}")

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
                slots = self._bench.slots(self.step, self.step.concurrency)
                async with slots.semaphore:
                    await self._attempt()
        except (KeyboardInterrupt, SystemExit) as exit:
            self._bench.process_is_exiting = isinstance(exit, SystemExit)
            if self._bench.process_is_exiting:
                message = "the process is exiting from inside step %s of run %r, which will run again"
                log.error(message, self.step.name, self.run_id, exc_info=True, extra={"run_id": self.run_id})
            self.task.add_done_callback(asyncio.Task.exception)  # It leaves through the loop; do not log it too.
            raise
        except Exception as fault:
            self._listener.fault(fault)
        finally:
            self._exit()
            del self.task  # Its context holds this attempt, and a cycle would be work for the collector.

    async def _attempt(self) -> None:
        step, pending, given = self.step, self.pending, self.pending.given
        if step.retry is not None:
            given = given.copied()  # The next attempt must not see what this one does to them.
            self._trial = Trial(step.retry, pending.tries, step.function, given.args, given.kwargs)
            try:
                self._trial.begin()
            except Exception as broken_policy:
                self._fail(broken_policy)
                return
        before = self._listener.shared_objects().contents(pending) if given.shared else None
        value, error = await self._outcome(given)
        if before and not self.ended:
            error = await self._listener.shared_objects().complaint(pending, before) or error
        if not self.ended:
            self._conclude(value, error)

    async def _outcome(self, given: Given) -> tuple[Any, BaseException | None]:
        try:
            with self._bench.telemetry.step(self._row, self.step.name, self.number):
                return await self._call(given), None
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except asyncio.CancelledError as cancel:
            if self._stopping:
                self._end(Done(self.pending.issued.id, STOPPED, self.number, self.began or self.now()))
            elif self._timed_out:  # The traceback shows where the step was when its time ran out.
                return None, self._timeout_error().with_traceback(cancel.__traceback__)
            elif self._bench.host_is_cancelling():
                raise  # The host is cancelling every task. That is no outcome.
            return None, cancel
        except BaseException as error:
            return None, error

    async def _call(self, given: Given) -> Any:
        function, is_async = self._bench.environment.implementation(self.step, given)
        if is_async and self.step.timeout is None and not self._bench.lease.lapsed:
            self.began = self.now()
            return await function(*given.args, **given.kwargs)
        async with AsyncExitStack() as stack:
            if not is_async:
                await stack.enter_async_context(self._bench.threads)
            if self._bench.lease.lapsed:  # If the run has moved meanwhile, renewing cancels this attempt.
                await self._bench.lease.renew()
            self.began = began = self.now()
            if self.step.timeout is not None:
                stack.callback(self._bench.environment.call_later(self.step.timeout, self._time_out).cancel)
            call = partial(function, *given.args, **given.kwargs)
            result = call() if is_async else await self._in_a_thread(call)
            # A plain function may wrap an async one, as many decorators do.
            result = await result if inspect.isawaitable(result) else result
            if is_async and self.step.timeout is not None and (took := self.now() - began) > self.step.timeout:
                self._log(
                    logging.WARNING,
                    f"returned after {took / SECOND:g} seconds, past its timeout, and its result stands. It blocked "
                    "the event loop or swallowed its cancellation; a step that blocks should be a plain def",
                )
            return result

    async def _in_a_thread(self, call: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                value = call()
            except SystemExit as exit:  # In plain Python too, that would end only the thread.
                raise RuntimeError(f"step {self.step.name} called sys.exit({exit.code!r})") from exit
            if not inspect.isawaitable(value):
                self._returned = True
                # Checked here, a large value does not hold up the host. If this fails, perhaps only because
                # a task changed the value meanwhile, the check on the loop decides.
                with suppress(Exception):
                    self._checked = value, self._completed(value)
            return value

        self._in_thread = True
        try:
            return await anyio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=self._bench.unlimited)
        finally:
            self._in_thread = False

    def _completed(self, value: Any) -> Ending:
        if self._checked is not None and self._checked[0] is value:
            return self._checked[1]
        payload, decoded = self.step.signature.result.round_trip(value)
        if decoded is not value:  # The workflow must not get the step's own object, since replay would not.
            self.pending.decoded = payload, decoded
        return Ending(Status.COMPLETED, payload)

    def _time_out(self) -> None:
        if self._returned:
            return
        self._timed_out = True
        if self._in_thread:
            self._log(logging.WARNING, "has passed its timeout, but its thread cannot be stopped; a retry waits for it")
            self._conclude(None, self._timeout_error())
        else:
            self.task.cancel()

    def _timeout_error(self) -> StepTimeout:
        return StepTimeout(f"step {self.step.name} took over {(self.step.timeout or 0) / SECOND:g} seconds")

    def _conclude(self, value: Any, error: BaseException | None) -> None:
        now = self.now()
        began = self.began or now
        try:
            if self._trial is not None and not self._stopping:
                value = self._trial.judge(value, error, now - (self.pending.tries.first_began or began))
            elif error is not None:
                raise error
            ending = None if type(value) is Again else self._completed(value)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as final:
            self._fail(final)
            return
        if ending is not None:
            self._end(Done(self.pending.issued.id, ending, self.number, began))
            return
        error = None if error is None else from_users_frame(error)
        failure, wait = failures.capture(error or ValueError("the retry policy rejected the result")), value.wait
        self._log(logging.WARNING, f"failed, and is tried again in {wait / SECOND:g} s: {failure.summary}", error)
        self._end(Retrying(self.pending.issued.id, failure, self.number, began, min(now + wait, NEVER), wait))

    def _fail(self, error: BaseException) -> None:
        self.pending.incident = Incident(from_users_frame(error), contextvars.copy_context())
        self._log(logging.INFO, "failed, and its workflow gets the error", error)
        self._end(Done(self.pending.issued.id, failures.failed(error), self.number, self.began or self.now()))

    def _log(self, level: int, news: str, error: BaseException | None = None) -> None:
        message = "step %s of run %r, in attempt %d, %s"
        log.log(
            level,
            message,
            self.step.name,
            self.run_id,
            self.number,
            news,
            exc_info=error,
            extra={"run_id": self.run_id},
        )

    def _end(self, outcome: Done | Retrying) -> None:
        if not self.ended:
            self.ended = True
            self._listener.attempt_ended(outcome)

    def _exit(self) -> None:
        if self in self._bench.attempts:
            self._bench.attempts.remove(self)
            self._listener.attempt_exited(self)
            self._bench.environment.stir()
