"""Group commit. Jobs that arrive while one transaction is syncing all share the next."""

import asyncio
import copy
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from ..._model.errors import Error, StorageError
from ..._store import claims
from ..._store.room import Room
from ..._store.seam import Database, Sql, Unavailable, Work
from ..._store.transaction import Changes, Transaction
from .environment import Environment

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("kit")

_WORKERS_BATCH, _CALLERS_BATCH = 128, 64
"""More would be faster, but the results reach the host's loop all at once."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_WARN_EVERY = 10.0


class Job(msgspec.Struct, eq=False):
    """`done` hears the result in commit order. A caller's job has a `future` instead, and may be refused."""

    work: Callable[[Transaction], Awaitable[Any]]
    ids: Iterable[str] = ()
    done: Callable[[Any, Changes], None] | None = None
    future: asyncio.Future[Any] | None = None
    failures: int = 0


class Committer:
    def __init__(
        self, database: Database, environment: Environment, on_commit: Callable[[Changes, float], None]
    ) -> None:
        self.database = database
        self.room: Callable[[], Room | None] = lambda: None
        self._environment = environment
        self._on_commit = on_commit
        # Two queues, so that a burst of starts cannot hold up the runs that are under way.
        self._workers_jobs: deque[Job] = deque()
        self._callers_jobs: deque[Job] = deque()
        self._batch: list[Job] = []
        self._put_off: dict[Job, asyncio.TimerHandle] = {}
        self._reads = 0
        self._wakeup: asyncio.Future[None] | None = None
        self._closed: StorageError | None = None
        self._warned_at = -_WARN_EVERY

    @property
    def backlog(self) -> int:
        return len(self._workers_jobs)

    @property
    def awaits_database(self) -> bool:
        return bool(self._batch or self._reads)

    @property
    def idle(self) -> bool:
        return not (self._workers_jobs or self._callers_jobs or self._batch or self._put_off or self._reads)

    def submit(self, job: Job) -> None:
        (self._workers_jobs if job.future is None else self._callers_jobs).append(job)
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    async def write(self, work: Callable[[Transaction], Awaitable[T]], *ids: str) -> T:
        """Return once `work` is durable. Waits out passing faults."""
        self.check_open()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.submit(Job(work, ids, future=future))
        return await future

    async def read(self, work: Callable[Concatenate[Sql, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.patiently(partial(self.database.read, lambda sql: work(sql, *args, **kwargs)))  # type: ignore[arg-type, return-value, no-any-return]

    async def read_snapshot(self, work: Work[T]) -> T:
        """Like `read`, but all of its queries see the same state."""
        return await self.patiently(partial(self.database.read, work, snapshot=True))

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        pause = _FIRST_PAUSE
        self._reads += 1
        try:
            while True:
                self.check_open()
                try:
                    return await attempt()
                except Unavailable as fault:
                    pause = await self._wait_out(fault, pause)
        finally:
            self._reads -= 1
            self._environment.stir()

    def check_open(self) -> None:
        if self._closed is not None:
            raise copy.copy(self._closed)

    def withdraw_workers_jobs(self) -> None:
        for job in (*self._workers_jobs, *self._batch, *self._put_off):
            job.done = None
        self._workers_jobs.clear()

    def close(self, reason: StorageError) -> None:
        self._closed = self._closed or reason
        for job in (*self._batch, *self._callers_jobs):
            if job.future is not None and not job.future.done():
                job.future.set_exception(StorageError(f"{reason}; this call may or may not have taken effect"))
        for timer in self._put_off.values():
            timer.cancel()

    async def run(self) -> None:
        while True:
            if not self._workers_jobs and not self._callers_jobs:
                self._environment.stir()
                self._wakeup = asyncio.get_running_loop().create_future()
                await self._wakeup
                self._wakeup = None
            for queue, most in ((self._workers_jobs, _WORKERS_BATCH), (self._callers_jobs, _CALLERS_BATCH)):
                while queue and most:
                    self._batch.append(queue.popleft())
                    most -= 1
            await self._commit(self._batch)
            self._batch = []

    async def _commit(self, jobs: list[Job]) -> None:
        pause = _FIRST_PAUSE
        while jobs := [job for job in jobs if job.done or (job.future and not job.future.done())]:
            began = time.perf_counter()
            try:
                results, changes = await self.database.transact(partial(self._apply, jobs, self.room()))
            except Unavailable as fault:
                pause = await self._wait_out(fault, pause)
                continue
            except StorageError:
                raise
            except Exception as error:
                await self._isolate(jobs, error)
                return
            for job, result in zip(jobs, results, strict=True):
                if job.done is not None:
                    job.done(result, changes)
                elif job.future is not None and not job.future.done():
                    (job.future.set_exception if isinstance(result, Error) else job.future.set_result)(result)
            self._on_commit(changes, began)
            return

    async def _apply(self, jobs: list[Job], room: Room | None, sql: Sql) -> tuple[list[Any], Changes]:
        tx = Transaction(sql, self._environment.now(), room)
        tx.keeps_replaced = self._environment.keeps_replaced_histories
        await tx.prefetch({id for job in jobs for id in job.ids})
        results = []
        for job in jobs:
            try:
                results.append(await job.work(tx))
            except Error as refusal:
                if job.future is None:
                    raise
                results.append(refusal.with_traceback(None))
        await claims.settle(tx)
        return results, tx.changes

    async def _isolate(self, jobs: list[Job], error: Exception) -> None:
        """Find the job that fails, so that it does not take the others with it."""
        if len(jobs) > 1:
            await self._commit(jobs[: len(jobs) // 2])
            await self._commit(jobs[len(jobs) // 2 :])
            return
        (job,) = jobs
        if job.future is None:
            self._warn(f"{error!r}, writing {', '.join(map(repr, list(job.ids)[:1])) or 'engine state'}")
            job.failures += 1
            pause = min(_FIRST_PAUSE * 2 ** min(job.failures, 10), _LONGEST_PAUSE)
            self._put_off[job] = asyncio.get_running_loop().call_later(pause, self._try_again, job)
        elif not job.future.done():
            job.future.set_exception(StorageError(f"{self.database.label} refused the write: {error!r}"))

    def _try_again(self, job: Job) -> None:
        del self._put_off[job]
        self.submit(job)

    async def _wait_out(self, fault: Unavailable, pause: float) -> float:
        if pause >= _LONGEST_PAUSE / 4:
            self._warn(str(fault))
        await asyncio.sleep(pause if fault.args else 0)
        return min(pause * 2, _LONGEST_PAUSE)

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at >= _WARN_EVERY:
            self._warned_at = time.monotonic()
            log.warning("waiting for %s, and trying again: %s", self.database.label, problem)
