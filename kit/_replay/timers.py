"""A run's timers, in the order that they come due."""

import heapq

from .._model.times import NEVER
from .handles import Handle


class Timer:
    """`run_time` is on the run's clock, in seconds; `due` is on the wall clock."""

    __slots__ = ("_timers", "due", "handle", "id", "name", "run_time")

    def __init__(self, timers: "Timers", id: str, name: str, run_time: float, due: int, handle: Handle) -> None:
        self._timers = timers
        self.id = id
        self.name = name
        self.run_time = run_time
        self.due = due
        self.handle = handle

    def cancel(self) -> None:
        self.handle.cancel()
        self._timers.pending.pop(self.id, None)

    def cancelled(self) -> bool:
        return self.handle.cancelled()

    def when(self) -> float:
        return self.run_time


class Timers:
    __slots__ = ("_created", "_heap", "pending")

    def __init__(self) -> None:
        self.pending: dict[str, Timer] = {}
        self._heap: list[tuple[int, int, str]] = []
        self._created = 0

    def add(self, id: str, name: str, run_time: float, due: int, handle: Handle) -> Timer:
        timer = self.pending[id] = Timer(self, id, name, run_time, due, handle)
        self._created += 1
        if len(self._heap) > 64 + 2 * len(self.pending):
            self._heap = [entry for entry in self._heap if entry[2] in self.pending]
            heapq.heapify(self._heap)
        if due < NEVER:
            heapq.heappush(self._heap, (due, self._created, id))
        return timer

    def earliest(self) -> Timer | None:
        """The next to come due; of equals, the first created."""
        while self._heap:
            if timer := self.pending.get(self._heap[0][2]):
                return timer
            heapq.heappop(self._heap)
        return None
