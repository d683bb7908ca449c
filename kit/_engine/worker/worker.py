"""The part of an engine that serves workflows: its resident runs, and the order in which they get the loop."""

import asyncio
import heapq
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from ..._model.values import failures
from ..._replay.execution import Unloaded
from ..._store import engines, lifecycle, reads, turns
from ..._store.transaction import Changes, Claimant
from ..base.committer import Committer, Job
from ..base.environment import Environment
from ..base.settings import Settings
from ..base.telemetry import Telemetry
from .attempts import Bench
from .dispatcher import Dispatcher
from .membership import Membership
from .quarantine import Quarantine
from .resident import Resident
from .watchdog import Watchdog

log = logging.getLogger("kit")

MOST_OWNED = 10_000
MOST_PARKED = 1_000
PARK_SECONDS = 1.0
"""How long a waiting run stays in memory. Each checkpoint adds a hundredth, since it makes replay dearer."""
_KEPT_FOR_WAKES = 1_000
_EAGER_CLAIMS = 1_000
_SHORT_BACKLOG = 128
_EVICTIONS_PER_PASS = 25


class Worker:
    def __init__(
        self, settings: Settings, committer: Committer, environment: Environment, telemetry: Telemetry
    ) -> None:
        self.settings = settings
        self.workflows = settings.workflows
        self.queues = settings.queues
        self._home_queues = {name: workflow.queue for name, workflow in self.workflows.items()}
        self.history_limit = settings.history_limit
        self.committer = committer
        self.environment = environment
        self.stopping = self.joined = False
        self.quarantine: Quarantine[Resident] = Quarantine(environment, self.schedule)
        self._membership = Membership(
            committer, engines.Serves(list(self.workflows), list(self.queues)), settings.lease
        )
        self.id = self._membership.id
        self.bench = Bench(environment, telemetry, settings.resources, self._membership)
        self._dispatcher = Dispatcher(self)
        self._loop = asyncio.get_running_loop()
        self._residents: dict[str, Resident] = {}
        self._parked: dict[Resident, float] = {}
        """When each is to be unloaded."""
        self._given_up: set[str] = set()
        self._ready: deque[Resident] = deque()
        self._loads: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._loading = self._busy_slices = 0
        self._slice_due = self._aborted = False
        self._eviction: asyncio.TimerHandle | None = None
        self._foreign_change, self._peers_changed = asyncio.Event(), asyncio.Event()
        self._watchdog = Watchdog()
        self._tasks: TaskGroup | None = None

    async def run(self, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with anyio.create_task_group() as self._tasks:
            if not self._aborted:
                self._tasks.start_soon(self._start_loads, self._tasks)
                self.committer.claimant = self._claimant
                await self._membership.join()
                await self._dispatcher.survey()
                self.joined = True
                self.environment.stir()
                task_status.started()
                self._tasks.start_soon(self._membership.renew_for_ever)
                self._tasks.start_soon(self._membership.watch_peers, self._peers_changed, self._rejoined)
                self._tasks.start_soon(self._follow_foreign_changes)

    @property
    def idle(self) -> bool:
        """Whether it waits for nothing but time, input or steps."""
        return self.joined and not self._ready and not self._loading

    @property
    def stored(self) -> bool:
        """Whether every outcome so far is in the database."""
        return self._aborted or (self.idle and self.committer.idle)

    @property
    def drained(self) -> bool:
        return self.stored and all(attempt.ended for attempt in self.bench.attempts)

    def begin_stopping(self) -> None:
        self.stopping = True
        for resident in self._residents.values():
            resident.start_nothing_more()

    def abort(self) -> None:
        """Forget everything at once. Nothing more is written."""
        self.stopping = self._aborted = True
        self.committer.claimant = lambda: None
        self.committer.withdraw_workers_jobs()
        for resident in list(self._residents.values()):
            self.drop(resident)
        self._ready.clear()
        self._dispatcher.stop()
        self._watchdog.stop()
        if self._eviction is not None:
            self._eviction.cancel()
        if self._tasks is not None:
            self._tasks.cancel_scope.cancel()

    # News

    def observe(self, changes: Changes) -> None:
        if self._aborted:
            return
        for run_id in changes.deleted:
            if (resident := self._residents.get(run_id)) is not None:
                self.drop(resident)
        for row in changes.rows.values():
            resident = self._residents.get(row.id)
            if resident is not None:
                if resident.row is row or resident.update(row, changes):
                    if not row.details.crashes:
                        self.quarantine.discharge(resident)
                    continue
                self.drop(resident)
            if row.owner == self.id and row.id not in self._given_up:
                resident = self._residents[row.id] = Resident(self, row)
                resident.update(row, changes)
        self._dispatcher.observe(changes)

    def notice_foreign_change(self) -> None:
        self._foreign_change.set()
        self._peers_changed.set()

    def _rejoined(self) -> None:
        """The engine was given up for dead, so every run that it owned has moved."""
        for resident in [it for it in self._residents.values() if it.owned]:
            self.drop(resident)
        self.notice_foreign_change()

    async def _follow_foreign_changes(self) -> None:
        while True:
            await self._foreign_change.wait()
            self._foreign_change.clear()
            await self._dispatcher.survey()
            if owned := [(resident, resident.row) for resident in self._residents.values() if resident.owned]:
                versions = {id: version for id, version in await self.committer.read(reads.owned, self.id)}
                for resident, row in owned:
                    if resident.owned and versions.get(row.id) not in (row.version, resident.row.version):
                        resident.check()
            await asyncio.sleep(0.002 + len(owned) / 50_000)

    def intruded(self, run_id: str, seed: str) -> None:
        """Something outside the run tried to wake it. May be called from any thread."""
        if (resident := self._residents.get(run_id)) is None:
            return
        ending = failures.failed(resident.execution.outside_wait())
        work = partial(lifecycle.fail, run_id=run_id, seed=seed, ending=ending)
        self._loop.call_soon_threadsafe(self.committer.submit, Job(work, done=lambda *_: None))

    # For residents and the dispatcher

    def has_room(self) -> bool:
        backlog = len(self._ready) + self._loading + self.committer.backlog
        return backlog < _SHORT_BACKLOG and self._free > 0

    @property
    def _free(self) -> int:
        return MOST_OWNED - len(self._residents) + len(self._parked)

    def _claimant(self) -> Claimant | None:
        if self.stopping:
            return None
        free = self._free
        room = min(free, _EAGER_CLAIMS - len(self._ready))
        return Claimant(self.id, self._home_queues, self.queues, self._dispatcher.backlog, room, free - _KEPT_FOR_WAKES)

    def schedule(self, resident: Resident) -> None:
        if resident.scheduled:
            return
        resident.scheduled = True
        self._ready.append(resident)
        if not self._slice_due:
            self._slice_due = True
            self.environment.call_for_turns(self._loop, self._run_slice)

    def spawn(self, load: Callable[[], Awaitable[None]]) -> None:
        """Slices are loop callbacks, and with sniffio installed anyio can start a task only from another task."""
        self._loading += 1
        self._loads.put_nowait(load)

    async def _start_loads(self, tasks: TaskGroup) -> None:
        async def counted(load: Callable[[], Awaitable[None]]) -> None:
            try:
                await load()
            finally:
                self._loading -= 1

        while True:
            tasks.start_soon(counted, await self._loads.get())

    def activated(self, resident: Resident) -> None:
        self._parked.pop(resident, None)

    def parked(self, resident: Resident) -> None:
        self.quarantine.discharge(resident)
        self._parked[resident] = time.monotonic() + PARK_SECONDS * min(1 + resident.execution.length / 100, 600)
        if len(self._parked) == MOST_PARKED + 1 or self._eviction is None:
            self._evict_in(0 if len(self._parked) > MOST_PARKED else PARK_SECONDS / 2)

    def drop(self, resident: Resident) -> None:
        del self._residents[resident.row.id]
        self._parked.pop(resident, None)
        self.quarantine.discharge(resident)
        resident.drop()

    def give_up(self, resident: Resident, error: BaseException) -> None:
        """Block a run after a fault inside kit. That relies on nothing that the fault may have left half done."""
        row = resident.row
        log.error("run %r met an error inside kit", row.id, exc_info=error, extra={"run_id": row.id})
        if self._residents.get(row.id) is resident:
            self.drop(resident)
        self._given_up.add(row.id)
        reason = str(resident.execution.fault or f"kit could not go on with it: {error!r}")
        change = turns.Advance(row.id, row.seed, row.epoch, block=reason, then=turns.Park(None, None, row.inbox_seq))
        work = partial(turns.advance, change, self.settings.check_start)
        self.committer.submit(Job(work, [row.id], lambda *_: self._given_up.discard(row.id)))

    def _run_slice(self) -> None:
        """Visit ready runs in turn for a moment, then give the host its loop back."""
        ready, watchdog = self._ready, self._watchdog
        deadline = time.perf_counter() + self.environment.slice_seconds
        try:
            while ready and time.perf_counter() < deadline:
                resident = ready.popleft()
                resident.scheduled = False
                watchdog.watch(resident.execution)
                try:
                    resident.visit()
                except (Exception, Unloaded) as error:
                    self.give_up(resident, error)
        except (KeyboardInterrupt, SystemExit):
            self.abort()  # A turn was cut short, so nothing in memory can be trusted.
            raise
        finally:
            watchdog.watch(None)
            self._slice_due = bool(ready)
        if ready:
            self._share_the_gil()
            self.environment.call_for_turns(self._loop, self._run_slice)
        if self._dispatcher.starved:
            self._dispatcher.dispatch()
        self.environment.stir()

    def _share_the_gil(self) -> None:
        """A loop that never idles frees the GIL too briefly for SQLite's thread to wake and take it."""
        self._busy_slices += 1
        if self._busy_slices % 4 == 0 and self.committer.awaits_database:
            time.sleep(0.000001)

    def _evict_in(self, delay: float) -> None:
        if self._eviction is not None:
            self._eviction.cancel()
        self._eviction = self._loop.call_later(delay, self._evict)

    def _evict(self) -> None:
        self._eviction, now = None, time.monotonic()
        most = max(_EVICTIONS_PER_PASS, len(self._parked) // 2 - MOST_PARKED)
        for resident in heapq.nsmallest(most, self._parked, key=self._parked.__getitem__):
            if self._parked[resident] > now and len(self._parked) <= MOST_PARKED * 0.9:
                self._evict_in(PARK_SECONDS / 2)
                return
            if resident.execution.waits_for_thread():
                self.intruded(resident.row.id, resident.row.seed)
            self.drop(resident)
        if self._parked:
            self._evict_in(0)
