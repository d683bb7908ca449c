"""The part of an engine that serves workflows. It tells each run in memory what happens, and carries out its orders."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from ..._model.values import failures
from ..._replay.unwinding import Unloaded
from ..._store import engines, lifecycle, reads, turns
from ..._store.room import Room
from ..._store.rows import RunRow
from ..._store.transaction import Changes, Transaction
from ..base import telemetry
from ..base.committer import Committer, Job
from ..base.environment import Alarm, Environment
from ..base.settings import Settings
from . import orders
from .admission import Admission
from .cache import Cache
from .dispatcher import Dispatcher
from .executor import Executor
from .loader import Loader
from .membership import Membership
from .quarantine import Quarantine
from .run_machine import RunMachine
from .scheduler import Scheduler

log = logging.getLogger("kit")
_CLAIMED_AT_ONCE = 1_000
_SHORT_BACKLOG = 128


class Worker:
    def __init__(
        self,
        settings: Settings,
        committer: Committer,
        environment: Environment,
        reports: telemetry.Telemetry,
        is_being_cancelled: Callable[[], bool],
    ) -> None:
        self.state = "joining"
        """Then serving, stopping and aborted."""
        self._settings = settings
        self._committer = committer
        self._environment = environment
        self._loop = asyncio.get_running_loop()
        serves = engines.Serves(list(settings.workflows), list(settings.queues))
        self._membership = Membership(committer, serves, settings.lease)
        self.id = self._membership.id
        self.executor = Executor(self, settings, committer, environment, reports, self._membership, is_being_cancelled)
        self._dispatcher = Dispatcher(settings, committer, environment, self._keeps_up)
        self._admission = Admission(self, self.id, settings, environment, self.executor, self._dispatcher.room_opened)
        self._scheduler = Scheduler(self.tell, self._dispatcher.dispatch, self.abort, committer, environment)
        self._cache = Cache(settings.max_runs // 10, lambda: settings.max_bytes - self._admission.bytes, self._evict)
        self._quarantine: Quarantine[RunMachine] = Quarantine(environment, lambda run: self.tell(run, run.tried))
        self._runs: dict[str, RunMachine] = {}
        self._given_up: set[str] = set()
        self._alarms: dict[RunMachine, Alarm] = {}
        self._loader = Loader(self, committer, environment, self._dispatcher.dispatch)
        self._foreign_change, self._peers_changed = asyncio.Event(), asyncio.Event()
        self._tasks: TaskGroup | None = None

    async def run(self, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with anyio.create_task_group() as self._tasks:
            if self.state == "joining":
                self._tasks.start_soon(self._loader.run, self._tasks)
                self._committer.room = self._room
                await self._membership.join()
                await self._dispatcher.survey()
                self.state = "serving" if self.state == "joining" else self.state
                self._environment.stir()
                task_status.started()
                self._tasks.start_soon(self._membership.renew_for_ever)
                self._tasks.start_soon(self._membership.watch_peers, self._peers_changed, self._rejoined)
                self._tasks.start_soon(self._follow_foreign_changes)

    @property
    def idle(self) -> bool:
        """Whether it waits for nothing but time, input or steps."""
        return self.state != "joining" and not self._scheduler.ready and not self._loader.count

    @property
    def stored(self) -> bool:
        """Whether every outcome so far is in the database."""
        return self.state == "aborted" or (self.idle and self._committer.idle)

    @property
    def drained(self) -> bool:
        return self.stored and all(it.phase == "ended" or it.interruption == "abandon" for it in self.executor.started)

    def begin_stopping(self) -> None:
        """Claim nothing and start no step from now on."""
        self.state = "stopping" if self.state != "aborted" else self.state
        self.executor.closed = True
        self._dispatcher.stop()
        self._admission.stop()
        self._quarantine.stop()

    def abort(self) -> None:
        """Forget everything at once. Nothing more is written."""
        self.begin_stopping()
        self.state = "aborted"
        self._committer.withdraw_workers_jobs()
        for run in list(self._runs.values()):
            self.tell(run, run.lost)
        self._scheduler.stop()
        self._cache.stop()
        if self._tasks is not None:
            self._tasks.cancel_scope.cancel()

    def _room(self) -> Room | None:
        if self.executor.closed:
            return None
        return self._admission.room(self._dispatcher.backlog, _CLAIMED_AT_ONCE - len(self._scheduler.ready))

    def _keeps_up(self) -> bool:
        return len(self._scheduler.ready) + self._loader.count + self._committer.backlog < _SHORT_BACKLOG

    # Telling runs what happens

    def tell(self, run: RunMachine, input: Callable[..., None], *args: Any) -> None:
        """Give a run an input, and carry out what it orders."""
        if run.state == "gone":
            return
        try:
            input(*args)
            while run.orders:
                order = run.orders.popleft()
                _CARRY_OUT[type(order)](self, run, order)
        except (Exception, Unloaded) as error:
            self.give_up(run, error)
        if run.state == "turning" or run.state == "replaying":
            self._scheduler.add(run)
        elif run.state == "working" and run.steps.queued:
            self._admission.may_be_stalled(run)

    def tell_and_visit(self, run: RunMachine, input: Callable[..., None], *args: Any) -> None:
        self._scheduler.visit_at_once(self.tell, run, input, *args)

    def observe(self, changes: Changes) -> None:
        if self.state == "aborted":
            return
        for run_id in changes.deleted:
            if (run := self._runs.get(run_id)) is not None:
                self.tell(run, run.lost)
        for row in changes.rows.values():
            if (run := self._runs.get(row.id)) is not None and run.row is not row:
                self.tell(run, run.changed, row, changes)
            if row.owner == self.id:
                self._observe_owned(row, run, changes)
            elif row.closed_at is not None:
                self._admission.closed(row)
        self._dispatcher.observe(changes)

    def _observe_owned(self, row: RunRow, run: RunMachine | None, changes: Changes) -> None:
        if run is not None and run.state != "gone":
            self._admission.own(run)
            if not row.details.crashes:
                self._quarantine.discharge(run)
        elif row.id not in self._given_up:
            run = self._runs[row.id] = RunMachine(row, self.id, self._settings, self._intruded)
            self.tell(run, run.changed, row, changes)

    def notice_foreign_change(self) -> None:
        self._foreign_change.set()
        self._peers_changed.set()

    async def _follow_foreign_changes(self) -> None:
        while True:
            await self._foreign_change.wait()
            self._foreign_change.clear()
            await self._dispatcher.survey()
            if owned := [(run, run.row) for run in self._runs.values() if run.state != "parked"]:
                versions = {id: version for id, version in await self._committer.read(reads.owned, self.id)}
                for run, row in owned:
                    if versions.get(row.id) not in (row.version, run.row.version):
                        self.tell(run, run.sync)
            await asyncio.sleep(0.002 + len(owned) / 50_000)

    def _rejoined(self) -> None:
        """The engine was given up for dead, so every run that it owned has moved."""
        for run in [it for it in self._runs.values() if it.state != "parked"]:
            self.tell(run, run.lost)
        self.notice_foreign_change()

    def _evict(self, run: RunMachine) -> None:
        if run.execution.waits_for_thread():
            self._intruded(run.row.id)
        self.tell(run, run.lost)

    def _intruded(self, run_id: str) -> None:
        """Something outside the run tried to wake it. May be called from any thread."""
        if (run := self._runs.get(run_id)) is not None:
            ending = failures.failed(run.execution.outside_wait())
            work = partial(lifecycle.fail, run_id=run_id, seed=run.row.seed, ending=ending)
            self._loop.call_soon_threadsafe(self._committer.submit, Job(work, done=lambda *_: None))

    def give_up(self, run: RunMachine, error: BaseException) -> None:
        """Block a run after a fault inside kit. That relies on nothing that the fault may have left half done."""
        row = run.row
        log.error("run %r met an error inside kit", row.id, exc_info=error, extra={"run_id": row.id})
        reason = str(run.execution.fault or f"kit could not go on with it: {error!r}")
        run.state = "gone"
        run.orders.clear()
        self.executor.abandon_all(run)
        self._drop(run, orders.Drop())
        with suppress(Exception):
            run.execution.unload()
        if self.state != "aborted":
            self._given_up.add(row.id)
            change = turns.Advance(row.id, row.seed, row.epoch, block=reason, then=turns.Park(None, (), row.inbox_seq))
            work = partial(turns.advance, change, self._settings.check_start)
            self._committer.submit(Job(work, [row.id], lambda *_: self._given_up.discard(row.id)))

    # Carrying out their orders

    def _commit(self, run: RunMachine, order: orders.Commit) -> None:
        commit, advance = _RunCommit(self, run, order.advance, self._settings.check_start), order.advance
        self._committer.submit(Job(commit.work, advance.touches(), commit.done, None, advance.size, commit.on_fault))

    def _start(self, run: RunMachine, order: orders.Start) -> None:
        self.executor.start(order.step)
        self._admission.step_started(run)

    def _set_alarm(self, run: RunMachine, order: orders.SetAlarm) -> None:
        if (alarm := self._alarms.pop(run, None)) is not None:
            alarm.cancel()
        if order.at is not None:
            self._alarms[run] = self._environment.call_at(order.at, partial(self.tell, run, run.alarm))

    def _own(self, run: RunMachine, _: orders.Own) -> None:
        self._cache.discard(run)
        self._admission.own(run)
        self._cache.make_room()

    def _keep(self, run: RunMachine, _: orders.Keep) -> None:
        self._admission.disown(run)
        self._quarantine.discharge(run)
        self._cache.keep(run, self._scheduler.seconds_spent.get(run, 0))

    def _drop(self, run: RunMachine, _: orders.Drop) -> None:
        if self._runs.get(run.row.id) is run:
            del self._runs[run.row.id]
        self._alarms.pop(run, None)
        self._admission.disown(run)
        self._cache.discard(run)
        self._scheduler.forget(run)
        self._quarantine.discharge(run)


class _RunCommit(msgspec.Struct, gc=False):
    worker: Worker
    run: RunMachine
    advance: turns.Advance
    check_child: turns.CheckChild

    def work(self, tx: Transaction) -> Awaitable[RunRow | None]:
        return turns.advance(self.advance, self.check_child, tx)

    def done(self, row: RunRow | None, changes: Changes) -> None:
        self.worker.tell(self.run, self.run.committed, row, changes)

    def on_fault(self, error: Exception) -> None:
        self.worker.give_up(self.run, error)


_CARRY_OUT: dict[type, Callable[[Worker, RunMachine, Any], None]] = {
    orders.Load: lambda worker, run, order: worker._loader.load(run, order),
    orders.Commit: Worker._commit,
    orders.Queue: lambda worker, run, order: worker.executor.queue(run, order.step),
    orders.Start: Worker._start,
    orders.Stop: lambda worker, _, order: worker.executor.stop(order.step),
    orders.Discard: lambda worker, _, order: worker.executor.abandon(order.step),
    orders.SetAlarm: Worker._set_alarm,
    orders.Log: lambda _, run, order: telemetry.warn(run.row, order.news, order.incident),
    orders.AwaitTrial: lambda worker, run, _: worker._quarantine.add(run, run.row.details.crashes),
    orders.Own: Worker._own,
    orders.Keep: Worker._keep,
    orders.Drop: Worker._drop,
}
