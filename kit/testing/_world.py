"""The sandbox's stand-ins for the clock and the disk."""

import asyncio
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._authoring.step_scope import step_scope
from .._authoring.steps import Step
from .._engine.base.environment import Cancellable, Controls, Environment
from .._model.records import Turn, derive
from .._model.signatures import is_async
from .._model.values.copies import Given
from .._store.locations import MEMORY
from .._store.seam import Database
from .._store.sqlite import OPTIONS, Sqlite
from .._store.sqlite_sql import Connection
from .._store.transaction import Changes

T = TypeVar("T")


class FakeEnvironment(Environment):
    """Time moves only when the sandbox moves it, and the same scenario draws the same seeds."""

    slice_seconds = math.inf  # Real time must not decide which turns share a commit.
    may_turn_at_once = False
    keeps_replaced_histories = True

    def __init__(
        self, now: int, seed: str, in_memory: bool, wait: Callable[[str, asyncio.Future[None]], Awaitable[None]]
    ) -> None:
        super().__init__()
        self.time = now
        self.stirred = asyncio.Event()
        self.controls: Controls
        self.mocks: dict[Step, Callable[..., Any]] = {}
        self.calls: dict[Step, list[dict[str, Any]]] = defaultdict(list)
        self.commits = 0
        self.executed: dict[str, None] = {}
        self.replaced: list[tuple[str, list[Turn]]] = []
        self.on_attempt: Callable[[Step], None] = lambda _: None
        self.holds_turns: Callable[[], bool] = lambda: False
        self.instrument: Callable[[Database], Database] = lambda database: database
        self._seed = seed
        self._in_memory = in_memory
        self._draws: Counter[str | None] = Counter()
        self._wait = wait

    def database(self, configured: Callable[[], Database]) -> Database:
        return self.instrument(InlineSqlite() if self._in_memory else configured())

    def opening(self, controls: Controls) -> None:
        self.controls = controls

    def committed(self, changes: Changes) -> None:
        self.commits += 1
        self.executed |= {row.id: None for row in changes.rows.values() if row.owner is not None}
        self.replaced += changes.replaced
        self.stir()

    def now(self) -> int:
        return self.time

    def new_seed(self, run_id: str | None) -> str:
        self._draws[run_id] += 1
        return derive(self._seed, f"{run_id}/{self._draws[run_id]}")

    def call_later(self, delay: int, callback: Callable[[], object]) -> Cancellable:
        return self.call_at(self.time + delay, callback)

    def call_for_turns(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
        def when_free() -> None:
            if self.holds_turns():
                loop.call_later(0.0002, when_free)
            else:
                callback()

        super().call_for_turns(loop, when_free)

    def call_unhurriedly(self, callback: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_soon(callback)

    def attempt_begins(self, step: Step, given: Given) -> None:
        given = given.copied()
        named = step.by_name(given.args, given.kwargs)
        every = named if "*" in named else step.signature.defaults | named
        in_order = {name: every[name] for name in step.signature.parameters if name in every} | every
        self.calls[step].append({name: it for name, it in in_order.items() if name != step.receiver})
        self.on_attempt(step)

    def function_of(self, step: Step) -> tuple[Callable[..., Any], bool]:
        mock = self.mocks.get(step)
        return (step.function, step.is_async) if mock is None else (mock, is_async(mock))

    def wait_for_run(self, run_id: str, changed: asyncio.Future[None]) -> Awaitable[None]:
        return (self._wait if step_scope.get() is None else super().wait_for_run)(run_id, changed)

    def stir(self) -> None:
        self.stirred.set()

    def _arm(self) -> None:
        if (when := self.next_alarm()) is not None and when <= self.time:
            asyncio.get_running_loop().call_soon(self.ring, context=self._context)


class InlineSqlite(Sqlite):
    """In-memory SQLite on the loop's own thread, so that a scenario makes the same commits every time."""

    def __init__(self) -> None:
        super().__init__(MEMORY, "full")

    async def open(self, on_change: Callable[[], None]) -> None:
        self._connection: Connection = sqlite3.connect(MEMORY, **OPTIONS)
        self._initialise(self._connection)

    async def close(self) -> None:
        self._connection.close()

    async def _call(self, _: object, function: Callable[[Connection], T]) -> T:
        await asyncio.sleep(0)
        return function(self._connection)
