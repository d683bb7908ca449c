"""Which event a run gets next: whatever became due first, however long the engine was away."""

from collections import deque
from itertools import islice

from ..._model.errors import PayloadError
from ..._model.records import Cancelled, Done, Event, FailureUndone, Fired, Linked, Message, Retrying, SetAside
from ..._model.times import NEVER
from ..._model.waits import Wait, Waits
from ..._replay.execution import Execution
from ..._store.rows import Details, InboxItem
from .inbox import Inbox

_WAITS_NAMED = 5


class Agenda:
    __slots__ = ("_execution", "horizon", "inbox", "outcomes")

    def __init__(self, execution: Execution, inbox: Inbox) -> None:
        self._execution = execution
        self.inbox = inbox
        self.outcomes: deque[InboxItem] = deque()
        """Of attempts in this process. They are not stored yet, so their seq is 0."""
        self.horizon = 0
        """When the inbox was last known to be whole. A later timer might be beaten by an unseen signal."""

    def has_input(self) -> bool:
        inbox = self.inbox
        return bool(self.outcomes or inbox.events or (inbox.heads and inbox.first(self._execution.channels)))

    def has_older_than(self, inbox_seq: int, at: int, details: Details) -> bool:
        """Whether an event is left from before the inbox had reached `inbox_seq` and the clock `at`."""
        first = self.inbox.first(self._execution.channels)
        return (first is not None and first.seq <= inbox_seq) or self.next_timer(details)[0] <= at

    def take(self, now: int, details: Details) -> InboxItem | None:
        """The next event. None if there is none, or if it is a timer that has to wait for the horizon."""
        execution, inbox = self._execution, self.inbox
        item = inbox.first(execution.channels) if inbox.events or inbox.heads else None
        if self.outcomes and (item is None or self.outcomes[0].at < item.at):
            item = self.outcomes[0]
        if execution.timers.pending or execution.timeout is not None:
            due, timer = self.next_timer(details)
            if timer is not None and due <= now and (item is None or due < item.at):
                return InboxItem(0, due, timer) if due <= self.horizon else None
        if item is None:
            return None
        if item.seq:
            self.inbox.remove(item)
        else:
            self.outcomes.popleft()
        return item

    def next_timer(self, details: Details) -> tuple[int, Event | None]:
        timer = self._execution.timers.earliest()
        deadline = None if self._execution.timeout is None else self.deadline(details)
        if deadline is not None and details.stalled_at is None and (timer is None or deadline < timer.due):
            return deadline, Cancelled(timed_out=True)
        return (NEVER, None) if timer is None else (timer.due, Fired(timer.id))

    def deadline(self, details: Details) -> int | None:
        execution = self._execution
        if execution.timeout is None or execution.cancelled is not None or execution.started_at is None:
            return None
        return execution.started_at + execution.timeout + details.suspended

    def waits(self, retry_at: int | None) -> Waits:
        execution = self._execution
        waits = list(islice(execution.waits(), _WAITS_NAMED + 1))
        if len(waits) > _WAITS_NAMED:
            waits[-1] = Wait("more")
        if retry_at is not None:
            waits.append(Wait("retry", at=retry_at))
        if timer := execution.timers.earliest():
            waits.append(Wait("due", at=timer.due))
        return tuple(waits) or (Wait("nothing", " and ".join(execution.lines()[:3])),)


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
