"""One run's workflow code, driven a turn at a time.

A turn delivers one event, runs the loop until it is idle, and collects the calls that were issued. Replay
is the same path with recorded events, plus a check that the same calls were issued. Invariants:

- Workflow code sees nothing but events, so the same events lead to the same calls.
- Nothing here acts on a call. The owner commits the turn first.
- After `Blocked` is raised the state is void, and the only thing left to do is `unload`.
"""

import asyncio
import contextvars
import logging
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from functools import cached_property
from typing import Any, Protocol

from .._model import limits
from .._model.effects import Effect, Invocation
from .._model.errors import PayloadError, UsageError
from .._model.records import (
    Cancelled,
    Created,
    Done,
    Ending,
    Event,
    Fired,
    Forked,
    Issued,
    Linked,
    Message,
    Resumed,
    Retrying,
    Started,
    Status,
    Turn,
    standing_turns,
)
from .._model.times import NEVER, SECOND
from .._model.values import failures
from .._model.values.codec import Codec
from . import divergence, hooks, stacks
from .calls import Pending, PendingStep
from .channels import Channel
from .divergence import Blocked
from .loop import Handle, Loop, misuse
from .tasks import Branch, PatientFuture, Task
from .timers import Timer, Timers

log = logging.getLogger("kit")
_REFUSALS = 100


class Program(Protocol):
    @property
    def result(self) -> Codec: ...
    def begin(self, arguments: dict[str, bytes]) -> Coroutine[Any, Any, Any]: ...


class Unloaded(BaseException):
    """Raised by durable calls while a run is unwound to free its memory."""


class Continuing(BaseException):
    """Unwinds a workflow that called `continue_as_new`."""


class Execution:
    def __init__(self, run_id: str, program: Program, on_intrusion: Callable[[], None] = lambda: None) -> None:
        self.run_id = run_id
        self.loop = Loop(self)  # type: ignore[abstract]
        self.timers = Timers()
        self.channels: dict[tuple[str, bool], Channel] = {}
        self.pending: dict[str, Pending] = {}
        self.changed_steps: dict[str, PendingStep] = {}
        """Steps that were issued, stopped or put off, until the owner has acted on them."""
        self.effects: list[Effect] = []
        self.length = 0
        """The number of turns so far, which is also the next one's seq."""
        self.now = self.lead = 0
        self.seed = ""
        self.created: Created | None = None
        self.started_at: int | None = None
        self.timeout: int | None = None
        self.cancelled: Cancelled | None = None
        self.successor: Invocation | None = None
        self.ending: Ending | None = None
        self.error: BaseException | None = None
        self.failed_at = 0
        """For a failed run, the turn where the failure began."""
        self.recorded: Turn | None = None
        """The turn being replayed."""
        self.seq = 0
        self._program = program
        self._on_intrusion = on_intrusion
        self._script: deque[tuple[int, Turn]] = deque()
        self._turn: Turn | None = None
        self._issued: list[Issued] = []
        self._turn_began = self._cancelled_at = 0
        self._main: Task[Any] | None = None
        self._leftovers: list[Task[Any]] = []
        self._patches: dict[str, bool] = {}
        self._origins: dict[int, tuple[BaseException, int]] = {}
        self._fault: Blocked | None = None
        self._refusals_left = 0

    # For the owner

    def load(self, turns: list[Turn]) -> None:
        """Queue the next recorded turns for `replay`."""
        self._script += standing_turns(turns, self.length)
        self.length += len(turns)
        vars(self).pop("_marked_patches", None)

    @property
    def behind(self) -> bool:
        return bool(self._script) or self.recorded is not None

    @property
    def in_turn(self) -> bool:
        return self._turn is not None

    def replay(self, budget: int) -> bool:
        """Replay for about `budget` callbacks. Returns whether it has caught up."""
        stop = self.loop.callbacks_run + budget
        with self.loop:
            while self.recorded is not None or self._script:
                if self.recorded is None:
                    self.seq, self.recorded = self._script.popleft()
                    self._begin(self.recorded)
                if not self._run(stop):
                    return False
                if self._issued != self.recorded.calls or (self.ending is not None) != self.recorded.ended:
                    self._check_against(self.recorded)
                self.recorded = None
        return True

    def deliver(self, event: Event, wall: int, budget: int) -> Turn | None:
        """Begin a new turn and `proceed` with it."""
        at = max(wall, self.now)
        if type(event) is Fired and self.lead:
            timer = self.timers.pending[event.call]
            at = max(at, round(timer.run_time * SECOND))
        self._turn = Turn(at, event, lead=at - wall)
        self.seq = self.length
        with self.loop:
            self._begin(self._turn)
            return self._proceed(budget)

    def proceed(self, budget: int) -> Turn | None:
        """Run about `budget` callbacks of the turn. Returns the turn if it is over."""
        with self.loop:
            return self._proceed(budget)

    def unload(self) -> None:
        self._refusals_left = _REFUSALS + 10 * len(self.loop.tasks)
        self.loop.close()
        self.recorded = self.error = None
        self._origins.clear()

    def waits(self) -> Iterator[str]:
        """What the run waits for, other than timers."""
        for (name, is_request), channel in self.channels.items():
            if channel.wanted_as() is not None:
                yield f"{'request' if is_request else 'signal'} {name!r}"
        for pending in self.pending.values():
            yield pending.describe()

    def lines(self) -> list[str]:
        """Where each task is suspended."""
        return list(dict.fromkeys(filter(None, (self.line_of(task.branch) for task in self.loop.tasks))))

    def line_of(self, branch: Branch | None) -> str | None:
        while branch is not None:
            if branch.task is not None and (line := stacks.suspended_line(branch.task.get_coro())):
                return line
            branch = branch.parent
        return None

    def outside_wait(self) -> UsageError:
        return misuse("a thread, or a future, lock or queue shared with other code", " or ".join(self.lines()))

    def waits_for_thread(self) -> bool:
        stack = (frame for task in self.loop.tasks for frame in stacks.suspended_frames(task.get_coro()))
        return any(map(hooks.is_anyio_thread_wait, stack))

    # For workflow code

    @property
    def live(self) -> bool:
        """Whether this code runs for the first time."""
        return self.recorded is None and not self.loop.is_closed()

    @property
    def cancelling(self) -> bool:
        """Whether this is the turn in which the run's own cancel or timeout arrived."""
        return self.cancelled is not None and self._cancelled_at == self.seq

    def refuse(self) -> PatientFuture[Any]:
        """Answer a durable call made while unloading. Code that ignores every refusal is suspended."""
        self._refusals_left -= 1
        if self._refusals_left >= 0:
            raise Unloaded
        return _Forever(loop=self.loop)

    def next_call(self) -> tuple[Branch, str]:
        branch = self.loop.branch()
        branch.calls += 1
        return branch, f"{branch.path}:{branch.calls}"

    def issue_step(self, name: str, fingerprint: bytes, codec: Codec) -> PendingStep:
        branch, id = self.next_call()
        step = PendingStep(Issued(id, "step", name, fingerprint), branch, PatientFuture(loop=self.loop), codec)
        step.forget_attempts()
        step.future.on_cancel = lambda: self.stop(step)
        self.pending[id] = self.changed_steps[id] = step
        self._issued.append(step.issued)
        return step

    def issue(self, branch: Branch, issued: Issued, effect: Effect, codec: Codec | None = None) -> Pending:
        pending = self.pending[issued.id] = Pending(issued, branch, PatientFuture(loop=self.loop), codec)
        self._issued.append(issued)
        self.emit(effect)
        return pending

    def stop(self, pending: Pending, effect: Effect | None = None) -> bool:
        """Withdraw a call. Returns whether its end is still to come."""
        id = pending.issued.id
        if id not in self.pending or self.loop.is_closed():
            return False
        if not pending.stopping:
            pending.stopping = True
            self._issued.append(Issued(id, "stop", pending.issued.name, target=pending.issued.target))
            if type(pending) is PendingStep:
                self.changed_steps[id] = pending
            if effect is not None:
                self.emit(effect)
        return True

    def emit(self, effect: Effect) -> None:
        if self.live:
            self.effects.append(effect)

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = self.recorded is None or name in self._marked_patches
            if self._patches[name]:
                self._issued.append(Issued("", "patch", name))
        return self._patches[name]

    @cached_property
    def _marked_patches(self) -> set[str]:
        turns = [turn for _, turn in self._script] + ([self.recorded] if self.recorded else [])
        return {call.name for turn in turns for call in turn.calls if call.kind == "patch"}

    def continue_as(self, successor: Invocation) -> Continuing:
        self.successor = self.successor or successor
        if self._main is not None and asyncio.current_task(self.loop) is not self._main:
            self._main.cancel()
        return Continuing()

    def is_unwinding(self, error: BaseException) -> bool:
        """Whether `error` only clears the stack, for unloading or `continue_as_new`, and is no failure."""
        if self.successor is None or self.loop.is_closed():
            return self.loop.is_closed()
        in_main = asyncio.current_task(self.loop) is self._main
        return isinstance(error, Continuing) or (in_main and _only_unwinding(error))

    def blame(self, error: BaseException, seq: int) -> None:
        """Note that, should `error` fail the run, the failure began at turn `seq`."""
        self._origins.setdefault(id(error), (error, seq))

    def block(self, reason: str) -> Unloaded:
        """Block the run from inside workflow code, whatever that code does with the exception."""
        self._fault = self._fault or Blocked(reason)
        return Unloaded()

    # For the loop

    def start_timer(self, when: float, name: str, handle: Handle, wall_due: int | None = None) -> Timer | Handle:
        if self.loop.is_closed():
            self.refuse()
            return handle
        branch = self.loop.branch()
        branch.timers += 1
        id = f"{branch.path}:t{branch.timers}"
        self._issued.append(Issued(id, "timer", name))
        if wall_due is None:
            wall_due = NEVER if when * SECOND >= NEVER else round(max(when, 0) * SECOND) - self.lead
        return self.timers.add(id, name, when, wall_due, handle)

    def report(self, message: str, error: BaseException | None) -> None:
        if self.live and not isinstance(error, Continuing | Unloaded):
            log.error("run %r: %s", self.run_id, message, exc_info=error, extra={"run_id": self.run_id})

    def intruded(self) -> None:
        if not self.loop.is_closed():
            self._on_intrusion()

    # Turns

    def _begin(self, turn: Turn) -> None:
        self.now, self.lead = turn.at, turn.lead
        self.loop.now = turn.at / SECOND
        self._issued = []
        self._turn_began = self.loop.callbacks_run
        try:
            if apply := _APPLY.get(type(turn.event)):
                apply(self, turn.event)
        except (PayloadError, UsageError) as error:
            raise Blocked(
                f"checkpoint {self.seq} holds a value that today's types reject: {error}. "
                "Change the type to accept it, then resume the run."
            ) from None

    def _proceed(self, budget: int) -> Turn | None:
        if not self._run(self.loop.callbacks_run + budget):
            return None
        turn, self._turn = self._turn, None
        assert turn is not None
        turn.calls, turn.ended = self._issued, self.ending is not None
        self.length += 1
        return turn

    def _run(self, stop: int) -> bool:
        while self.loop.run_until(stop):
            if self._fault is not None:
                raise self._fault
            if self._main is None or not self._main.done() or self.ending is not None or not self._wind_down():
                return True
        if self.loop.callbacks_run - self._turn_began > limits.CALLBACKS_PER_TURN:
            raise self._fault or Blocked(
                f"the workflow spins without ever waiting, at {' and '.join(self.lines()[:5])}. "
                "Wait for a signal, a timer or a step in that loop, then resume the run."
            )
        return False

    def _wind_down(self) -> bool:
        """Cancel what the workflow left running. Returns whether that gave the loop more to do."""
        while self._leftovers and self._leftovers[-1].done():
            self._leftovers.pop()
        if self._leftovers:
            return False
        self._leftovers = list(self.loop.tasks)
        for task in self._leftovers:
            if not task.cancelling():
                task.cancel()
        if self._leftovers or self.loop.close_generators():
            return True
        self.ending = self._conclude()
        return False

    def _conclude(self) -> Ending:
        assert self._main is not None
        try:
            value = self._main.result()
            if self.successor is None and not (self.cancelled and self.cancelled.timed_out):
                return Ending(Status.COMPLETED, self._program.result.encode(value))
        except BaseException as error:
            if not (_only_unwinding(error) and (self.cancelled or self.successor)):
                return self._fail(error)
        if self.cancelled is None:
            return Ending(Status.PENDING)
        self.successor = None
        return Ending(Status.TIMED_OUT if self.cancelled.timed_out else Status.CANCELLED)

    def _fail(self, error: BaseException) -> Ending:
        self.successor = None
        self.failed_at = self._origin(error, set()) or self.seq
        if hooks.is_foreign_future_error(error):
            line = stacks.users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            cause, error = error, misuse("a future, lock or queue of another event loop", line)
            error.__cause__ = cause
        self.error = error
        return failures.failed(error)

    def _origin(self, error: BaseException | None, seen: set[int]) -> int | None:
        if error is None or id(error) in seen:
            return None
        seen.add(id(error))
        if id(error) in self._origins:
            return self._origins[id(error)][1]
        causes = [*getattr(error, "exceptions", ())] if isinstance(error, BaseExceptionGroup) else []
        origins = (self._origin(cause, seen) for cause in causes or [error.__cause__, error.__context__])
        return min(filter(None, origins), default=None)

    def _check_against(self, recorded: Turn) -> None:
        missing, extra = divergence.first_difference(recorded.calls, self._issued)
        if missing or extra:
            before, now = divergence.contrast(missing, extra, self.ending is not None)
        elif recorded.ended != (self.ending is not None):
            before, now = ("the run's end", "went on") if recorded.ended else ("a wait", "ended instead")
        else:
            return
        if self.error is not None:
            now += f" ({type(self.error).__name__}: {self.error})"
        raise self._diverged(before, now, extra)

    def _diverged(self, recorded: str, attempted: str, call: Issued | None = None) -> Blocked:
        pending = self.pending.get(call.id) if call else None
        line = self.line_of(pending.branch) if pending else " or ".join(self.lines()[:3])
        if not line and self.error is not None:
            line = stacks.users_line(reversed(list(traceback.walk_tb(self.error.__traceback__))))
        return divergence.diverged(self.seq, recorded, attempted, line)

    # Events

    def _on_created(self, event: Created) -> None:
        self.created, self.seed = event, event.seed

    def _on_started(self, event: Started) -> None:
        assert self.created is not None
        self.started_at, self.timeout = self.now, event.timeout
        coroutine = self._program.begin(self.created.arguments)
        self._main = self.loop.start_task(coroutine, Branch("0", 0), context=contextvars.Context())

    def _on_done(self, event: Done) -> None:
        pending = self._pending(event.call)
        ending = event.ending
        if ending.status is Status.COMPLETED:
            pending.future.settle(pending.codec.decode(ending.value) if pending.codec else None)
        elif not pending.future.done():
            error = failures.error_of(ending, pending.issued.target)
            self.blame(error, self.seq)
            waiter = pending.future if pending.linked is None or pending.linked.done() else pending.linked
            waiter.settle(None, error)
            if pending.linked is not None and pending.future.done() and not pending.future.cancelled():
                pending.future.exception()  # Nobody has to ask a started child for its result.
        del self.pending[event.call]
        self.changed_steps.pop(event.call, None)

    def _on_linked(self, event: Linked) -> None:
        pending = self._pending(event.call)
        pending.own = event.own
        if pending.linked is not None:
            pending.linked.settle(None)

    def _on_retrying(self, event: Retrying) -> None:
        step = self._pending(event.call)
        assert isinstance(step, PendingStep)
        step.attempts, step.retry_at = event.attempt, event.retry_at
        step.first_began = step.first_began or event.began
        self.changed_steps[event.call] = step

    def _on_fired(self, event: Fired) -> None:
        timer = self.timers.pending.pop(event.call, None)
        if timer is None:
            raise self._diverged("a timer firing", "had cancelled that timer")
        # anyio checks the time in its callback, and today's code may ask for a longer wait than was recorded.
        now, self.loop.now = self.loop.now, max(self.loop.now, timer.run_time)
        self.loop.invoke(timer.handle)
        self.loop.now = now

    def _on_message(self, event: Message) -> None:
        channel = self.channels.get(event.channel)
        codec = channel.wanted_as() if channel else None
        if channel is None or codec is None:
            raise self._diverged(f"the receipt of {event.name!r}", "was not waiting for it")
        channel.buffer.append((event, codec, codec.decode(event.value)))
        channel.wake()

    def _on_cancelled(self, event: Cancelled) -> None:
        if self.cancelled is None and self._main is not None:
            self.cancelled, self._cancelled_at = event, self.seq
            self._main.cancel()

    def _on_resumed(self, _: Resumed) -> None:
        for id, step in self.pending.items():
            if isinstance(step, PendingStep):
                step.forget_attempts()
                self.changed_steps[id] = step

    def _on_forked(self, event: Forked) -> None:
        self.seed = event.seed
        if self.started_at is not None:
            self.started_at = self.now
        self._on_resumed(Resumed(self.seq, None))

    def _pending(self, call: str) -> Pending:
        if call not in self.pending:
            raise self._diverged(f"the end of call {call}", "never made that call")
        return self.pending[call]


_APPLY: dict[type, Callable[[Execution, Any], None]] = {
    Created: Execution._on_created,
    Started: Execution._on_started,
    Done: Execution._on_done,
    Linked: Execution._on_linked,
    Retrying: Execution._on_retrying,
    Fired: Execution._on_fired,
    Message: Execution._on_message,
    Cancelled: Execution._on_cancelled,
    Resumed: Execution._on_resumed,
    Forked: Execution._on_forked,
}


class _Forever(PatientFuture[Any]):
    def cancel(self, msg: Any = None) -> bool:
        return True


def _only_unwinding(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_unwinding, error.exceptions))
    return isinstance(error, asyncio.CancelledError | Continuing)


def current_execution() -> Execution | None:
    loop = hooks.running_loop()
    return loop.owner if type(loop) is Loop else None  # type: ignore[return-value]
