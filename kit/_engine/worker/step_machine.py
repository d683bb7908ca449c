"""The steps of one run in memory, each a state machine. There is no I/O here, only orders.

Invariants:

- A step is queued or stopped only after the turn that asked for it has committed.
- A step has one attempt at a time, and a thread that has passed its timeout counts as one.
- From ended until the run has taken the outcome, nothing more happens to a step.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from ..._model.records import Done, Ending, Retrying, Status
from ..._model.waits import Wait, WaitKind
from ..._replay.calls import PendingStep
from .orders import Discard, Order, Queue, Start, Stop

StepState: TypeAlias = Literal["issued", "queued", "reserved", "running", "stopping", "ended", "backoff", "gone"]
StepInput: TypeAlias = Literal["issue", "queue", "wait", "due", "reserve", "start", "stop", "withdraw", "end", "finish"]

STEP_MOVES: dict[StepState, dict[StepInput, StepState]] = {
    "gone": {"issue": "issued"},
    "issued": {"queue": "queued", "wait": "backoff", "stop": "ended", "finish": "gone"},
    "queued": {"start": "running", "reserve": "reserved", "withdraw": "issued"},
    "reserved": {"start": "running", "withdraw": "issued"},
    "running": {"stop": "stopping", "end": "ended"},
    "stopping": {"end": "ended"},
    "ended": {"issue": "issued", "finish": "gone"},
    "backoff": {"due": "issued"},
}
STOPPED = Ending(Status.CANCELLED)
_ACTED_ON_AT_ONCE = 32


class Steps:
    __slots__ = ("_in_backoff", "_orders", "asked", "backoffs", "overrun", "queued", "released", "reserved", "states")

    def __init__(self, orders: deque[Order]) -> None:
        self.states: dict[PendingStep, StepState] = {}
        self.asked: dict[PendingStep, None] = {}
        """Those that turns have issued or stopped, until a commit carries them."""
        self.released: list[PendingStep] = []
        """Those whose commit is done, until they have been acted on."""
        self.queued: dict[PendingStep, WaitKind] = {}
        """Those that are in line, each with the kind of slot that it waits for."""
        self.reserved: dict[PendingStep, None] = {}
        self.overrun: dict[PendingStep, None] = {}
        """Those with a thread past its timeout. That attempt has had its outcome, so this is beside their state."""
        self._orders = orders
        self.backoffs: list[tuple[int, str, PendingStep]] = []
        self._in_backoff = 0

    def _move(self, step: PendingStep, input: StepInput) -> None:
        old = self.states[step]
        try:
            self.states[step] = STEP_MOVES[old][input]
        except KeyError:
            raise AssertionError(f"step {step.issued.name} is {old}, and cannot {input}") from None

    # Questions

    @property
    def need_an_owner(self) -> bool:
        return len(self.states) > self._in_backoff or bool(self.overrun)

    @property
    def are_executing(self) -> bool:
        return any(it == "running" or it == "stopping" for it in self.states.values()) or bool(self.overrun)

    @property
    def are_stalled(self) -> bool:
        """Whether there are steps to execute, and all of them wait for slots."""
        return 0 < len(self.queued) == len(self.states) - self._in_backoff and not self.overrun

    def next_retry(self) -> int | None:
        while self.backoffs and self.states.get(self.backoffs[0][2]) != "backoff":
            heapq.heappop(self.backoffs)
        return self.backoffs[0][0] if self.backoffs else None

    def overruns(self) -> tuple[Wait, ...]:
        return tuple(Wait("overrun", name) for name in dict.fromkeys(it.issued.name for it in self.overrun))

    def waits_for_slots(self) -> Iterator[Wait]:
        for kind, name in dict.fromkeys((kind, step.issued.name) for step, kind in self.queued.items()):
            yield Wait(kind, name)

    # From turns and commits

    def ask(self, steps: Iterable[PendingStep]) -> None:
        for step in steps:
            if step not in self.states:
                self.states[step] = STEP_MOVES["gone"]["issue"]
            self.asked[step] = None

    def take_outcome(self, step: PendingStep, outcome: Done | Retrying) -> None:
        """The run has had it, from this process or from the inbox."""
        if self.states[step] == "backoff":  # An earlier owner's clock was ahead of this one's.
            self._end_backoff(step)
        if type(outcome) is Done:
            self._move(step, "finish")
            del self.states[step]
            if self.asked:
                self.asked.pop(step, None)
        elif self.states[step] == "ended":
            self._move(step, "issue")

    def take_asked(self, now: int) -> list[PendingStep]:
        """The steps for a commit to carry. Those whose retry is not due need none, and wait for it."""
        while self.backoffs and (due := self.next_retry()) is not None and due <= now:
            self._end_backoff(step := heapq.heappop(self.backoffs)[2])
            self.asked[step] = None
        carried = []
        for step in self.asked:
            if self.states[step] == "backoff":  # It is to be stopped, or its overrunning thread has ended.
                self._end_backoff(step)
            if step.retry_at > now and not step.stopping and self.states[step] == "issued":
                self._move(step, "wait")
                self._in_backoff += 1
                heapq.heappush(self.backoffs, (step.retry_at, step.issued.id, step))
            else:
                carried.append(step)
        self.asked.clear()
        return carried

    def act(self) -> list[Done]:
        """Queue or stop some of the released steps. Returns the outcomes of those that stop without an attempt."""
        stopped: list[Done] = []
        steps = self.released[:_ACTED_ON_AT_ONCE]
        del self.released[:_ACTED_ON_AT_ONCE]
        for step in steps:
            state = self.states[step]
            if state == "running" and step.stopping:
                self._move(step, "stop")
                self._orders.append(Stop(step))
            elif state in ("running", "stopping", "ended") or step in self.overrun:
                continue  # It is asked for again when its attempt is over.
            elif step.stopping:
                if state == "queued" or state == "reserved":
                    self._withdraw(step)
                self._move(step, "stop")
                stopped.append(Done(step.issued.id, STOPPED, step.tries.count))
            elif state == "issued":
                self._move(step, "queue")
                self._orders.append(Queue(step))
        return stopped

    def start_reserved(self) -> None:
        for step in self.reserved:
            self.start(step)
        self.reserved.clear()

    def withdraw_all(self) -> None:
        """Start nothing more. What has not begun is asked for again, should the run go on."""
        self.asked |= dict.fromkeys(self.released)
        self.released.clear()
        for step in [step for step, state in self.states.items() if state in ("queued", "reserved")]:
            self._withdraw(step)
            self.asked[step] = None

    def abandon_all(self) -> None:
        if not self.states and not self.overrun:
            return
        attempted = [step for step, state in self.states.items() if state not in ("issued", "backoff", "ended")]
        self._orders += map(Discard, [*attempted, *self.overrun])

    def _withdraw(self, step: PendingStep) -> None:
        self._move(step, "withdraw")
        self.queued.pop(step, None)
        self.reserved.pop(step, None)
        self._orders.append(Discard(step))

    def _end_backoff(self, step: PendingStep) -> None:
        self._move(step, "due")
        self._in_backoff -= 1

    # From attempts

    def wait_for(self, step: PendingStep, slot: WaitKind) -> None:
        self.queued[step] = slot

    def reserve(self, step: PendingStep) -> None:
        self._move(step, "reserve")
        self.queued.pop(step, None)
        self.reserved[step] = None

    def start(self, step: PendingStep) -> None:
        self._move(step, "start")
        if self.queued:
            self.queued.pop(step, None)
        self._orders.append(Start(step))

    def end(self, step: PendingStep, thread_goes_on: bool) -> None:
        self._move(step, "end")
        if thread_goes_on:
            self.overrun[step] = None

    def thread_ended(self, step: PendingStep) -> None:
        del self.overrun[step]
        if step in self.states:
            self.asked[step] = None
