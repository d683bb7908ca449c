"""The parked runs that stay in memory, so that their next claim needs no replay."""

import asyncio
import heapq
import time
from collections.abc import Callable

from .run_machine import RunMachine

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 3600.0
_KEPT_FOR_EACH_SECOND_OF_REPLAY = 200
_EVICTIONS_PER_PASS = 25


class Cache:
    """A run stays for longer the dearer its replay would be, within a number of runs and the bytes left over."""

    def __init__(self, most: int, spare_bytes: Callable[[], int], evict: Callable[[RunMachine], None]) -> None:
        self._most = most
        self._spare_bytes = spare_bytes
        self._evict = evict
        self._bytes = 0
        self._kept: dict[RunMachine, tuple[float, int]] = {}
        """When each is to be unloaded, and its size."""
        self._next_pass: asyncio.TimerHandle | None = None

    def keep(self, run: RunMachine, replay_seconds: float) -> None:
        seconds = min(_LEAST_SECONDS + replay_seconds * _KEPT_FOR_EACH_SECOND_OF_REPLAY, _MOST_SECONDS)
        self._kept[run] = time.monotonic() + seconds, run.row.size
        self._bytes += run.row.size
        self.make_room()

    def discard(self, run: RunMachine) -> None:
        if (kept := self._kept.pop(run, None)) is not None:
            self._bytes -= kept[1]

    def make_room(self) -> None:
        if self._kept and self._is_over(self._most):
            self._pass_in(0)
        elif self._kept and self._next_pass is None:
            self._pass_in(_LEAST_SECONDS / 2)

    def stop(self) -> None:
        if self._next_pass is not None:
            self._next_pass.cancel()

    def _is_over(self, most: float) -> bool:
        """One run may stay whatever its size, or a large one would be replayed for every event."""
        return len(self._kept) > most or (len(self._kept) > 1 and self._bytes > self._spare_bytes())

    def _pass_in(self, delay: float) -> None:
        loop = asyncio.get_running_loop()
        if self._next_pass is None or self._next_pass.when() > loop.time() + delay:
            self.stop()
            self._next_pass = loop.call_later(delay, self._evict_some)

    def _evict_some(self) -> None:
        self._next_pass, now = None, time.monotonic()
        count = max(_EVICTIONS_PER_PASS, len(self._kept) // 2 - self._most)
        for run in heapq.nsmallest(count, self._kept, key=self._kept.__getitem__):
            if self._kept[run][0] > now and not self._is_over(self._most * 0.9):
                self._pass_in(_LEAST_SECONDS / 2)
                return
            self._evict(run)
        if self._kept:
            self._pass_in(0)
