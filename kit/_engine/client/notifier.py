"""Waiting for a run to change: told at once by this engine's commits, and by a query after others'."""

import asyncio
import time
from weakref import WeakValueDictionary

from ..._model.records import Ending, Status
from ..._store import reads
from ..._store.rows import RunRow
from ..._store.transaction import Changes
from ..base.committer import Committer
from ..base.environment import Environment


class Tracker:
    """What this engine's own commits last did to one run. It lives as long as a handle to the run does."""

    __slots__ = ("__weakref__", "changes", "ending", "foreign_changes", "id", "row", "waiters")

    def __init__(self, id: str) -> None:
        self.id = id
        self.row: RunRow | None = None
        self.ending: Ending | None = None
        self.changes = self.foreign_changes = 0
        self.waiters: dict[asyncio.Future[None], tuple[RunRow, bool]] = {}
        """For each waiter, the row that it saw, and whether only a close or a block concerns it."""


class Notifier:
    def __init__(self, committer: Committer, environment: Environment) -> None:
        self.foreign_changes = 0
        self._committer = committer
        self._environment = environment
        self._trackers: WeakValueDictionary[str, Tracker] = WeakValueDictionary()
        self._waited_on: dict[str, Tracker] = {}
        self._stale = asyncio.Event()

    def track(self, run_id: str) -> Tracker:
        return self._trackers.get(run_id) or self._trackers.setdefault(run_id, Tracker(run_id))

    def is_awaited(self, run_id: str) -> bool:
        return run_id in self._waited_on

    def mark(self, tracker: Tracker) -> tuple[int, int]:
        """Take this before reading a row, and give it to `changed`, so that nothing between is missed."""
        return tracker.changes, self.foreign_changes

    async def changed(self, tracker: Tracker, seen: RunRow, mark: tuple[int, int], final_only: bool = False) -> None:
        self._committer.check_open()
        if tracker.changes != mark[0]:
            return
        waiter = asyncio.get_running_loop().create_future()
        tracker.waiters[waiter] = seen, final_only
        self._waited_on[tracker.id] = tracker
        if self.foreign_changes != mark[1]:
            self._stale.set()
        try:
            await self._environment.wait_for_run(tracker.id, waiter)
        finally:
            del tracker.waiters[waiter]
            if not tracker.waiters:
                del self._waited_on[tracker.id]

    def observe(self, changes: Changes) -> None:
        for run_id in (*changes.deleted, *changes.rows):
            if (tracker := self._trackers.get(run_id)) is None:
                continue
            row = tracker.row = changes.rows.get(run_id)
            tracker.ending = changes.endings.get(run_id)
            tracker.changes += 1
            tracker.foreign_changes = self.foreign_changes
            final = row is None or row.closed_at is not None or row.status is Status.BLOCKED
            for waiter, (_, final_only) in tracker.waiters.items():
                if (final or not final_only) and not waiter.done():
                    waiter.set_result(None)

    def notice_foreign_change(self) -> None:
        self.foreign_changes += 1
        if self._waited_on:
            self._stale.set()

    def wake_all(self) -> None:
        for tracker in self._waited_on.values():
            self._wake_outdated(tracker, None)

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            self._stale.clear()
            began, trackers = time.monotonic(), list(self._waited_on.values())
            for start in range(0, len(trackers), 500):
                page = trackers[start : start + 500]
                found = await self._committer.read(reads.versions, [tracker.id for tracker in page])
                versions = {id: (seed, version) for id, seed, version in found}
                for tracker in page:
                    self._wake_outdated(tracker, versions.get(tracker.id))
            await asyncio.sleep(min(3 * (time.monotonic() - began), len(trackers) / 20_000))

    def _wake_outdated(self, tracker: Tracker, version: tuple[str, int] | None) -> None:
        if tracker.row is not None and (tracker.row.seed, tracker.row.version) == version:
            return
        for waiter, (seen, _) in tracker.waiters.items():
            if (seen.seed, seen.version) != version and not waiter.done():
                tracker.row = tracker.ending = None
                waiter.set_result(None)
