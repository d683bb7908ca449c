"""Knows when the database next has work for this engine, and fetches it then."""

from collections.abc import Callable
from functools import partial

from ..._store import claims, schedules
from ..._store.rows import Gate, Lane
from ..._store.seam import Sql
from ..._store.transaction import Changes
from ..base.committer import Committer, Job
from ..base.environment import Alarm, Environment
from ..base.settings import Settings

_CLAIM = 64
"""Small, so that the engines of one database share a backlog."""


class Dispatcher:
    def __init__(
        self, settings: Settings, committer: Committer, environment: Environment, keeps_up: Callable[[], bool]
    ) -> None:
        self.backlog: frozenset[Lane] = frozenset()
        self._queues = settings.queues
        self._workflows = dict.fromkeys(settings.workflows)
        self._committer = committer
        self._environment = environment
        self._keeps_up = keeps_up
        self._due: dict[str | None, int] = {}
        """By queue. Schedules are under None."""
        self._in_flight: set[str | None] = set()
        self._short_of_room: set[str] = set()
        """The queues that have work left for when the engine has more room."""
        self._openings = 0
        """How often room has opened, to tell whether it did during a claim."""
        self._alarm: Alarm | None = None
        self._alarm_at: int | None = None
        self._stopped = False

    async def survey(self) -> None:
        """Learn of work that other engines and clients have left."""
        workflows = list(self._workflows)

        async def read(sql: Sql) -> tuple[dict[str, int | None], int | None]:
            queues = await claims.when_due(sql, self._queues, workflows, self._environment.now())
            return queues, await schedules.next_due(sql, workflows)

        queues, tick_due = await self._committer.read(read)
        for queue, due in (*queues.items(), (None, tick_due)):
            self._expect(queue, due)
        self.dispatch()

    def observe(self, changes: Changes) -> None:
        for row in changes.rows.values():
            if row.owner is not None or (queue := self._queues.get(row.queue)) is None:
                continue
            if row.workflow in self._workflows:
                self._expect(row.queue, changes.now if row.gate == Gate.READY else row.wake_at)
            if queue.concurrency is not None:  # It may have freed a slot.
                self._expect(row.queue, changes.now)
        for queue in self._queues.values() if changes.deleted else ():  # It may have closed in the same transaction.
            self._expect(queue.name, changes.now if queue.limited else None)
        self._expect(None, changes.schedule_due)
        self.dispatch()

    def room_opened(self) -> None:
        """Claims follow at the next `dispatch`."""
        self._openings += 1
        while self._short_of_room:
            self._expect(self._short_of_room.pop(), 0)

    def dispatch(self) -> None:
        if self._stopped or not self._due:
            return
        now = self._environment.now()
        for queue in [queue for queue, due in self._due.items() if due <= now and queue not in self._in_flight]:
            if queue is None:
                job = Job(partial(schedules.tick, workflows=list(self._workflows)), done=self._ticked)
            elif self._keeps_up():
                work = partial(claims.claim, queue=self._queues[queue], workflows=list(self._workflows), most=_CLAIM)
                job = Job(work, done=partial(self._claimed, queue, self._openings))
            else:
                continue
            del self._due[queue]
            self._in_flight.add(queue)
            self._committer.submit(job)
        self._set_alarm(min((due for due in self._due.values() if due > now), default=None))

    def stop(self) -> None:
        self._stopped = True
        self._set_alarm(None)

    def _claimed(self, queue: str, openings: int, result: claims.Claimed, changes: Changes) -> None:
        others = [lane for lane in self.backlog if lane[0] != queue]
        self.backlog = frozenset([*others, *((queue, workflow) for workflow in result.backlog)])
        self._expect(queue, result.due)
        if result.short_of_room:
            self._short_of_room.add(queue)
            if openings != self._openings:
                self.room_opened()
        if result.progressed or result.due is None or result.due > changes.now:
            self._in_flight.discard(queue)
        else:  # Another engine has the rows locked.
            self._environment.call_unhurriedly(partial(self._look_again, queue))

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
            self._alarm = None if when is None else self._environment.call_at(when, self._rung)

    def _rung(self) -> None:
        self._alarm_at = None
        self.dispatch()
