"""Knows when the database next has work for this engine, and fetches it then."""

from functools import partial
from typing import TYPE_CHECKING

from ..._model.queues import RunQueue
from ..._store import claims, schedules
from ..._store.rows import Gate
from ..._store.seam import Sql
from ..._store.transaction import Changes, Transaction
from ..base.committer import Job
from ..base.environment import Alarm

if TYPE_CHECKING:
    from .worker import Worker

_CLAIM = 64
"""Small, so that the engines of one database share a backlog."""


class Dispatcher:
    def __init__(self, worker: "Worker") -> None:
        self.backlog: set[tuple[str, str]] = set()
        self.starved = False
        """Work is due, but the worker has no room for it."""
        self._worker = worker
        self._workflows = list(worker.workflows)
        self._due: dict[str | None, int] = {}
        """By queue. Schedules are under None."""
        self._in_flight: set[str | None] = set()
        self._alarm: Alarm | None = None
        self._alarm_at: int | None = None

    async def survey(self) -> None:
        """Learn of work that other engines and clients have left."""

        async def read(sql: Sql) -> tuple[dict[str, list[claims.Lane]], int | None]:
            lanes = {queue: await claims.survey(sql, queue, self._workflows) for queue in self._worker.queues}
            return lanes, await schedules.next_due(sql, self._workflows)

        lanes, tick_due = await self._worker.committer.read(read)
        for queue, found in lanes.items():
            self._expect(queue, claims.next_work(found, self._worker.environment.now()).due)
        self._expect(None, tick_due)
        self.dispatch()

    def observe(self, changes: Changes) -> None:
        queues, workflows = self._worker.queues, self._worker.workflows
        for row in changes.rows.values():
            if row.owner is not None or (queue := queues.get(row.queue)) is None:
                continue
            if row.workflow in workflows:
                self._expect(row.queue, changes.now if row.gate == Gate.READY else row.wake_at)
            if queue.concurrency is not None:  # It may have freed a slot.
                self._expect(row.queue, changes.now)
        for queue in queues.values() if changes.deleted else ():  # It may have closed in the same transaction.
            self._expect(queue.name, changes.now if queue.limited else None)
        self._expect(None, changes.schedule_due)
        if self._due:
            self.dispatch()

    def dispatch(self) -> None:
        worker, now = self._worker, self._worker.environment.now()
        self.starved = False
        if worker.stopping:
            return
        for queue in [queue for queue, due in self._due.items() if due <= now and queue not in self._in_flight]:
            if queue is not None and not worker.has_room():
                self.starved = True
                continue
            del self._due[queue]
            self._in_flight.add(queue)
            if queue is None:
                worker.committer.submit(Job(partial(schedules.tick, workflows=self._workflows), done=self._ticked))
            else:
                work = partial(self._claim, worker.queues[queue])
                worker.committer.submit(Job(work, done=partial(self._claimed, queue)))
        self._set_alarm(min((due for due in self._due.values() if due > now), default=None))

    def stop(self) -> None:
        self._set_alarm(None)

    async def _claim(self, queue: RunQueue, tx: Transaction) -> claims.NextWork:
        return await claims.claim(tx, queue, self._workflows, _CLAIM)

    def _claimed(self, queue: str, next_work: claims.NextWork, changes: Changes) -> None:
        self.backlog = {lane for lane in self.backlog if lane[0] != queue} | {(queue, w) for w in next_work.backlog}
        self._expect(queue, next_work.due)
        if next_work.progressed or next_work.due is None or next_work.due > changes.now:
            self._in_flight.discard(queue)
        else:  # Another engine has the rows locked, or this one is full.
            self._worker.environment.call_unhurriedly(partial(self._look_again, queue))

    def _look_again(self, queue: str) -> None:
        self._in_flight.discard(queue)
        self.dispatch()

    def _ticked(self, due: int | None, _: Changes) -> None:
        self._in_flight.discard(None)
        self._expect(None, due)

    def _expect(self, queue: str | None, due: int | None) -> None:
        if due is not None and due < self._due.get(queue, due + 1):
            self._due[queue] = due

    def _set_alarm(self, when: int | None) -> None:
        if when != self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm_at = when
            self._alarm = None if when is None else self._worker.environment.call_at(when, self._rung)

    def _rung(self) -> None:
        self._alarm_at = None
        self.dispatch()
