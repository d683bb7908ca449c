"""Which event a run gets next: whatever became due first, however long the engine was away."""

import heapq
from collections import deque
from itertools import islice

from ..._model.errors import PayloadError
from ..._model.records import Cancelled, Done, Event, FailureUndone, Fired, Linked, Message, Retrying, SetAside
from ..._model.times import NEVER, to_text
from ..._replay.calls import PendingStep
from ..._replay.execution import Execution
from ..._store.rows import InboxItem
from .inbox import Inbox

_WAITS_NAMED = 5


class Agenda:
    __slots__ = ("backoffs", "horizon", "mailbox", "outcomes", "suspended")

    def __init__(self, mailbox: Inbox) -> None:
        self.mailbox = mailbox
        self.outcomes: deque[InboxItem] = deque()
        """Of attempts in this process. They are not stored yet, so their seq is 0."""
        self.backoffs: list[tuple[int, str]] = []
        self.horizon = 0
        """When the mailbox was last known to be whole. A later timer might be beaten by an unseen signal."""
        self.suspended = 0

    def has_mail(self, execution: Execution) -> bool:
        return bool(self.outcomes) or self.mailbox.first(execution.channels) is not None

    def take(self, execution: Execution, now: int) -> InboxItem | None:
        """The next event. None if there is none, or if it is a timer that has to wait for the horizon."""
        mail = self.mailbox.first(execution.channels)
        if self.outcomes and (mail is None or self.outcomes[0].at < mail.at):
            mail = self.outcomes[0]
        due, timer = self.next_timer(execution)
        if timer is not None and due <= now and (mail is None or due < mail.at):
            return InboxItem(0, due, timer) if due <= self.horizon else None
        if mail is None:
            return None
        if mail.seq:
            self.mailbox.remove(mail)
        else:
            self.outcomes.popleft()
        return mail

    def next_timer(self, execution: Execution) -> tuple[int, Event | None]:
        timer = execution.timers.earliest()
        deadline = None if execution.timeout is None else self.deadline(execution)
        if deadline is not None and (timer is None or deadline < timer.due):
            return deadline, Cancelled(timed_out=True)
        return (NEVER, None) if timer is None else (timer.due, Fired(timer.id))

    def deadline(self, execution: Execution) -> int | None:
        if execution.timeout is None or execution.cancelled is not None or execution.started_at is None:
            return None
        return execution.started_at + execution.timeout + self.suspended

    def wake_at(self, execution: Execution) -> int | None:
        while self.backoffs and self.backoffs[0][1] not in execution.pending:
            heapq.heappop(self.backoffs)
        due = self.next_timer(execution)[0]
        if self.backoffs:
            due = min(due, self.backoffs[0][0])
        return due if due < NEVER else None

    def put_off(self, step: PendingStep) -> None:
        heapq.heappush(self.backoffs, (step.retry_at, step.issued.id))

    def recall_due_retries(self, execution: Execution, now: int) -> None:
        while self.backoffs and self.backoffs[0][0] <= now:
            step = execution.pending.get(heapq.heappop(self.backoffs)[1])
            if isinstance(step, PendingStep):
                execution.changed_steps[step.issued.id] = step

    def waiting_on(self, execution: Execution) -> str:
        waits = list(islice(execution.waits(), _WAITS_NAMED + 1))
        if len(waits) > _WAITS_NAMED:
            waits[-1] = "more"
        if self.backoffs:
            waits.append(f"a retry at {to_text(self.backoffs[0][0])}")
        if timer := execution.timers.earliest():
            waits.append(f"a timer at {to_text(timer.due)}")
        return ", ".join(waits) or f"nothing but a cancel, at {' and '.join(execution.lines()[:3])}"


def screened(event: Event, execution: Execution) -> Event | None:
    """The event as the run should get it. None for the end of a call that has already ended."""
    if type(event) is Done or type(event) is Retrying or type(event) is Linked or type(event) is FailureUndone:
        return event if event.call in execution.pending else None
    if type(event) is Message:
        codec = execution.channels[event.channel].wanted_as()
        # If the sender checked the same type, a misfit means that the type has changed, and the run blocks.
        if codec is not None and codec.label != event.sent_as:
            try:
                codec.decode(event.value)
            except PayloadError as error:
                return SetAside(event, str(error).encode(errors="replace").decode())
    return event
