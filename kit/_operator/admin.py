"""What the command line and the dashboard need beyond the public API. None of it needs the runs' code."""

import copy
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from .._authoring.tools import json_arguments
from .._authoring.workflows import Workflow
from .._engine.client.info import RunReport, live_engines, reports
from .._engine.client.run import Run, start_run
from .._engine.engine import Engine
from .._model import limits
from .._model.effects import Invocation, KeyedMessage, StartOptions
from .._model.errors import PayloadError
from .._model.records import Message, Status
from .._model.times import Duration, span, to_datetime
from .._model.values.codec import json_payload, plain
from .._model.values.fingerprints import Arguments
from .._store import lifecycle, pruning, reads
from .._store.locations import Location
from .._store.rows import RunRow
from .._store.seam import Sql

MOST_COUNTED = 10_000
_PAGE = 2000


class QueueInfo(msgspec.Struct, frozen=True):
    name: str
    engines: int
    running: int
    queued: int


def moved(engine: Engine, database: Location, create: bool) -> Engine:
    """A copy of an unopened engine, on another database."""
    twin = copy.copy(engine)
    twin._point_at(database, create)
    return twin


def client(database: Location, create: bool = False) -> Engine:
    """An engine that runs and prunes nothing. Without `create`, a mistyped path is an error."""
    return moved(Engine(database), database, create)


def client_of(engine: Engine) -> Engine:
    return client(engine._location)


def label(engine: Engine) -> str:
    """Names its database, without a password."""
    return engine._label


def workflows(engine: Engine) -> dict[str, Workflow[..., Any]]:
    return engine._settings.workflows


def now(engine: Engine) -> datetime:
    return to_datetime(engine._open("now").environment.now())


async def report(run: Run[Any]) -> RunReport:
    return await run._report()


async def listed(
    engine: Engine,
    status: Sequence[Status] | Status | str | None = None,
    workflow: str | None = None,
    parent: str | None = None,
    limit: int = 100,
    after: str | None = None,
) -> list[RunReport]:
    return await engine._reports(status, workflow, parent, limit, after)


async def every_run(
    engine: Engine, statuses: Sequence[Status], workflow: str | None = None, parent: str | None = None
) -> list[RunReport]:
    """All that match, oldest first. They are read from one snapshot, so a run that changes status is not missed."""
    for what, name in (("workflow", workflow), ("parent", parent)):
        if name is not None:
            limits.check_name(what, name)

    async def read(sql: Sql) -> list[RunRow]:
        rows: list[RunRow] = []
        while page := await reads.listed(sql, statuses, workflow, parent, _PAGE, rows[-1].id if rows else None):
            rows += page
        return rows[::-1]

    opened = engine._open("every_run")
    rows = await opened.committer.read_snapshot(read)
    return await reports(rows, opened.committer, opened.environment.now())


async def start_untyped(
    engine: Engine, workflow: str, arguments: str | bytes, id: str | None, options: StartOptions
) -> Run[Any]:
    """Start a workflow by name. The engine that takes the run checks the JSON arguments."""
    opened = engine._open("start")
    payloads = json_arguments(arguments, limits.check_name("a workflow's name", workflow))
    _check_size(sum(map(len, payloads.values())))
    fingerprint = Arguments({name: plain(payload) for name, payload in payloads.items()}, {}).fingerprint()
    return await start_run(opened, Invocation(workflow, payloads, fingerprint, None), None, id, options)


async def send_untyped(run: Run[Any], name: str, value: str | bytes, idempotency_key: str | None = None) -> bool:
    """Send JSON as a signal, which the run sets aside if it does not fit. Returns False for a repeated key."""
    _check_size(len(value))
    try:
        text = bytes(msgspec.json.decode(value, type=msgspec.Raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PayloadError(f'the value must be JSON, such as {{"ok": true}} or "text" in quotes: {error}') from None
    key = None if idempotency_key is None else limits.check_name("an idempotency key", idempotency_key)
    keyed = KeyedMessage(Message(limits.check_name("a signal's name", name), json_payload(text), ""), key)
    return await run._write("send", partial(lifecycle.send, keyed=keyed))


def _check_size(size: int) -> None:
    if size > limits.PAYLOAD_BYTES:
        raise PayloadError(f"the JSON takes {size:,} bytes, over the limit of {limits.PAYLOAD_BYTES:,}")


async def counts(engine: Engine, workflow: str | None = None) -> dict[Status, int]:
    """The number of runs with each status. Counting stops at `MOST_COUNTED`, so that it is quick at any size."""
    return await engine._open("counts").committer.read(reads.counts, workflow, MOST_COUNTED)


async def queues(engine: Engine) -> list[QueueInfo]:
    committer = engine._open("queues").committer
    live = await live_engines(committer)
    loads = await committer.read(reads.queue_loads, sorted({name for it in live for name in it.queues}))
    return [QueueInfo(name, sum(name in it.queues for it in live), *load) for name, load in sorted(loads.items())]


async def prune(engine: Engine, older_than: Duration) -> int:
    """Delete the runs that closed over `older_than` ago, as retention would. Returns how many."""
    opened = engine._open("prune")
    closed_by, total = opened.environment.now() - span(older_than, "older_than"), 0
    while True:
        pruned = await opened.committer.write(partial(pruning.prune, closed_by=closed_by))
        total += pruned.deleted
        if not pruned.more:
            return total
