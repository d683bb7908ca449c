"""The attempts of one run's steps.

A step that a turn issued or stopped is first *held*. It is *approved* when that turn has committed, and only
then acted on.
"""

from collections import deque
from typing import Protocol

from ..._model.effects import Publish
from ..._model.records import Done, Retrying, Turn
from ..._replay.calls import PendingStep
from ..._replay.execution import Execution
from ..._store.rows import InboxItem, RunRow
from .agenda import Agenda
from .attempts import STOPPED, Attempt, Bench
from .sharing import SharedObjects

_STARTS_AT_ONCE = 32


class Foreman(Protocol):
    def wake(self) -> None: ...
    def check(self) -> None: ...
    def fault(self, error: BaseException) -> None: ...
    async def journal(self) -> list[Turn]: ...


class Crew:
    __slots__ = (
        "_agenda",
        "_bench",
        "_execution",
        "_foreman",
        "_shared_objects",
        "_unreported",
        "approved",
        "attempts",
        "held",
        "published",
        "row",
    )

    def __init__(self, bench: Bench, row: RunRow, execution: Execution, agenda: Agenda, foreman: Foreman) -> None:
        self.row = row
        self.attempts: dict[str, Attempt] = {}
        self.held: list[PendingStep] = []
        self.approved: deque[PendingStep] = deque()
        self.published: list[Publish] = []
        self._bench = bench
        self._execution = execution
        self._agenda = agenda
        self._foreman: Foreman | None = foreman
        self._shared_objects: SharedObjects | None = None
        self._unreported: set[str] = set()
        """Steps whose outcomes are on their way to the run."""

    def hold_changed_steps(self, now: int) -> None:
        changed = self._execution.changed_steps
        for step in changed.values():
            if step.retry_at > now and not step.stopping:
                self._agenda.put_off(step)
            else:
                self.held.append(step)
        changed.clear()

    def approve(self) -> None:
        self.approved += self.held
        self.held.clear()

    def act(self, may_start: bool) -> None:
        """Start or stop some of the approved steps."""
        for _ in range(min(len(self.approved), _STARTS_AT_ONCE)):
            step = self.approved.popleft()
            id = step.issued.id
            if id in self._unreported or id not in self._execution.pending:
                continue
            if (attempt := self.attempts.get(id)) is not None:
                if step.stopping and not attempt.ended:
                    attempt.stop()
            elif step.stopping:
                self.attempt_ended(Done(id, STOPPED, step.tries.count))
            elif not may_start:
                self.approved.append(step)
            elif step.retry_at and step.retry_at > self._bench.environment.now():
                self._agenda.put_off(step)
            else:
                self.attempts[id] = Attempt(self._bench, self, step)

    def recall_unbegun(self) -> None:
        """Take back the attempts that still wait for a slot or a thread. Their steps count as changed again."""
        for attempt in [it for it in self.attempts.values() if it.began is None]:
            attempt.abandon()

    def reported(self, call: str) -> None:
        self._unreported.discard(call)

    def take_published(self) -> list[Publish]:
        published, self.published = self.published, []
        return published

    def dismiss(self) -> None:
        """Stop every attempt, and discard its outcome."""
        self._foreman = self._shared_objects = None
        for attempt in list(self.attempts.values()):
            attempt.abandon()
        self.attempts.clear()

    def hold_up(self) -> str:
        """The threads that are past their timeouts, for `waiting_on`."""
        names = dict.fromkeys(it.step.name for it in self.attempts.values() if it.is_overrunning)
        return ", ".join(f"the thread of step {name}, which has passed its timeout" for name in names)

    # For attempts

    def shared_objects(self) -> SharedObjects:
        assert self._foreman is not None
        if self._shared_objects is None:
            self._shared_objects = SharedObjects(self._execution, self._foreman.journal, self._bench.outsiders)
        return self._shared_objects

    def fault(self, error: BaseException) -> None:
        if self._foreman is not None:
            self._foreman.fault(error)

    def attempt_ended(self, outcome: Done | Retrying) -> None:
        self._unreported.add(outcome.call)
        self._agenda.outcomes.append(InboxItem(0, self._bench.environment.now(), outcome))
        if self._foreman is not None:
            self._foreman.wake()

    def attempt_exited(self, attempt: Attempt) -> None:
        id = attempt.pending.issued.id
        if self._foreman is not None and self.attempts.pop(id, None) is not None:
            if id not in self._unreported and id in self._execution.pending:
                self._execution.changed_steps[id] = attempt.pending  # It was recalled, or its retry waited for it.
            self._foreman.wake()

    def publish(self, feed: str, value: bytes, attempt: int) -> None:
        if not self.published and self._foreman is not None:
            self._bench.environment.call_unhurriedly(self._foreman.check)
        self.published.append(Publish(feed, value, self._execution.length, attempt))
