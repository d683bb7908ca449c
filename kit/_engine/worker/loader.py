"""Reads the journals and inboxes of runs that have been claimed."""

import asyncio
from collections import deque
from collections.abc import Callable

from anyio.abc import TaskGroup

from ..._model.errors import StorageError
from ..._replay.script import Script
from ..._store import reads
from ..._store.rows import InboxItem
from ..._store.seam import Sql
from ..base.committer import Committer
from ..base.environment import Environment
from .executor import Runs
from .orders import Load
from .run_machine import RunMachine

_Request = tuple[RunMachine, Load]
_Answer = tuple[Script, list[InboxItem]] | reads.Damaged
_READ_TOGETHER = 16
_SMALL = 16 * 1024


class Loader:
    def __init__(self, runs: Runs, committer: Committer, environment: Environment, after: Callable[[], None]) -> None:
        self.count = 0
        """The loads that have not been answered."""
        self._runs = runs
        self._committer = committer
        self._environment = environment
        self._after = after
        self._requests: deque[_Request] = deque()
        self._requested = asyncio.Event()

    def load(self, run: RunMachine, order: Load) -> None:
        """Orders come from loop callbacks, and with sniffio installed anyio can start a task only from a task."""
        self.count += 1
        self._requests.append((run, order))
        self._requested.set()

    async def run(self, tasks: TaskGroup) -> None:
        """Small runs share a trip to the database, which costs more than reading one of them."""
        while await self._requested.wait():
            self._requested.clear()
            small = [it for it in self._requests if it[0].row.size <= _SMALL]
            for start in range(0, len(small), _READ_TOGETHER):
                tasks.start_soon(self._answer, small[start : start + _READ_TOGETHER])
            for request in self._requests:
                if request[0].row.size > _SMALL:
                    tasks.start_soon(self._answer, [request])
            self._requests.clear()

    async def _answer(self, requests: list[_Request]) -> None:
        async def read(sql: Sql) -> list[_Answer]:
            return [await _read(sql, run.row.pk, load) for run, load in requests]

        try:
            answers, now = await self._committer.read(read), self._environment.now()
            for (run, load), answer in zip(requests, answers, strict=True):
                if isinstance(answer, reads.Damaged):
                    self._runs.tell(run, run.block, str(answer), now)
                else:
                    self._runs.tell(run, run.loaded, load, *answer, now)
        except StorageError:
            raise
        except Exception as error:
            for run, _ in requests:
                self._runs.give_up(run, error)
        finally:
            self.count -= len(requests)
            self._after()


async def _read(sql: Sql, pk: int, load: Load) -> _Answer:
    after, up_to = load.inbox_after, load.inbox_up_to
    try:
        journal = [] if load.first_turn is None else await reads.turns(sql, pk, load.first_turn)
        return Script(journal, load.first_turn or 0), await reads.inbox(sql, pk, after, up_to) if after < up_to else []
    except reads.Damaged as damage:
        return damage
