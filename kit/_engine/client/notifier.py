"""Waiting for news of a run: told at once by this engine's commits, and by a query after others'.

Waiters are filed by what they want, so that news costs the same however many wait for something else.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ..._model.records import Ending, Status
from ..._store import reads
from ..._store.keys import Key
from ..._store.rows import RunRow
from ..._store.transaction import Changes
from ..base.committer import Committer
from ..base.environment import Environment

T = TypeVar("T")
Want: TypeAlias = Literal["result", "change"] | Key
"""A close or a block, any change at all, or the reply to one request. A close or a deletion ends every wait."""
_PAGE = 500
_SWEPT_PER_SECOND = 2000
_CHECKED_PER_SECOND = 20_000


class Mark(msgspec.Struct, frozen=True, gc=False):
    """How many commits had been heard of: this engine's to one run, and other engines' to any."""

    own: int
    foreign: int


class Waiter:
    """`seen` is the row as the waiter last saw it. A waiter that is woken with no `reply` reads the database."""

    __slots__ = ("reply", "seen", "woken")

    def __init__(self, seen: RunRow) -> None:
        self.seen = seen
        self.reply: Ending | None = None
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self, reply: Ending | None = None) -> None:
        if not self.woken.done():
            self.reply = reply
            self.woken.set_result(None)


class Tracker:
    """What this engine's own commits last did to one run. It lives as long as a handle to the run does."""

    __slots__ = ("__weakref__", "changes", "ending", "foreign_changes", "id", "row", "waiters")

    def __init__(self, id: str) -> None:
        self.id = id
        self.row: RunRow | None = None
        self.ending: Ending | None = None
        self.changes = self.foreign_changes = 0
        self.waiters: dict[Want, dict[Waiter, None]] = {}

    def wake(self, want: Want, reply: Ending | None = None) -> None:
        for waiter in self.waiters.get(want, ()):
            waiter.wake(reply)

    def wake_all(self) -> None:
        for want in self.waiters:
            self.wake(want)


Interest: TypeAlias = tuple[Tracker, Want]


class Notifier:
    """Another engine's commit does not say what it changed. A sweep finds out by checking every wait, which is sure
    but costs more the more there are, so sweeps are paced. Between them, the latest closes and replies show which
    waits to check. They can mislead, since commits do not land in the order of their times, but then only delay.
    """

    def __init__(self, committer: Committer, environment: Environment) -> None:
        self.foreign_changes = 0
        self._committer = committer
        self._environment = environment
        self._trackers: WeakValueDictionary[str, Tracker] = WeakValueDictionary()
        self._waited_on: dict[str, Tracker] = {}
        self._waits: set[Interest] = set()
        self._waits_for_change: set[Interest] = set()
        """No query lists the latest changes of every kind, so each look checks these."""
        self._in_doubt: set[Interest] = set()
        """The waits that may have been met, which the next look checks."""
        self._stale = asyncio.Event()
        self._swept_at = -math.inf
        self._news_after = self._newest_news = 0

    def track(self, run_id: str) -> Tracker:
        return self._trackers.get(run_id) or self._trackers.setdefault(run_id, Tracker(run_id))

    def is_awaited(self, run_id: str) -> bool:
        return run_id in self._waited_on

    def mark(self, tracker: Tracker) -> Mark:
        """Take this before reading a row, and give it to `wait`, so that nothing between is missed."""
        return Mark(tracker.changes, self.foreign_changes)

    async def wait(self, tracker: Tracker, want: Want, seen: RunRow, mark: Mark) -> Ending | None:
        """Return when `want` may have been met, with the reply if that is at hand."""
        self._committer.check_open()
        missed_own = tracker.changes != mark.own and tracker.row is not seen
        if missed_own and not isinstance(want, Key):  # An asker that looked again on a busy run would never rest.
            return None
        wait, waiter = (tracker, want), Waiter(seen)
        self._add(wait, waiter)
        if missed_own or self.foreign_changes != mark.foreign:
            self._in_doubt.add(wait)
            self._stale.set()
        try:
            await self._environment.wait_for_run(tracker.id, waiter.woken)
        finally:
            self._remove(wait, waiter)
        return waiter.reply

    def observe(self, changes: Changes) -> None:
        for (run_id, space, key), reply in changes.replies.items():
            # If the run was replaced in this commit, a waiter with the same key may have asked the other one.
            if (tracker := self._waited_on.get(run_id)) is not None and run_id not in changes.deleted:
                tracker.wake(Key(space, key), reply)
        for run_id in changes.deleted:
            if (tracker := self._waited_on.get(run_id)) is not None:
                tracker.wake_all()
        for run_id in (*changes.deleted, *changes.rows):
            if (tracker := self._trackers.get(run_id)) is None:
                continue
            row = tracker.row = changes.rows.get(run_id)
            tracker.ending = changes.endings.get(run_id)
            tracker.changes += 1
            tracker.foreign_changes = self.foreign_changes
            if row is None or row.closed_at is not None:
                tracker.wake_all()
            elif tracker.waiters:
                tracker.wake("change")
                if row.status is Status.BLOCKED:
                    tracker.wake("result")

    def notice_foreign_change(self) -> None:
        self.foreign_changes += 1
        if self._waited_on:
            self._stale.set()

    def wake_all(self) -> None:
        for tracker in self._waited_on.values():
            tracker.row = tracker.ending = None
            tracker.wake_all()

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            while not await self._look():
                sweep = asyncio.get_running_loop().call_later(self._time_to_sweep(), self._stale.set)
                try:
                    await self._stale.wait()
                finally:
                    sweep.cancel()

    def _add(self, wait: Interest, waiter: Waiter) -> None:
        tracker, want = wait
        tracker.waiters.setdefault(want, {})[waiter] = None
        self._waited_on[tracker.id] = tracker
        self._waits.add(wait)
        if want == "change":
            self._waits_for_change.add(wait)

    def _remove(self, wait: Interest, waiter: Waiter) -> None:
        tracker, want = wait
        del tracker.waiters[want][waiter]
        if not tracker.waiters[want]:
            del tracker.waiters[want]
            for waits in (self._waits, self._waits_for_change, self._in_doubt):
                waits.discard(wait)
        if not tracker.waiters:
            del self._waited_on[tracker.id]

    def _time_to_sweep(self) -> float:
        return self._swept_at + len(self._waits) / _SWEPT_PER_SECOND - time.monotonic()

    async def _look(self) -> bool:
        """Check the waits that other engines' commits may have met. Returns whether it checked them all."""
        self._stale.clear()
        began = time.monotonic()
        sweeping = self._time_to_sweep() <= 0 or not await self._read_news()
        waits = list(self._waits if sweeping else self._in_doubt | self._waits_for_change)
        self._in_doubt.clear()
        await self._check_runs(list({tracker for tracker, _ in waits}))
        await self._check_requests([(tracker, want) for tracker, want in waits if isinstance(want, Key)])
        if sweeping:
            self._swept_at = time.monotonic()
        await asyncio.sleep(min(3 * (time.monotonic() - began), len(waits) / _CHECKED_PER_SECOND))
        return sweeping

    async def _read_news(self) -> bool:
        """Put in doubt the waits that the latest closes and replies concern. Returns False if a sweep costs less."""
        most = len(self._waits)
        news = await self._committer.read(reads.latest_news, max(self._news_after, 0), most)
        # Each look covers the one before it again, which catches most of the commits that landed late. A host
        # whose clock is ahead must not hide the news of the others.
        newest = min(max((at for at, *_ in news), default=self._newest_news), self._environment.now())
        self._news_after, self._newest_news = self._newest_news, newest
        if len(news) >= most:
            self._news_after = self._newest_news
            return False
        for _, run_id, space, key in news:
            if (tracker := self._waited_on.get(run_id)) is not None:
                wants: Iterable[Want] = tracker.waiters if key is None else [Key(space, key)]
                self._in_doubt.update((tracker, want) for want in wants if want in tracker.waiters)
        return True

    async def _check_runs(self, trackers: list[Tracker]) -> None:
        for page in _pages(trackers):
            found = {id: state for id, *state in await self._committer.read(reads.states, [it.id for it in page])}
            for tracker in page:
                seed, version, status, closed_at = found.get(tracker.id, (None, None, None, None))
                if status is None or closed_at is not None or status == Status.BLOCKED:
                    if tracker.row is not None and (tracker.row.seed, tracker.row.version) != (seed, version):
                        tracker.row = tracker.ending = None
                    tracker.wake("result")
                if status is None or closed_at is not None:
                    tracker.wake_all()
                for waiter in tracker.waiters.get("change", ()):
                    if (waiter.seen.seed, waiter.seen.version) != (seed, version):
                        waiter.wake()

    async def _check_requests(self, requests: list[tuple[Tracker, Key]]) -> None:
        for page in _pages(requests):
            found = await self._committer.read(reads.unanswered, list({key.key for _, key in page}))
            unanswered = set(map(tuple, found))
            for tracker, key in page:
                if (tracker.id, *key) not in unanswered:
                    tracker.wake(key)


def _pages(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _PAGE] for start in range(0, len(items), _PAGE))
