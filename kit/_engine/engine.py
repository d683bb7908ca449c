"""`kit.Engine`."""

import asyncio
import builtins
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from .._authoring.context import forbid_workflow
from .._authoring.messages import starting_message
from .._authoring.workflows import Call, Workflow, take_call
from .._model import limits
from .._model.calendar import Calendar
from .._model.effects import IfClosed, StartOptions
from .._model.errors import UsageError
from .._model.queues import RunQueue
from .._model.records import Status
from .._model.times import Duration, span
from .._store import reads, schedules
from .._store.databases import database_at
from .._store.locations import Location
from .._store.seam import Durability
from .base.environment import Environment
from .base.settings import Settings
from .client.client import Client
from .client.info import RunInfo, RunReport, ScheduleInfo, public, reports, schedule_info
from .client.run import Run, start_run
from .session import Session

R = TypeVar("R")
_CALLERS_HEAR_FIRST = 0.1


class StartArguments(TypedDict, total=False):
    if_closed: IfClosed
    timeout: Duration | None
    queue: str | None
    queue_key: str | None
    priority: int
    delay: Duration | None
    signal: tuple[Any, ...] | None


class Engine:
    """Runs workflows on a database: a path, `":memory:"` or a `postgresql://` URL.

    Entering it resumes every open run of its `workflows`; with none, it is only a client. Leaving it gives
    running steps `grace` to finish, and never cancels a run. A frozen engine loses its runs after `lease`.

    It executes up to `max_steps` async steps and `max_threads` plain ones at once, for up to `max_runs` runs whose
    histories take up to `max_bytes`. The rest of a backlog waits in the database, where any engine can take it.
    """

    def __init__(
        self,
        database: Location,
        workflows: Iterable[object] = (),
        *,
        resources: Iterable[object] = (),
        queues: Iterable[RunQueue] = (),
        durability: Durability = "full",
        retention: Duration | None = None,
        grace: Duration = 5,
        lease: Duration = 30,
        history_limit: int = limits.HISTORY,
        max_steps: int = 500,
        max_threads: int = 40,
        max_runs: int = 10_000,
        max_bytes: int = 64 * 1024 * 1024,
    ) -> None:
        self._settings = Settings(
            workflows, resources, queues, durability, retention, grace, lease, history_limit,
            max_steps, max_threads, max_runs, max_bytes,
        )  # fmt: skip
        self._new_environment: Callable[[], Environment] = Environment
        self._point_at(database, create=True)
        self._session: Session | None = None
        self._host: asyncio.Task[Any] | None = None
        self._interrupted = False

    async def __aenter__(self) -> Self:
        forbid_workflow("an Engine")
        if self._host is not None:
            raise UsageError("this engine is already open")
        self._host, self._interrupted = asyncio.current_task(), False
        environment = self._new_environment()
        session = Session(self._settings, environment.database(self._new_database), environment)
        session.on_failure = lambda: asyncio.get_running_loop().call_later(_CALLERS_HEAR_FIRST, self._interrupt_host)
        try:
            await session.open()
        except BaseException:
            self._host = None
            raise
        self._session = session
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        host, self._host = self._host, None
        assert self._session is not None
        await self._session.close()
        ours = self._interrupted and host is not None and host.uncancel() == 0
        if self._session.failure is not None and (error is None or ours):
            raise self._session.failure

    async def start(
        self,
        call: Call[R],
        id: str | None = None,
        if_closed: IfClosed = "join",
        *,
        timeout: Duration | None = None,
        queue: str | None = None,
        queue_key: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
        signal: tuple[Any, ...] | None = None,
    ) -> Run[R]:
        """Start a run, durably. The same id with the same call gives the existing run, open or closed."""
        call = take_call(call, "engine.start()")
        client = self._open("engine.start()")
        options = self._routed(call, StartOptions.checked(if_closed, timeout, queue, queue_key, priority, delay))
        return await start_run(client, call.invocation, call.workflow, id, options, starting_message(signal))

    async def run(self, call: Call[R], id: str | None = None, **options: Unpack[StartArguments]) -> R:
        """`start`, then `result`."""
        return await (await self.start(call, id, **options)).result()

    @overload
    async def get(self, id: str, workflow: None = None) -> Run[Any]: ...
    @overload
    async def get(self, id: str, workflow: Workflow[..., R]) -> Run[R]: ...
    async def get(self, id: str, workflow: Workflow[..., Any] | None = None) -> Run[Any]:
        """The run with this id. If its workflow is neither given nor served, its result is plain data."""
        client = self._open("engine.get()")
        row = await client.committer.read(reads.run, limits.check_name("a run's id", id))
        if workflow is not None and _name_of(workflow) not in (row.workflow, row.details.original_workflow):
            raise UsageError(f"run {id!r} is of the workflow {row.workflow}, not {_name_of(workflow)}")
        return Run(client, id, workflow if isinstance(workflow, Workflow) else None)

    async def list(
        self,
        status: Status | str | Iterable[Status | str] | None = None,
        workflow: Workflow[..., Any] | str | None = None,
        parent: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunInfo]:
        """Runs, newest first. For the next page, pass the last one's id as `after`."""
        return [public(it) for it in await self._reports(status, workflow, parent, limit, after)]

    async def schedule(
        self,
        name: str,
        call: Call[Any],
        cron: str | None = None,
        every: Duration | None = None,
        *,
        tz: str | ZoneInfo = "UTC",
        jitter: Duration = 0,
        overlap: schedules.Overlap = "skip",
        catch_up: int = 1,
        queue: str | None = None,
        timeout: Duration | None = None,
    ) -> None:
        """Create or update a schedule, which starts `call` once a tick however many engines there are."""
        call = take_call(call, "engine.schedule()")
        client = self._open("engine.schedule()")
        limits.check_name("a schedule's name, with its runs' time stamp,", f"{name}{'@' * 28}" if name else name)
        limits.check_choice("overlap", overlap, "skip", "buffer", "cancel", "allow")
        limits.require_count("catch_up", catch_up, least=0)
        schedule = schedules.Schedule(
            str(name),
            client.environment.new_seed(None),
            call.invocation,
            self._routed(call, StartOptions.checked(timeout=timeout, queue=queue)),
            Calendar.checked(cron, every, tz, client.environment.now()),
            max(0, span(jitter or 0, "jitter")),
            overlap,
            catch_up,
        )
        await client.committer.write(partial(schedules.put, given=schedule))

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, but not the runs that it started. Returns whether it existed."""
        name = limits.check_name("a schedule's name", name)
        return await self._open("engine.unschedule()").committer.write(partial(schedules.remove, name=name))

    async def schedules(self) -> builtins.list[ScheduleInfo]:
        return [schedule_info(it) for it in await self._open("engine.schedules()").committer.read(schedules.listed)]

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the live SQLite database to a new file."""
        await self._open("engine.backup()").committer.database.backup(os.fspath(path))

    def __repr__(self) -> str:
        return f"<engine on {self._label}>"

    async def _reports(
        self,
        status: Status | str | Iterable[Status | str] | None,
        workflow: Workflow[..., Any] | str | None,
        parent: str | None,
        limit: int,
        after: str | None,
    ) -> builtins.list[RunReport]:
        client = self._open("engine.list()")
        limits.require_count("limit", limit)
        statuses = [status] if isinstance(status, str) else builtins.list(dict.fromkeys(status or ()))
        for given in statuses:
            limits.check_choice("status", given, *(it.value for it in Status))
        name, parent, after = (
            None if text is None else limits.check_name(what, text)
            for what, text in (("workflow", workflow and _name_of(workflow)), ("parent", parent), ("after", after))
        )
        wanted = [Status(it) for it in statuses]
        rows = await client.committer.read_snapshot(lambda sql: reads.listed(sql, wanted, name, parent, limit, after))
        return await reports(rows, client.committer, client.environment.now())

    def _point_at(self, location: Location, create: bool) -> None:
        self._location = location
        self._new_database = partial(database_at, location, self._settings.durability, self._settings.lease, create)
        self._label = self._new_database().label

    def _open(self, what: str) -> Client:
        if self._session is None:
            raise UsageError(f"{what} needs an open engine; write `async with kit.Engine(...) as engine:`")
        self._session.client.check_usable(what)
        return self._session.client

    def _routed(self, call: Call[Any], options: StartOptions) -> StartOptions:
        options = call.with_defaults(options)
        self._settings.check_start(call.workflow, options.queue)
        return options

    def _interrupt_host(self) -> None:
        """As a task group would, so that an idle host does not go on believing in a dead engine."""
        if self._host is not None:
            self._interrupted = self._host.cancel()


def _name_of(workflow: Workflow[..., Any] | str) -> str:
    return workflow.name if isinstance(workflow, Workflow) else workflow
