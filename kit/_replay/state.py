"""One run as its events have left it, and what workflow code and the loop may ask of it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import msgspec

from .._model.effects import CancelRun, Effect, Invocation
from .._model.errors import UsageError
from .._model.incidents import Incident
from .._model.records import Cancelled, Created, Ending, Issued, Turn
from .._model.times import NEVER, SECOND
from .._model.values.codec import Codec
from .._model.values.copies import Given
from . import stacks
from .calls import Pending, PendingStep
from .channels import Channel, ChannelKey
from .handles import Handle
from .loop import Loop
from .tasks import Branch, PatientFuture, Task
from .timers import Timer, Timers
from .unwinding import Continuing, Forever, Unloaded, is_continuing

log = logging.getLogger("kit")
_INCIDENTS_KEPT = 8
NOTHING: frozenset[str] = frozenset()


class Blocked(Exception):
    """The run cannot go on as it is. Never raised inside workflow code, which could catch it."""


class Output(msgspec.Struct, gc=False):
    """What one turn asks of the world. Nothing here is acted on before the turn has committed."""

    calls: list[Issued] = []
    steps: list[PendingStep] = []
    """Those that it issued, stopped, or put off for a retry."""
    effects: list[Effect] = []
    awaited: list[ChannelKey] = []
    """The signals and requests that a task began to wait for."""


class Program(Protocol):
    @property
    def result(self) -> Codec: ...
    def begin(self, created: Created) -> Coroutine[Any, Any, Any]: ...


class _CallFuture(PatientFuture[Any]):
    """The end of a step or an awaited child. It only names its call, so that the two make no cycle."""

    __slots__ = ("call",)
    call: str

    def _stop_work(self) -> bool:
        run: RunState | None = self.get_loop().owner  # type: ignore[attr-defined]
        if run is None or (pending := run.pending.get(self.call)) is None:
            return False
        child = pending.issued.target
        return run.stop(pending, CancelRun(None, child) if child else None)


class RunState:
    __slots__ = (
        "_answered", "_marked_patches", "_misuse", "_on_intrusion", "_patches", "_refusals_left", "blamed",
        "cancelled", "cancelled_at", "channels", "created", "ending", "error", "failed_at", "fault", "incidents",
        "lead", "loop", "main", "now", "output", "pending", "program", "recorded", "run_id", "seed", "seq",
        "started_at", "successor", "successor_program", "timeout", "timers",
    )  # fmt: skip

    def __init__(self, run_id: str, program: Program, on_intrusion: Callable[[str], None] | None) -> None:
        self.run_id = run_id
        self.program = program
        self.loop = Loop(self)  # type: ignore[abstract]
        self._on_intrusion = on_intrusion
        # The current turn
        self.seq = self.now = self.lead = 0
        self.output = Output()
        self.recorded: Turn | None = None
        """The turn being replayed."""
        # What it was started with
        self.seed = ""
        self.created: Created | None = None
        self.started_at: int | None = None
        self.timeout: int | None = None
        self.main: Task[Any] | None = None
        # What it waits for
        self.timers = Timers()
        self.channels: dict[ChannelKey, Channel] = {}
        self.pending: dict[str, Pending] = {}
        # What the loaded history holds
        self._answered: frozenset[str] = NOTHING
        """Calls whose end is in it, so that they will not be executed."""
        self._marked_patches: frozenset[str] = NOTHING
        self._patches: dict[str, bool] = {}
        # How it ends
        self.cancelled: Cancelled | None = None
        self.cancelled_at = 0
        self.successor: Invocation | None = None
        self.successor_program: Any = None
        self.ending: Ending | None = None
        self.error: BaseException | None = None
        self.failed_at = 0
        """For a failed run, the turn where the failure began."""
        self.blamed: dict[int, tuple[BaseException, int]] = {}
        self.incidents: tuple[tuple[BaseException, Incident], ...] = ()
        """The latest errors that steps have raised in the workflow, each with the exception that it stands for."""
        self.fault: Blocked | None = None
        self._misuse: UsageError | None = None
        self._refusals_left = 0

    def lines(self) -> list[str]:
        """Where each task is suspended."""
        return list(dict.fromkeys(filter(None, (stacks.line_of(task.branch) for task in self.loop.tasks))))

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
        self.pending[id] = step
        self.output.steps.append(step)
        self.output.calls.append(step.issued)
        return step

    def issue(
        self, branch: Branch, issued: Issued, effect: Effect, codec: Codec | None = None, stoppable: bool = False
    ) -> Pending:
        future = self._future_of(issued.id) if stoppable else PatientFuture(loop=self.loop)
        pending = self.pending[issued.id] = Pending(issued, branch, future, codec)
        self.output.calls.append(issued)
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
            self.output.calls.append(Issued(id, "stop", pending.issued.name, target=pending.issued.target))
            if type(pending) is PendingStep:
                self.output.steps.append(pending)
            if effect is not None:
                self.emit(effect)
        return True

    def emit(self, effect: Effect) -> None:
        if self.live:
            self.output.effects.append(effect)

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = self.recorded is None or name in self._marked_patches
            if self._patches[name]:
                self.output.calls.append(Issued("", "patch", name))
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

    def stands_for(self, error: BaseException, incident: Incident) -> None:
        self.incidents = (*self.incidents[1 - _INCIDENTS_KEPT :], (error, incident))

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
        self.output.calls.append(Issued(id, "timer", name))
        if wall_due is None:
            wall_due = NEVER if when * SECOND >= NEVER else round(max(when, 0) * SECOND) - self.lead
        return self.timers.add(id, name, when, wall_due, handle)

    def report(self, message: str, error: BaseException | None) -> None:
        if self.live and not isinstance(error, Continuing | Unloaded):
            log.error("run %r: %s", self.run_id, message, exc_info=error, extra={"run_id": self.run_id})

    def intruded(self) -> None:
        if (tell_owner := self._on_intrusion) is not None:
            tell_owner(self.run_id)
