"""How much more work an engine can take, and how much of that a transaction has given it."""

from collections.abc import Container, Mapping

import msgspec

from .._model.queues import RunQueue
from .rows import Gate, Lane, RunRow

_SMALL = 16 * 1024
"""A run of this many bytes is taken however many others hold, so that large runs do not hold up small ones."""


class Room(msgspec.Struct, frozen=True):
    engine: int
    workflows: Mapping[str, str | None]
    """Those that it serves, each with the queue that its definition names."""
    queues: Mapping[str, RunQueue]
    backlog: Container[Lane]
    """Where older runs wait, which a new one must not overtake."""
    runs: int
    from_queues: int
    """How many of the `runs` may come out of a queue. The rest are kept for runs that wake."""
    bytes: int
    in_crowded_lanes: Mapping[Lane, int]
    usual_sizes: Mapping[Lane, int]
    """What the runs of a lane have lately grown to, where that is large."""

    def size_of(self, row: RunRow) -> int:
        return max(row.size, self.usual_sizes.get(row.lane, 0)) if self.usual_sizes else row.size


class Claimant:
    """An engine's `Room`, less what this transaction has claimed for it."""

    __slots__ = ("_bytes", "_from_queues", "_in_lanes", "room", "runs")

    def __init__(self, room: Room) -> None:
        self.room = room
        self.runs = room.runs
        self._from_queues = room.from_queues
        self._bytes = room.bytes
        self._in_lanes = dict(room.in_crowded_lanes)

    def from_queue(self, lane: Lane) -> int:
        """How many more runs it can take from the line of this lane."""
        return min(self.runs, self._from_queues, self._in_lanes.get(lane, self.runs))

    def can_take(self, row: RunRow, now: int) -> bool:
        if self.runs <= 0 or (self._bytes <= 0 and self.room.size_of(row) > _SMALL):
            return False
        if row.details.admitted and row.wake_at is not None and row.wake_at <= now:
            return True
        return self._from_queues > 0 and not (self._in_lanes and self._in_lanes.get(row.lane, 1) <= 0)

    def take(self, row: RunRow) -> None:
        self.runs -= 1
        self._bytes -= self.room.size_of(row)
        if row.gate == Gate.READY:
            self._from_queues -= 1
            if self._in_lanes and row.lane in self._in_lanes:
                self._in_lanes[row.lane] -= 1
