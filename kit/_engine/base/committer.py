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
from ..._store.seam import Database, Exhausted, Refused, Sql, Unavailable, Work
from ..._store.transaction import Changes, Transaction
from .environment import Environment

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("kit")

_WORKERS_BATCH, _CALLERS_BATCH = 128, 64
"""More would be faster, but the results reach the host's loop all at once."""
_RIDERS_BATCH = 256
_BATCH_BYTES = 8 * 1024 * 1024
"""For each queue of jobs. Sharing a sync gains nothing beyond this, and the drivers copy what they write."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_WARN_EVERY = 10.0


class Job(msgspec.Struct, eq=False, gc=False):
    """`done` hears the result in commit order. A caller's job has a `future` instead, and may be refused."""

    work: Callable[[Transaction], Awaitable[Any]]
    ids: Iterable[str] = ()
    done: Callable[[Any, Changes], None] | None = None
    future: asyncio.Future[Any] | None = None
    size: int = 0
    """About how many bytes it writes."""
    on_fault: Callable[[Exception], None] | None = None
    """Is called instead of `done` if the work meets a fault in kit. Without it, such a fault fails the engine."""
    urgent: bool = False
    """It commits before any backlog, and apart from it, so that a slow batch does not slow it further."""
    failures: int = 0

    @property
    def wanted(self) -> bool:
        return self.done is not None or (self.future is not None and not self.future.done())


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
        self._urgent_jobs: deque[Job] = deque()
        self._riders: deque[Job] = deque()
        self._shares = (
            (self._workers_jobs, _WORKERS_BATCH),
            (self._callers_jobs, _CALLERS_BATCH),
            (self._riders, _RIDERS_BATCH),
        )
        self._batch: list[Job] = []
        # Jobs that the database did not take even alone. They are tried one at a time, and share one timer, so that
        # however many there are, the other jobs have the database for most of the time.
        self._put_off: list[Job] = []
        self._retry_timer: asyncio.TimerHandle | None = None
        self._retry_is_due = False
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
        return not (self._has_jobs or self._batch or self._put_off or self._reads)

    @property
    def _has_jobs(self) -> bool:
        return bool(self._workers_jobs or self._callers_jobs or self._urgent_jobs)

    def submit(self, job: Job) -> None:
        self._queue_of(job).append(job)
        if self._wakeup is not None:
            self._wake()

    def submit_rider(self, work: Callable[[Transaction], Awaitable[None]]) -> None:
        """Let work that is not worth a sync ride in a later transaction. If the engine closes first, it is lost."""
        self._riders.append(Job(work, done=lambda *_: None))

    async def write(
        self, work: Callable[[Transaction], Awaitable[T]], *ids: str, size: int = 0, urgent: bool = False
    ) -> T:
        """Return once `work` is durable. Waits out passing faults."""
        self.check_open()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.submit(Job(work, ids, future=future, size=size, urgent=urgent))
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
        for job in (*self._workers_jobs, *self._urgent_jobs, *self._batch, *self._put_off):
            job.done = None
        self._workers_jobs.clear()

    def close(self, reason: StorageError) -> None:
        self._closed = self._closed or reason
        for job in (*self._batch, *self._callers_jobs, *self._urgent_jobs, *self._put_off):
            if job.future is not None and not job.future.done():
                job.future.set_exception(StorageError(f"{reason}; this call may or may not have taken effect"))
        if self._retry_timer is not None:
            self._retry_timer.cancel()

    async def run(self) -> None:
        while True:
            if not (self._has_jobs or self._retry_is_due):
                self._environment.stir()
                self._wakeup = asyncio.get_running_loop().create_future()
                await self._wakeup
                self._wakeup = None
            if self._retry_is_due:
                await self._retry()
            if self._urgent_jobs:
                self._take(self._urgent_jobs, _WORKERS_BATCH)
                await self._commit_batch()
            if self._workers_jobs or self._callers_jobs:
                for queue, most in self._shares:
                    if queue:
                        self._take(queue, most)
                await self._commit_batch()
            if self._put_off and self._retry_timer is None:
                self._plan_retry(_FIRST_PAUSE)

    def _queue_of(self, job: Job) -> deque[Job]:
        if job.urgent:
            return self._urgent_jobs
        return self._workers_jobs if job.future is None else self._callers_jobs

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def _take(self, queue: deque[Job], most: int) -> None:
        """Move jobs from the head of the queue to the batch. The first is taken whatever its size."""
        size = 0
        for taken in range(min(most, len(queue))):
            size += queue[0].size
            if taken and size > _BATCH_BYTES:
                break
            self._batch.append(queue.popleft())

    async def _commit_batch(self) -> None:
        await self._commit(self._batch)
        self._batch = []

    async def _commit(self, jobs: list[Job]) -> None:
        pause = _FIRST_PAUSE
        while jobs := [job for job in jobs if job.done is not None or job.wanted]:
            began = time.perf_counter()
            try:
                results, changes = await self.database.transact(partial(self._apply, jobs, self.room()))
            except StorageError:
                raise
            except Exception as error:
                if isinstance(error, Unavailable) and not isinstance(error, Exhausted):
                    pause = await self._wait_out(error, pause)
                    continue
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
        elif jobs[0].wanted:
            self._handle_failure(jobs[0], error)

    def _handle_failure(self, job: Job, error: Exception) -> None:
        """A caller waits only for room. A worker's job waits out a refusal too, since that must not harm its run."""
        if isinstance(error, Exhausted) or (isinstance(error, Refused) and job.future is None):
            self._warn(f"{error}, writing {next(map(repr, job.ids), 'engine state')}")
            job.failures += 1
            self._put_off.append(job)
        elif job.future is not None:
            job.future.set_exception(self._for_caller(error))
        elif job.on_fault is not None:
            job.on_fault(error)
        else:
            raise error

    def _for_caller(self, error: Exception) -> StorageError:
        if isinstance(error, Refused):
            return StorageError(f"{self.database.label} refused the write: {error}")
        failure = StorageError(f"a fault in kit stopped a write to {self.database.label}: {error!r}")
        failure.__cause__ = error
        return failure

    def _plan_retry(self, pause: float) -> None:
        def ring() -> None:
            self._retry_is_due = True
            self._wake()

        self._retry_timer = asyncio.get_running_loop().call_later(pause, ring)

    async def _retry(self) -> None:
        """Try the likeliest of the jobs that were put off. If it goes through, the others may as well."""
        self._retry_timer, self._retry_is_due = None, False
        self._put_off = [job for job in self._put_off if job.wanted]
        if not self._put_off:
            return
        job = min(self._put_off, key=lambda it: (it.failures, it.size))
        began, place = time.monotonic(), self._put_off.index(job)
        self._batch = [self._put_off.pop(place)]
        await self._commit_batch()
        if job in self._put_off:
            self._put_off.insert(place, self._put_off.pop())  # They rejoin their queues in the order they left.
            pause = min(_FIRST_PAUSE * 2 ** min(sum(it.failures for it in self._put_off), 10), _LONGEST_PAUSE)
            self._plan_retry(max(pause, 3 * (time.monotonic() - began)))
        else:
            for other in reversed(self._put_off):
                self._queue_of(other).appendleft(other)
            self._put_off.clear()

    async def _wait_out(self, fault: Unavailable, pause: float) -> float:
        if pause >= _LONGEST_PAUSE / 4:
            self._warn(str(fault))
        await asyncio.sleep(pause if fault.args else 0)
        return min(pause * 2, _LONGEST_PAUSE)

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at >= _WARN_EVERY:
            self._warned_at = time.monotonic()
            log.warning("waiting for %s, and trying again: %s", self.database.label, problem)
