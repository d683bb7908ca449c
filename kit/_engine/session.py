"""An open engine: the task that supervises its parts, from opening the database to closing it."""

import asyncio
import contextvars
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from .._model.errors import StorageError
from .._model.times import SECOND
from .._store import engines, reads
from .._store.seam import Database, Sql
from .._store.transaction import Changes, Transaction
from .base.committer import Committer
from .base.environment import Environment, RunningStep
from .base.settings import Settings
from .base.telemetry import Telemetry, log_outcomes
from .client.client import Client
from .retention import Retention
from .termination import delaying_sigterm
from .worker.self_check import check_libraries
from .worker.worker import Worker

log = logging.getLogger("kit")
_LAST_WRITES_SECONDS = 3.0
_CLEAN_UP_SECONDS = 1.0
_AFTER_GRACE_SECONDS = 3 * _LAST_WRITES_SECONDS + _CLEAN_UP_SECONDS


class Session:
    def __init__(self, settings: Settings, database: Database, environment: Environment) -> None:
        self.settings = settings
        self.database = database
        self.environment = environment
        self.telemetry = _choose_telemetry()
        self.committer = Committer(database, environment, self._committed)
        self.client = Client(settings, self.committer, environment, self.telemetry)
        self.worker: Worker | None = None
        self.failure: StorageError | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self._retention: Retention | None = None
        self._loop = asyncio.get_running_loop()
        self._foreign_change_at = -math.inf
        self._closing, self._changed = asyncio.Event(), asyncio.Event()
        self._tasks: TaskGroup
        self._supervisor: asyncio.Task[None]

    async def open(self) -> None:
        self.environment.opening(self)
        # A task group must be left by the task that entered it, and must not wrap the caller's errors.
        opened: asyncio.Future[None] = self._loop.create_future()
        # An engine outlives the request in which it may be opened, so it takes nothing of that one's context.
        self._supervisor = asyncio.Task(self._supervise(opened), name="kit engine", context=contextvars.Context())
        try:
            await opened
        except BaseException:
            if opened.cancelled():
                self._supervisor.cancel()
            await self.close()
            raise

    async def close(self) -> None:
        if os.getpid() != self.client.pid:
            return
        self._closing.set()
        with anyio.CancelScope(shield=True):
            try:
                await asyncio.wait([self._supervisor])
            except asyncio.CancelledError:  # A second Ctrl-C, say: skip the grace period.
                self._supervisor.cancel()
                await asyncio.wait([self._supervisor])
                raise

    @property
    def is_at_rest(self) -> bool:
        self.committer.check_open()
        return self.committer.idle and (self.worker is None or self.worker.idle)

    def running_steps(self) -> Iterable[RunningStep]:
        return () if self.worker is None else self.worker.executor.started

    def crash(self, restart: bool) -> None:
        async def replace(old: Worker, new: Worker) -> None:
            await self.database.release(old.id)
            await new.run()

        if (old := self.worker) is not None:
            old.abort()
            if restart:
                self._tasks.start_soon(replace, old, self._new_worker())

    def _new_worker(self) -> Worker:
        def is_being_cancelled() -> bool:
            return self._supervisor.cancelling() > 0

        self.worker = Worker(self.settings, self.committer, self.environment, self.telemetry, is_being_cancelled)
        return self.worker

    async def _supervise(self, opened: asyncio.Future[None]) -> None:
        stop = partial(self._loop.call_soon_threadsafe, self._closing.set)
        seconds = self.settings.grace / SECOND + _AFTER_GRACE_SECONDS
        with delaying_sigterm(stop, seconds) if self.settings.workflows else nullcontext():
            await self._serve(opened)

    async def _serve(self, opened: asyncio.Future[None]) -> None:
        try:
            if self.settings.workflows:
                check_libraries()
            await self.database.open(self._foreign_change)
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self.committer.run)
                self._tasks.start_soon(self.client.notifier.run)
                if self.telemetry.wants_backlog:
                    self._tasks.start_soon(self._report_backlog)
                if self.settings.retention is not None:
                    self._retention = Retention(self.settings.retention, self.committer, self.environment)
                if self.settings.workflows:
                    self._warn_of_unserved_queues()
                    await self._tasks.start(self._new_worker().run)
                if not opened.done():
                    opened.set_result(None)
                try:
                    await self._closing.wait()
                    await self._drain()
                finally:
                    # At once: if the host is cancelling every task, the worker would start its steps again.
                    if self.worker is not None:
                        self.worker.abort()
                self._tasks.cancel_scope.cancel()
        except Exception as error:
            self._fail(error, opened)
        finally:
            opened.cancel()
            await self._shut_down()

    def _warn_of_unserved_queues(self) -> None:
        for it in self.settings.workflows.values():
            if it.queue is not None and it.queue not in self.settings.queues:
                message = "this engine will not run %s from its queue; to serve that, add kit.RunQueue(%r) to queues="
                log.warning(message, it.name, it.queue)

    def _fail(self, error: BaseException, opened: asyncio.Future[None]) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not opened.done():
            opened.set_exception(error)
            return
        self.failure = StorageError(f"the engine on {self.database.label} has failed: {error}")
        self.failure.__cause__ = error
        log.critical("%s", self.failure, exc_info=error)
        self.on_failure()

    async def _drain(self) -> None:
        if (worker := self.worker) is not None:
            worker.begin_stopping()
            await _until(lambda: worker.drained, self.settings.grace / SECOND)
            await _until(lambda: worker.stored, _LAST_WRITES_SECONDS)
            worker.abort()
        await _until(lambda: self.committer.idle, _LAST_WRITES_SECONDS)

    async def _shut_down(self) -> None:
        self.committer.close(self.failure or StorageError("the engine has closed"))
        self.client.notifier.wake_all()
        try:
            if (worker := self.worker) is not None:
                worker.abort()
                await _until(lambda: not worker.executor.started, _CLEAN_UP_SECONDS)
                if not worker.executor.process_is_exiting:  # A step that exits the process counts as a crash.
                    # Should this fail, the next engine finds this one dead and releases its runs.
                    with anyio.move_on_after(_LAST_WRITES_SECONDS), suppress(Exception):
                        await self.database.transact(partial(self._retire, worker.id))
        finally:
            self.environment.close()
            await self.database.close()

    async def _retire(self, engine: int, sql: Sql) -> None:
        tx = Transaction(sql, self.environment.now())
        await engines.retire(tx, engine)
        await tx.flush()

    def _committed(self, changes: Changes, began: float) -> None:
        overtaken = self._foreign_change_at >= began
        if changes.endings or changes.blocked:
            log_outcomes(changes, self.client.notifier.is_awaited)
            if self._retention is not None:
                self._retention.notice_close(changes.now)
        if self.worker is not None:
            self.worker.observe(changes)
        if changes.rows or changes.deleted:
            self.client.notifier.observe(changes)
            self._changed.set()
        self.telemetry.committed(changes, time.perf_counter() - began)
        self.environment.committed(changes)
        if changes.rows and overtaken:  # That change may be the later one, though it was heard of first.
            self._foreign_change()

    def _foreign_change(self) -> None:
        self._foreign_change_at = time.perf_counter()
        self.client.notifier.notice_foreign_change()
        self._changed.set()
        if self.worker is not None:
            self.worker.notice_foreign_change()
        if self._retention is not None:
            self._retention.notice_close(self.environment.now())

    async def _report_backlog(self) -> None:
        while True:
            self._changed.clear()
            self.telemetry.backlog(await self.committer.read(reads.pending))
            await self._changed.wait()
            await asyncio.sleep(1)


def _choose_telemetry() -> Telemetry:
    # An application that has not imported OpenTelemetry has no use for it, and need not pay for the import.
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return Telemetry()
    from .base.otel import OpenTelemetry

    return OpenTelemetry()


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.0
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(pause + 0.0002, 0.02)
