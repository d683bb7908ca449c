"""`Sandbox`: the real engine and real SQLite on a fake clock."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Self, TypeVar, Unpack

from .._authoring.step_scope import step_scope
from .._authoring.steps import Step
from .._authoring.workflows import Call, Workflow
from .._engine.base.settings import workflows_by_name
from .._engine.client.client import Client
from .._engine.client.history import History
from .._engine.client.run import Run
from .._engine.engine import Engine, StartArguments
from .._model.errors import Error, RunBlocked, RunNotFound, UsageError
from .._model.records import OPEN, Status
from .._model.times import NEVER, Duration, instant, span, to_datetime
from .._replay import stacks
from .._store import reads
from .._store.locations import Location
from . import _mocks
from ._replays import replay, replayed
from ._world import FakeEnvironment

R = TypeVar("R")

START = datetime(2030, 1, 7, 9, tzinfo=UTC)
_QUIET_PASSES = 4
_INPUT_SECONDS = 1.0
"""How long a bare wait gives the test's other tasks to supply time or input."""
_RUNS_DESCRIBED = 5


class Stalled(Error, AssertionError):
    """A run cannot close, or the sandbox cannot come to rest. The message says what each task waits for."""


class Sandbox:
    """Takes `kit.Engine`'s options too. Leaving it replays every run, and fails if one would block.

    One call may make `max_commits` commits, and wait `patience` real seconds for a step, before it
    raises `Stalled`. `seed` fixes run ids, `kit.uuid()` and `kit.random()`.
    """

    def __init__(
        self,
        workflows: Iterable[object] = (),
        mocks: Mapping[Any, Callable[..., Any]] | None = None,
        now: datetime = START,
        *,
        database: Location | None = None,
        seed: int = 0,
        wait_for_steps: bool = True,
        max_commits: int = 100_000,
        patience: float = 30,
        **engine_options: Any,
    ) -> None:
        self._environment = FakeEnvironment(instant(now, "now"), str(seed), database is None, self._wait_for_run)
        self._workflows = workflows_by_name(workflows)
        self._mocked_children: dict[Workflow[..., Any], Step] = {}
        for target, mock in (mocks or {}).items():
            self._mock(_mocks.definition_of(target), mock)
        self._wait_for_steps = wait_for_steps
        self._max_commits = max_commits
        self._patience = patience
        self._moving = asyncio.Lock()
        engine_options.setdefault("grace", 0)
        self.engine = Engine(database or ":memory:", self._workflows.values(), **engine_options)
        self.engine._new_environment = lambda: self._environment

    async def __aenter__(self) -> Self:
        await self.engine.__aenter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                await self._rest(wait_for_steps=False, commits=self._commits + 50, give_up=True)
                await self._replay_all()
        finally:
            await self.engine.__aexit__(kind, error, trace)

    @property
    def now(self) -> datetime:
        return to_datetime(self._environment.time)

    async def start(
        self,
        call: Call[R],
        id: str | None = None,
        *,
        wait_for_steps: bool | None = None,
        **options: Unpack[StartArguments],
    ) -> Run[R]:
        """`engine.start`, then `settle`."""
        run = await self.engine.start(call, id, **options)
        await self.settle(wait_for_steps)
        return run

    async def settle(self, wait_for_steps: bool | None = None) -> None:
        """Return when nothing can move without time or input."""
        await self._rest(wait_for_steps, self._commits + self._max_commits)

    async def advance(self, duration: Duration, wait_for_steps: bool | None = None) -> None:
        """Move time forward, stopping at each timer on the way."""
        if (length := span(duration)) < 0:
            raise UsageError(f"time only moves forward, not by {duration!r}")
        async with self._moving:
            until, commits = (min(self._environment.time + length, NEVER - 1), self._commits + self._max_commits)
            await self._rest(wait_for_steps, commits)
            while self._jump(until):
                await self._rest(wait_for_steps, commits)
            self._environment.time = until

    async def finish(self, run: Run[R]) -> R:
        """Skip time until the run closes, then give its result."""
        if not isinstance(run, Run):
            raise UsageError(f"finish() takes what start() returned, not {run!r}; for a call, use box.run()")
        tracker, commits = self._client.notifier.track(run.id), self._commits + self._max_commits
        seen = -1

        async def is_over() -> bool:
            nonlocal seen
            if seen == tracker.changes:
                return False
            seen = tracker.changes
            row = tracker.row or await self._client.committer.read(reads.run, run.id)
            return row.closed_at is not None or row.status is Status.BLOCKED

        async with self._moving:
            await self._rest(None, commits)
            while not await is_over():
                if self._jump(NEVER - 1):
                    await self._rest(None, commits, run.id)
                elif any(self._busy_steps()):
                    await self._rest(True, commits, run.id)
                else:
                    raise await self._stalled(f"run {run.id!r} can never close by itself", run.id)
        return await run.result()

    async def run(self, call: Call[R], id: str | None = None, **options: Unpack[StartArguments]) -> R:
        """Start the run and `finish` it."""
        return await self.finish(await self.engine.start(call, id, **options))

    async def crash(self, downtime: Duration = 0) -> None:
        """Lose all memory, steps in flight included, then open a new engine on the same data after `downtime`."""
        self._environment.controls.crash(restart=True)
        self._environment.time += max(0, span(downtime, "downtime"))
        await self._rest(False, self._commits + self._max_commits)
        self._environment.ring()

    def calls(self, step: Callable[..., Any]) -> list[dict[str, Any]]:
        """The arguments of each execution of a step, or of a mocked child. Replays do not count."""
        definition = _mocks.definition_of(step)
        if isinstance(definition, Workflow):
            if definition not in self._mocked_children:
                raise UsageError(
                    f"calls() needs the workflow {definition.name!r} to be mocked; for real runs, use engine.list()"
                )
            definition = self._mocked_children[definition]
        return list(self._environment.calls[definition])

    def _mock(self, target: Step | Workflow[..., Any], mock: object) -> None:
        if isinstance(target, Workflow):
            self._workflows[target.name], self._mocked_children[target] = _mocks.as_step(target)
            target = self._mocked_children[target]
        self._environment.mocks[target] = _mocks.adapted(target, mock)

    @property
    def _commits(self) -> int:
        return self._environment.commits

    @property
    def _client(self) -> Client:
        return self.engine._open("the sandbox")

    def _jump(self, until: int) -> bool:
        when = self._environment.next_alarm()
        if when is None or when > until:
            return False
        self._environment.time = max(self._environment.time, when)
        self._environment.ring()
        return True

    def _busy_steps(self) -> Iterable[Any]:
        caller: object = step_scope.get()
        return (it for it in self._environment.controls.running_steps() if not it.sleepers and it is not caller)

    def _at_rest(self, wait_for_steps: bool) -> bool:
        return self._environment.controls.is_at_rest and not (wait_for_steps and any(self._busy_steps()))

    async def _rest(
        self, wait_for_steps: bool | None, commits: int, run_id: str | None = None, give_up: bool = False
    ) -> None:
        wait_for_steps = self._wait_for_steps if wait_for_steps is None else wait_for_steps
        stirred, passes = self._environment.stirred, 0
        # A wake-up takes a few passes of the loop to reach whoever it is for.
        while passes < _QUIET_PASSES:
            if self._commits > commits:
                if give_up:
                    return
                raise await self._too_busy(run_id)
            if self._at_rest(wait_for_steps):
                passes += 1
                await asyncio.sleep(0)
                continue
            passes = 0
            stirred.clear()
            if not await _happens(stirred, self._patience):
                steps = [f"{it.step.name}, at {stacks.suspended_line(it.task.get_coro())}" for it in self._busy_steps()]
                raise Stalled(
                    f"nothing has moved for {self._patience:g} real seconds (patience=), in step {'; '.join(steps)}. "
                    "Mock it, make it wait with kit.sleep(), or pass wait_for_steps=False."
                )

    async def _wait_for_run(self, run_id: str, changed: asyncio.Future[None]) -> None:
        """A wait that does not move time, such as a bare `run.result()`."""
        seen, quiet_since, commits = None, time.monotonic(), self._commits + self._max_commits
        while not (await asyncio.wait([changed], timeout=_INPUT_SECONDS / 4))[0]:
            state = self._commits, self._environment.time
            busy = not self._at_rest(True)
            if self._commits > commits:
                raise await self._too_busy(run_id)
            if state != seen:
                seen, quiet_since = state, time.monotonic()
            elif time.monotonic() - quiet_since > (self._patience if busy else _INPUT_SECONDS * 0.7):
                raise await self._stalled(f"run {run_id!r} cannot move; box.finish(run) would skip time for it", run_id)

    async def _too_busy(self, run_id: str | None) -> Stalled:
        return await self._stalled(f"still busy after {self._max_commits:,} commits (max_commits=)", run_id)

    async def _stalled(self, headline: str, run_id: str | None) -> Stalled:
        lines = [headline]
        open_runs = await self.engine.list(OPEN, limit=_RUNS_DESCRIBED)
        for id in dict.fromkeys([*([run_id] if run_id else []), *(info.id for info in open_runs)]):
            run = await self.engine.get(id)
            info = await run.info()
            lines.append(f"  {id!r} is {info.status}: {info.error or info.waiting_on or 'executing'}")
            if info.status is not Status.BLOCKED and info.workflow in self._workflows:
                async with replayed(await run.history(), self._workflows) as execution:
                    lines += [f"    at {line}" for line in execution.lines()[:10]]
        return Stalled("\n".join(lines))

    async def _replay_all(self) -> None:
        for run_id, turns in self._environment.replaced:
            if (history := History(run_id, turns, None)).workflow in self._workflows:
                await self._check(history)
        for run_id in list(self._environment.executed):
            try:
                row, history = await self._client.committer.read(_history, run_id)
            except RunNotFound:
                continue
            if row.status is not Status.BLOCKED and row.workflow in self._workflows:
                await self._check(history)

    async def _check(self, history: History) -> None:
        try:
            await replay(history, self._workflows.values())
        except RunBlocked as error:
            raise NotDeterministic(f"a restart would block this run: {error}") from None


class NotDeterministic(RunBlocked, AssertionError):
    """Both, so that it reads as a failed test and as what would happen in production."""


async def _history(sql: Any, run_id: str) -> tuple[Any, History]:
    row, ending = await reads.run_and_ending(sql, run_id)
    return row, History(run_id, await reads.turns(sql, row.pk), ending)


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return await event.wait()
    except TimeoutError:
        return False
