"""An owner's copy of a run's stored inbox."""

import heapq
from collections import deque
from collections.abc import Iterable, Mapping

from ..._model.records import Message
from ..._replay.channels import Channel, ChannelKey
from ..._store.rows import InboxItem


class Inbox:
    __slots__ = ("_messages", "events", "heads", "seen")

    def __init__(self) -> None:
        self.seen = 0
        """Every item up to this seq is here or has been consumed."""
        self.events: deque[InboxItem] = deque()
        self._messages: dict[ChannelKey, deque[InboxItem]] = {}
        self.heads: list[tuple[int, ChannelKey]] = []
        """A heap of the oldest message of each name that a task may be waiting for."""

    def add_consecutive(self, items: Iterable[InboxItem]) -> None:
        """Take what a commit posted. A gap means that another engine posted too, and calls for a read."""
        for item in items:
            if item.seq == self.seen + 1:
                self.add([item], item.seq)

    def add(self, items: Iterable[InboxItem], up_to: int) -> None:
        for item in items:
            if item.seq <= self.seen:
                continue
            if type(item.event) is not Message:
                self.events.append(item)
            elif queue := self._messages.get(key := item.event.channel):
                queue.append(item)
            else:
                self._messages[key] = deque([item])
                self.offer([key])
        self.seen = max(self.seen, up_to)

    def offer(self, keys: Iterable[ChannelKey]) -> None:
        """Call this when a task begins to wait for one of these."""
        for key in keys:
            if queue := self._messages.get(key):
                heapq.heappush(self.heads, (queue[0].seq, key))

    def first(self, channels: Mapping[ChannelKey, Channel]) -> InboxItem | None:
        """The oldest item that the run can take. A message can be taken only while a task waits for it."""
        first = self.events[0] if self.events else None
        while self.heads:
            seq, key = self.heads[0]
            queue = self._messages.get(key)
            if queue and queue[0].seq == seq and key in channels and channels[key].wanted_as():
                return queue[0] if first is None or seq < first.seq else first
            heapq.heappop(self.heads)
        return first

    def remove(self, first: InboxItem) -> None:
        if type(first.event) is not Message:
            self.events.popleft()
            return
        queue = self._messages[key := first.event.channel]
        queue.popleft()
        if queue:
            self.offer([key])
        else:
            del self._messages[key]
