"""An owner's copy of a run's stored inbox."""

from collections import deque
from collections.abc import Iterable

from ..._model.records import Message
from ..._replay.channels import Channel
from ..._store.rows import InboxItem


class Inbox:
    __slots__ = ("_messages", "events", "seen")

    def __init__(self) -> None:
        self.seen = 0
        """Every item up to this seq is here or has been consumed."""
        self.events: deque[InboxItem] = deque()
        self._messages: dict[tuple[str, bool], deque[InboxItem]] = {}

    def add_consecutive(self, mail: Iterable[InboxItem]) -> None:
        """Take what a commit posted. A gap means that another engine posted too, and calls for a read."""
        for item in mail:
            if item.seq == self.seen + 1:
                self.add([item], item.seq)

    def add(self, mail: Iterable[InboxItem], up_to: int) -> None:
        for item in mail:
            if item.seq > self.seen:
                self._queue_of(item).append(item)
        self.seen = max(self.seen, up_to)

    def first(self, channels: dict[tuple[str, bool], Channel]) -> InboxItem | None:
        """The oldest item that the run can take. A message can be taken only while a task waits for it."""
        first = self.events[0] if self.events else None
        for key, queue in self._messages.items():
            if (first is None or queue[0].seq < first.seq) and key in channels and channels[key].wanted_as():
                first = queue[0]
        return first

    def remove(self, first: InboxItem) -> None:
        queue = self._queue_of(first)
        queue.popleft()
        if not queue and type(first.event) is Message:
            del self._messages[first.event.channel]

    def _queue_of(self, item: InboxItem) -> deque[InboxItem]:
        if type(item.event) is Message:
            return self._messages.setdefault(item.event.channel, deque())
        return self.events
