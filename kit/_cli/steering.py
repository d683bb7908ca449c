"""Commands that start, signal and repair runs."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Any

import typer

from .._engine.client.info import RunReport
from .._engine.client.run import Run
from .._model.effects import StartOptions
from .._model.errors import RunClosed, RunNotFound, StorageError, UsageError
from .._model.records import HALTED, Status
from .._operator import admin
from .._operator.operations import APPLIES_TO, DONE, Repair, outcome
from .._operator.text import counted
from . import terminal
from .options import (
    AsJson,
    Create,
    Database,
    OfParent,
    OfWorkflow,
    RunId,
    Statuses,
    Yes,
    duration_option,
    json_argument,
    read_json,
)
from .terminal import Exit

OneOrMany = Annotated[str | None, typer.Argument(metavar="ID", help="The run's id; or give a filter instead.")]
NewId = Annotated[str | None, typer.Option("--id", metavar="ID", help="The new run's id.")]
_REPAIRS_AT_ONCE = 100


def start(
    workflow: Annotated[str, typer.Argument(metavar="WORKFLOW", help="The workflow's name.")],
    db: Database,
    arguments: Annotated[str, json_argument("An object of its arguments, by name")] = "{}",
    id: NewId = None,
    restart: Annotated[bool, typer.Option("--restart", help="Replace a closed run that has this id.")] = False,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the one that the workflow names.")
    ] = None,
    queue_key: Annotated[str | None, typer.Option(metavar="KEY", help="The key for the queue's per_key limit.")] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    delay: Annotated[timedelta | None, duration_option("Start it this much later.")] = None,
    timeout: Annotated[timedelta | None, duration_option("Cancel it if it takes longer.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for its result, and print that.")] = False,
    create: Create = False,
    as_json: AsJson = False,
) -> None:
    """Start a run and print its id. An engine that serves the workflow runs it."""
    options = StartOptions.checked("restart" if restart else "join", timeout, queue, queue_key, priority, delay)
    given = read_json(arguments)

    async def begin() -> None:
        async with admin.client(db, create) as engine:
            run = await admin.start_untyped(engine, workflow, given, id, options)
            info = await run.info()
            if not wait:
                terminal.report(as_json, info, run.id)
            if not as_json:
                terminal.note(f"{run.id} is {info.status}" + (f": {info.waiting_on}" if info.waiting_on else ""))
            if wait:
                await _print_result(run, as_json)

    asyncio.run(begin())


def send(
    id: RunId,
    signal: Annotated[str, typer.Argument(metavar="SIGNAL", help="The signal's name.")],
    db: Database,
    value: Annotated[str, json_argument("Its value")] = "null",
    key: Annotated[str | None, typer.Option(help="An idempotency key: a repeat of it is dropped.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a signal. If its value has the wrong type, the run sets it aside and goes on waiting."""
    given = read_json(value)

    async def deliver() -> bool:
        async with admin.client(db) as engine:
            return await admin.send_untyped(await engine.get(id), signal, given, key)

    sent = asyncio.run(deliver())
    words = f"Sent {signal} to {id}." if sent else f"Dropped: {id} has already had a {signal} with the key {key}."
    terminal.report(as_json, {"id": id, "signal": signal, "repeat": not sent}, words)


def cancel(
    db: Database,
    id: OneOrMany = None,
    status: Statuses = None,
    workflow: OfWorkflow = None,
    parent: OfParent = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Cancel a run, or every open run that matches a filter. Its clean-up runs."""
    _repair_one_or_many("cancel", db, id, status, workflow, parent, yes, as_json)


async def terminate(id: RunId, db: Database, as_json: AsJson = False) -> None:
    """Close a run now. No more of its code runs, not even its clean-up."""
    await _repair_one("terminate", db, id, as_json)


async def pause(id: RunId, db: Database, as_json: AsJson = False) -> None:
    """Let a run start nothing more until it is resumed."""
    await _repair_one("pause", db, id, as_json)


def resume(
    db: Database,
    id: OneOrMany = None,
    status: Statuses = None,
    workflow: OfWorkflow = None,
    parent: OfParent = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Continue a paused, blocked or failed run, or every one that matches a filter."""
    _repair_one_or_many("resume", db, id, status, workflow, parent, yes, as_json)


async def fork(
    source: RunId,
    at: Annotated[int, typer.Option(min=0, metavar="SEQ", help="The first checkpoint to do again.")],
    db: Database,
    id: NewId = None,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a copy of a run's history before a checkpoint, and print its id."""
    async with admin.client(db) as engine:
        run = await (await engine.get(source)).fork(at, id)
        terminal.report(as_json, await run.info(), run.id)


async def _print_result(run: Run[Any], as_json: bool) -> None:
    try:
        result = await run.result()
    except Exception as error:  # The workflow's own exception can be of any class, so the status decides.
        info = await run.info()
        if isinstance(error, StorageError) and not info.status.closed:
            raise
        if as_json:
            terminal.print_json({"run": info, "result": None})
        terminal.complain(f"run {run.id!r} is {info.status}" + (f": {info.error}" if info.error else ""))
        raise typer.Exit(Exit.NO) from None
    terminal.print_json({"run": await run.info(), "result": result} if as_json else result)


async def _repair_one(repair: Repair, db: str, id: str, as_json: bool) -> None:
    async with admin.client(db) as engine:
        run = await engine.get(id)
        before = await run.info()
        await getattr(run, repair)()
        terminal.report(as_json, await run.info(), outcome(repair, before.status, id))


def _repair_one_or_many(
    repair: Repair,
    db: str,
    id: str | None,
    statuses: list[Status] | None,
    workflow: str | None,
    parent: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    filtered = bool(statuses) or workflow is not None or parent is not None
    if filtered == (id is not None):
        raise UsageError(f"{repair} takes either a run's id, or a filter: --status, --workflow or --parent")
    if id is not None:
        asyncio.run(_repair_one(repair, db, id, as_json))
        return
    if wrong := [it for it in statuses or () if it not in APPLIES_TO[repair]]:
        raise UsageError(f"{repair} does not apply to {wrong[0]} runs; choose from {', '.join(APPLIES_TO[repair])}")
    runs = asyncio.run(_matching(db, list(dict.fromkeys(statuses or APPLIES_TO[repair])), workflow, parent))
    if runs and not yes:
        for (status, name), count in Counter((it.status, it.workflow) for it in runs).most_common():
            terminal.note(f"{count:>7,} {status}  {name}")
        terminal.confirm(f"{repair.capitalize()} {counted(len(runs), 'run')}?")
    refused = asyncio.run(_repair_each(repair, db, [it.id for it in runs]))
    done = [it.id for it in runs if it.id not in refused]
    for reason in refused.values():
        terminal.complain(reason)
    sentence = f"{DONE[repair]} {counted(len(done), 'run')}." if runs else "No runs match."
    terminal.report(as_json, {"done": done, "refused": refused}, sentence)
    if repair == "cancel" and (halted := sum(it.status in HALTED for it in runs)):
        terminal.note(f"Paused or blocked: {counted(halted, 'run')}. Any clean-up of theirs waits for `kit resume`.")
    if refused:
        raise typer.Exit(Exit.NO)


async def _matching(db: str, statuses: Sequence[Status], workflow: str | None, parent: str | None) -> list[RunReport]:
    async with admin.client(db) as engine:
        return await admin.every_run(engine, statuses, workflow, parent)


async def _repair_each(repair: Repair, db: str, ids: list[str]) -> dict[str, str]:
    """Returns the runs that refused, each with its reason."""
    refused: dict[str, str] = {}

    async def attempt(id: str) -> None:
        try:
            await getattr(await engine.get(id), repair)()
        except (RunNotFound, RunClosed, UsageError) as error:
            refused[id] = str(error)

    async with admin.client(db) as engine:
        for first in range(0, len(ids), _REPAIRS_AT_ONCE):
            await asyncio.gather(*map(attempt, ids[first : first + _REPAIRS_AT_ONCE]))
    return refused
