"""Limits on how many steps execute at once, and the lines in which the others wait."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from ..._model.waits import WaitKind
from ..._store.rows import Lane

T = TypeVar("T")


class Slots(Generic[T]):
    """A slot that comes free goes to the lane that holds fewest, and there to the highest priority.

    With `spare`, a lane that holds under a tenth of the limit may go up to a quarter over it. So one workflow's
    backlog does not keep another's few steps waiting.
    """

    def __init__(self, kind: WaitKind, limit: int, spare: bool) -> None:
        self.kind = kind
        self._limit = limit
        self._least_share, self._most = (limit // 10, limit + limit // 4) if spare else (0, limit)
        self._taken = 0
        self._held: dict[Lane, int] = defaultdict(int)
        self.lines: dict[Lane, list[list[Any]]] = {}
        self._places: dict[T, list[Any]] = {}
        self._arrivals = itertools.count()

    def take(self, lane: Lane, regardless: bool = False) -> bool:
        """Returns whether there was a slot to take, without overtaking anyone of this lane."""
        if not regardless and (lane in self.lines or (self._taken >= self._limit and not self._has_spare_for(lane))):
            return False
        self._taken += 1
        self._held[lane] += 1
        return True

    def join_line(self, taker: T, lane: Lane, priority: int) -> None:
        place = self._places[taker] = [-priority, next(self._arrivals), taker]
        heapq.heappush(self.lines.setdefault(lane, []), place)

    def leave_line(self, taker: T, lane: Lane) -> None:
        self._places.pop(taker)[2] = None
        self._tidy(lane)

    def free(self, lane: Lane) -> None:
        self._taken -= 1
        self._held[lane] -= 1

    def hand_out(self) -> Iterator[T]:
        """Those in line that have now got a slot."""
        while self.lines:
            lane = min(self.lines, key=lambda it: (self._held[it], self.lines[it][0][:2]))
            if self._taken >= self._limit and not self._has_spare_for(lane):
                return
            taker: T = self.lines[lane][0][2]
            self.leave_line(taker, lane)
            self.take(lane, regardless=True)
            yield taker

    def _has_spare_for(self, lane: Lane) -> bool:
        return self._taken < self._most and self._held[lane] < self._least_share

    def _tidy(self, lane: Lane) -> None:
        line = self.lines[lane]
        while line and line[0][2] is None:
            heapq.heappop(line)
        if not line:
            del self.lines[lane]
