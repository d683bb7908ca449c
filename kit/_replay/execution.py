"""One run's workflow code, driven a turn at a time.

A turn delivers one event, runs the loop until it is idle, and collects the calls that were issued. Replay
is the same path with recorded events, plus a check that the same calls were issued. Invariants:

- Workflow code sees nothing but events, so the same events lead to the same calls.
- Nothing here acts on a call. The owner commits the turn first.
- After `Blocked` is raised the state is void, and the only thing left to do is `unload`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any

from .._model import limits
from .._model.errors import PayloadError, UsageError
from .._model.incidents import Incident
from .._model.records import Created, Event, Fired, Started, Turn
from .._model.times import SECOND
from .._model.values.tracebacks import from_users_frame
from .._model.waits import Wait
from . import divergence, endings, events, hooks, stacks
from .calls import PendingStep, wait_for
from .loop import misuse, running
from .script import Script
from .state import NOTHING, Blocked, Output, Program, RunState
from .stopping import Leftovers

_REPLAYED_AT_ONCE = 128
_REFUSALS = 100
_UNREAD: Any = deque(maxlen=0)


class Execution(RunState):
    __slots__ = ("_leftovers", "_script", "_turn", "_turn_began", "length")

    def __init__(self, run_id: str, program: Program, on_intrusion: Callable[[str], None] | None = None) -> None:
        super().__init__(run_id, program, on_intrusion)
        self.length = 0
        """The number of turns so far, which is also the next one's seq."""
        self._script: list[tuple[int, Turn]] = []
        """The turns to replay, last first."""
        self._turn: Turn | None = None
        self._turn_began = 0
        self._leftovers: Leftovers | None = None

    def create(self, first: Turn) -> None:
        """Take in the first turn of a history. It runs no code, and so needs no `replay`."""
        self.now, self.length = first.at, 1
        events.APPLY[Created](self, first.event)

    def load(self, script: Script) -> None:
        """Queue the next recorded turns for `replay`."""
        self._script[:0] = reversed(script.turns)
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
                    self.seq, turn = script.pop()
                    self.recorded = turn
                    self._begin(turn)
                if not self._run(stop):
                    return False
                if self.output.calls != turn.calls or (self.ending is not None) != turn.ended:
                    divergence.check(self, turn, self.output.calls)
                self.recorded = None
        self._answered = NOTHING
        return True

    def deliver(self, event: Event, wall: int, budget: int) -> tuple[Turn, Output] | None:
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

    def proceed(self, budget: int) -> tuple[Turn, Output] | None:
        """Run about `budget` callbacks of the turn. Once it is over, returns it and what it asks for."""
        with self.loop:
            return self._proceed(budget)

    def unload(self) -> None:
        self._refusals_left = _REFUSALS + 10 * len(self.loop.tasks)
        self.loop.close()
        # What refers back to this object is let go, so that it is freed without the garbage collector.
        self.recorded = self.error = self.main = self._on_intrusion = self._misuse = None
        self.blamed.clear()
        self.incidents = ()

    def incident(self, error: BaseException) -> Incident:
        """For the logs, once the workflow has ended: `error`, with steps' own exceptions as causes in place of text."""
        contexts = []
        for stand_in, original in self.incidents:
            BaseException.__setattr__(stand_in, "__cause__", original.error)
            if self.blamed[id(stand_in)][1] == self.failed_at:
                contexts.append(original.context)
        return Incident(from_users_frame(error), contexts[0] if contexts else Context())

    def open_steps(self) -> list[PendingStep]:
        return [call for call in self.pending.values() if type(call) is PendingStep]

    def waits(self) -> Iterator[Wait]:
        """What the run waits for, other than timers."""
        for (name, is_request), channel in self.channels.items():
            if channel.wanted_as() is not None:
                yield Wait("request" if is_request else "signal", name)
        for pending in self.pending.values():
            yield wait_for(pending.issued)

    def outside_wait(self) -> UsageError:
        return misuse("a thread, or a future, lock or queue shared with other code", " or ".join(self.lines()))

    def waits_for_thread(self) -> bool:
        stack = (frame for task in self.loop.tasks for frame in stacks.suspended_frames(task.get_coro()))
        return any(map(hooks.is_anyio_thread_wait, stack))

    def _begin(self, turn: Turn) -> None:
        self.now, self.lead = turn.at, turn.lead
        self.loop.now = turn.at / SECOND
        if self.recorded is None:
            self.output = Output()
        else:  # Of what a replayed turn asks for, only the calls are looked at.
            self.output = Output([], _UNREAD, _UNREAD, _UNREAD)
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

    def _proceed(self, budget: int) -> tuple[Turn, Output] | None:
        if not self._run(self.loop.callbacks_run + budget):
            return None
        turn, self._turn = self._turn, None
        assert turn is not None
        turn.calls, turn.ended = self.output.calls, self.ending is not None
        self.length += 1
        return turn, self.output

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
