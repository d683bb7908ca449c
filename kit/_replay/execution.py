"""One run's workflow code, driven a turn at a time.

A turn delivers one event, runs the loop until it is idle, and collects the calls that were issued. Replay
is the same path with recorded events, plus a check that the same calls were issued. Invariants:

- Workflow code sees nothing but events, so the same events lead to the same calls.
- Nothing here acts on a call. The owner commits the turn first.
- After `Blocked` is raised the state is void, and the only thing left to do is `unload`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any, Protocol

from .._model import limits
from .._model.effects import CancelRun, Effect, Invocation
from .._model.errors import PayloadError, UsageError
from .._model.incidents import Incident
from .._model.records import Cancelled, Created, Ending, Event, Fired, Issued, Started, Turn
from .._model.times import NEVER, SECOND
from .._model.values.codec import Codec
from .._model.values.copies import Given
from .._model.values.tracebacks import from_users_frame
from . import divergence, endings, events, hooks, stacks
from .calls import Pending, PendingStep
from .channels import Channel
from .divergence import Blocked
from .loop import Handle, Loop, misuse, running
from .script import Script
from .stopping import Leftovers
from .tasks import Branch, PatientFuture, Task
from .timers import Timer, Timers
from .unwinding import Continuing, Forever, is_continuing
from .unwinding import Unloaded as Unloaded

log = logging.getLogger("kit")
_REPLAYED_AT_ONCE = 128
_REFUSALS = 100
_INCIDENTS_KEPT = 8
_EMPTY: frozenset[str] = frozenset()


class Program(Protocol):
    @property
    def result(self) -> Codec: ...
    def begin(self, created: Created) -> Coroutine[Any, Any, Any]: ...


class _CallFuture(PatientFuture[Any]):
    """The end of a step or an awaited child. It only names its call, so that the two make no cycle."""

    __slots__ = ("call",)
    call: str

    def _stop_work(self) -> bool:
        execution: Execution | None = self.get_loop().owner  # type: ignore[attr-defined]
        if execution is None or (pending := execution.pending.get(self.call)) is None:
            return False
        child = pending.issued.target
        return execution.stop(pending, CancelRun(None, child) if child else None)


class Execution:
    __slots__ = (
        "_answered",
        "_issued",
        "_leftovers",
        "_marked_patches",
        "_misuse",
        "_on_intrusion",
        "_patches",
        "_refusals_left",
        "_script",
        "_turn",
        "_turn_began",
        "blamed",
        "cancelled",
        "cancelled_at",
        "changed_steps",
        "channels",
        "created",
        "effects",
        "ending",
        "error",
        "failed_at",
        "fault",
        "incidents",
        "lead",
        "length",
        "loop",
        "main",
        "now",
        "pending",
        "program",
        "recorded",
        "run_id",
        "seed",
        "seq",
        "started_at",
        "successor",
        "successor_program",
        "timeout",
        "timers",
    )  # fmt: skip

    def __init__(self, run_id: str, program: Program, on_intrusion: Callable[[], None] | None = None) -> None:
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
        self.successor_program: Any = None
        self.ending: Ending | None = None
        self.error: BaseException | None = None
        self.failed_at = 0
        """For a failed run, the turn where the failure began."""
        self.recorded: Turn | None = None
        """The turn being replayed."""
        self.seq = self.cancelled_at = 0
        self.program = program
        self.main: Task[Any] | None = None
        self.blamed: dict[int, tuple[BaseException, int]] = {}
        self.incidents: deque[tuple[BaseException, Incident]] = deque(maxlen=_INCIDENTS_KEPT)
        """The latest errors that steps have raised in the workflow, each with the exception that it stands for."""
        self._misuse: UsageError | None = None
        self._on_intrusion = on_intrusion
        self._script: deque[tuple[int, Turn]] = deque()
        self._turn: Turn | None = None
        self._issued: list[Issued] = []
        self._turn_began = 0
        self._leftovers: Leftovers | None = None
        self._answered = _EMPTY
        """Calls whose end is in the loaded history, so that they will not be executed."""
        self._marked_patches = _EMPTY
        self._patches: dict[str, bool] = {}
        self.fault: Blocked | None = None
        self._refusals_left = 0

    # For the owner

    def load(self, script: Script) -> None:
        """Queue the next recorded turns for `replay`."""
        self._script += script.turns
        self.length += script.length
        # Even with an empty set, `|` would copy a long history's answers on the host's loop.
        self._answered = self._answered | script.answered if self._answered else script.answered
        self._marked_patches |= script.patches

    @property
    def behind(self) -> bool:
        return bool(self._script) or self.recorded is not None

    @property
    def in_turn(self) -> bool:
        return self._turn is not None and not self.loop.closed

    def replay(self) -> bool:
        """Replay a little more. Returns whether it has caught up."""
        stop, script = self.loop.callbacks_run + _REPLAYED_AT_ONCE, self._script
        with self.loop:
            while (turn := self.recorded) is not None or script:
                if turn is None:
                    self.seq, turn = script.popleft()
                    self.recorded = turn
                    self._begin(turn)
                if not self._run(stop):
                    return False
                if self._issued != turn.calls or (self.ending is not None) != turn.ended:
                    divergence.check(self, turn, self._issued)
                self.recorded = None
        self._answered = _EMPTY
        return True

    def deliver(self, event: Event, wall: int, budget: int) -> Turn | None:
        """Begin a new turn and `proceed` with it."""
        at = wall if wall > self.now else self.now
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
        # What refers back to this object is let go, so that it is freed without the garbage collector.
        self.recorded = self.error = self.main = self._on_intrusion = self._misuse = None
        self.blamed.clear()
        self.incidents.clear()

    def incident(self, error: BaseException) -> Incident:
        """For the logs, once the workflow has ended: `error`, with steps' own exceptions as causes in place of text."""
        contexts = []
        for stand_in, original in self.incidents:
            BaseException.__setattr__(stand_in, "__cause__", original.error)
            if self.blamed[id(stand_in)][1] == self.failed_at:
                contexts.append(original.context)
        return Incident(from_users_frame(error), contexts[0] if contexts else Context())

    def waits(self) -> Iterator[str]:
        """What the run waits for, other than timers."""
        for (name, is_request), channel in self.channels.items():
            if channel.wanted_as() is not None:
                yield f"{'request' if is_request else 'signal'} {name!r}"
        for pending in self.pending.values():
            yield pending.describe()

    def lines(self) -> list[str]:
        """Where each task is suspended."""
        return list(dict.fromkeys(filter(None, (stacks.line_of(task.branch) for task in self.loop.tasks))))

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
        return self.cancelled is not None and self.cancelled_at == self.seq

    def refuse(self) -> PatientFuture[Any]:
        """Answer a durable call made while unloading. Code that ignores every refusal is suspended."""
        self._refusals_left -= 1
        if self._refusals_left >= 0:
            raise Unloaded
        return Forever(loop=self.loop)

    def next_call(self) -> tuple[Branch, str]:
        branch = self.loop.branch()
        branch.calls += 1
        return branch, f"{branch.path}:{branch.calls}"

    def issue_step(self, name: str, fingerprint: bytes, codec: Codec, definition: Any, given: Given) -> PendingStep:
        branch, id = self.next_call()
        step = PendingStep(Issued(id, "step", name, fingerprint), branch, self._future_of(id), codec)
        if id not in self._answered:
            step.definition, step.given = definition, given.copied()
        self.pending[id] = self.changed_steps[id] = step
        self._issued.append(step.issued)
        return step

    def issue(
        self, branch: Branch, issued: Issued, effect: Effect, codec: Codec | None = None, stoppable: bool = False
    ) -> Pending:
        future = self._future_of(issued.id) if stoppable else PatientFuture(loop=self.loop)
        pending = self.pending[issued.id] = Pending(issued, branch, future, codec)
        self._issued.append(issued)
        self.emit(effect)
        return pending

    def _future_of(self, call: str) -> PatientFuture[Any]:
        future = _CallFuture(loop=self.loop)
        future.call = call
        return future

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

    def continue_as(self, successor: Invocation, program: Program) -> Continuing:
        if self.successor is None:
            self.successor, self.successor_program = successor, program
        if self.main is not None and asyncio.current_task(self.loop) is not self.main:
            self.main.cancel()
        return Continuing()

    def blame(self, error: BaseException, seq: int) -> None:
        """Note the turn at which this failure began, which is where `resume` would go back to."""
        self.blamed.setdefault(id(error), (error, seq))

    def is_unwinding(self, error: BaseException) -> bool:
        """Whether `error` only clears the stack, for unloading or `continue_as_new`, and is no failure."""
        return self.loop.is_closed() or is_continuing(error)

    def misused(self, error: UsageError) -> UsageError:
        """Note an error that workflow code may clean up after, but must not carry on from."""
        self._misuse = self._misuse or error
        return error

    def block(self, reason: str) -> Unloaded:
        """Block the run from inside workflow code, whatever that code does with the exception."""
        self.fault = self.fault or Blocked(reason)
        return Unloaded()

    # For the loop

    def start_timer(self, when: float, name: str, handle: Handle, wall_due: int | None = None) -> Timer | Handle:
        if self.loop.is_closed():
            return handle  # It never fires, and whoever waits for it is cancelled again.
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
        if (tell_owner := self._on_intrusion) is not None:
            tell_owner()

    # Turns

    def _begin(self, turn: Turn) -> None:
        self.now, self.lead = turn.at, turn.lead
        self.loop.now = turn.at / SECOND
        self._issued = []
        self._turn_began = self.loop.callbacks_run
        try:
            if apply := events.APPLY.get(type(turn.event)):
                apply(self, turn.event)
        except (PayloadError, UsageError) as error:
            if type(turn.event) is Started:
                raise Blocked(
                    f"its arguments do not fit the workflow: {error}. If they were mistyped, terminate the run "
                    "and start it again; if the workflow has changed, make it accept them and resume the run."
                ) from None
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
            if self.fault is not None:
                raise self.fault
            if self._misuse is not None and self._has_swallowed_it():
                raise Blocked(
                    f"{self._misuse}. The workflow caught that error and went on, so its result could not be trusted. "
                    "Correct the code, then resume the run."
                )
            if self.main is None or not self.main.done() or self.ending is not None:
                return True
            if self.loop.is_vacant():
                self.ending = endings.conclude(self, self.main)
                return True
            self._leftovers = self._leftovers or Leftovers(self.loop)
            if not self._leftovers.cancel() and self.loop.tasks:
                return True  # Their clean-up waits for another event.
        if self.loop.callbacks_run - self._turn_began > limits.CALLBACKS_PER_TURN:
            raise self.fault or Blocked(
                f"the workflow spins without ever waiting, at {' and '.join(self.lines()[:5])}. "
                "Wait for a signal, a timer or a step in that loop, then resume the run."
            )
        return False

    def _has_swallowed_it(self) -> bool:
        if self.main is None or not self.main.done():
            return not any(task.handling for task in self.loop.tasks)
        return self.successor is not None or not (self.main.cancelled() or self.main.exception())


def current_execution() -> Execution | None:
    return running.owner  # type: ignore[no-any-return]
