"""Commands that only look."""

import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from .._engine.client.history import Checkpoint, History
from .._engine.client.info import RunReport
from .._model.errors import UsageError
from .._model.records import Status
from .._operator import admin
from .._operator.operations import MESSAGES, age, ending, is_error, remarks, rhythm, waiting_for
from .._operator.text import Excerpt, duration, excerpt, relative, stamp, value_text
from . import terminal
from .options import AsJson, Database, OfParent, OfWorkflow, RunId, Statuses
from .terminal import text

_RECENT_CHECKPOINTS = 50
_RECENT_CHILDREN = 20
_LINE = 200
_VALUE = 2000
_EVERYTHING = 2**31 - 1
_NEXT_STEP = {
    Status.PAUSED: "To continue",
    Status.BLOCKED: "Deploy the fix, then",
    Status.FAILED: "Fix the cause. Fork the run if its failure has had effects, and otherwise",
}


async def list_(
    db: Database,
    status: Statuses = None,
    workflow: OfWorkflow = None,
    parent: OfParent = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=_EVERYTHING, help="The most runs to list.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="ID", help="List the page that follows this run.")] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    async with admin.client(db) as engine:
        runs, now = await admin.listed(engine, status, workflow, parent, limit + 1, after), admin.now(engine)
    if as_json:
        terminal.print_json(runs[:limit])
    elif runs:
        _print_runs(runs[:limit], now)
    else:
        terminal.note("No runs match." if status or workflow or parent or after else "No runs yet.")
    if len(runs) > limit:
        terminal.note(f"There are more: add --after={shlex.quote(runs[limit - 1].id)}, or raise --limit.")


async def show(
    id: RunId,
    db: Database,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Every checkpoint and child.")] = False,
    checkpoint: Annotated[
        int | None, typer.Option("--checkpoint", "-c", min=0, metavar="SEQ", help="Only this checkpoint, in full.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a run waits for, why it failed, its timeline and its children."""
    most_children = _EVERYTHING if everything or as_json else _RECENT_CHILDREN
    async with admin.client(db) as engine:
        run = await engine.get(id)
        info, history, now = await admin.report(run), await run.history(), admin.now(engine)
        children = await admin.listed(engine, parent=id, limit=most_children + 1)
    if checkpoint is not None:
        _print_checkpoint(history, checkpoint, as_json)
    elif as_json:
        terminal.print_json({"run": info, "history": history, "open_calls": history.open_calls, "children": children})
    else:
        _print_summary(info, now)
        _print_timeline(history, info, now, everything)
        if children:
            terminal.heading("Children")
            _print_runs(children[:most_children], now)
        if len(children) > most_children:
            terminal.say(text("There are more: add --all.", "dim"))
        if last := ending(history):
            _print_contents(last, "Result", _VALUE)
        if advice := _NEXT_STEP.get(info.status):
            terminal.heading(f"{advice}: kit resume {'-- ' * id.startswith('-')}{shlex.quote(id)}")


async def export(
    id: RunId,
    db: Database,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, instead of standard output.")] = None,
) -> None:
    """Write a run's history as JSON that kit.testing.replay loads."""
    async with admin.client(db) as engine:
        history = await (await engine.get(id)).history()
    if output is None:
        sys.stdout.buffer.write(history.to_json())
    else:
        history.save(output)
        terminal.note(f"Wrote the history of {id} to {output}.")
    if history and history[-1].kind == "damaged":
        terminal.complain(f"the export stops short, because {history[-1].error}")
        raise typer.Exit(terminal.Exit.DATABASE)


async def schedules(db: Database, as_json: AsJson = False) -> None:
    """List the schedules."""
    async with admin.client(db) as engine:
        found, now = await engine.schedules(), admin.now(engine)
    if as_json:
        terminal.print_json(found)
    elif found:
        rows = [(it.name, it.workflow, rhythm(it), relative(it.next_at, now), it.last_run or "") for it in found]
        terminal.table(("NAME", "WORKFLOW", "WHEN", "NEXT", "LAST RUN"), rows, crop=False)
        for it in found:
            if it.error:
                terminal.say(terminal.text(f"{it.name}: {it.error}", "red"))
    else:
        terminal.note("No schedules.")


async def queues(db: Database, as_json: AsJson = False) -> None:
    """List the queues that are served or hold runs."""
    async with admin.client(db) as engine:
        found = await admin.queues(engine)
    if as_json:
        terminal.print_json(found)
    elif found:
        rows = [(it.name, f"{it.engines:,}", f"{it.running:,}", f"{it.queued:,}") for it in found]
        terminal.table(("QUEUE", "ENGINES", "RUNNING", "QUEUED"), rows)
    else:
        terminal.note("No engine is up, and nothing is queued.")


def _print_runs(runs: list[RunReport], now: datetime) -> None:
    def row(it: RunReport) -> tuple[str | Text, ...]:
        detail = _one_line(excerpt(it.error or waiting_for(it, now), _LINE))
        return it.id, it.workflow, terminal.status(it.status), relative(it.created_at, now), detail

    terminal.table(("ID", "WORKFLOW", "STATUS", "CREATED", "WAITING FOR, OR ERROR"), map(row, runs))


def _print_summary(info: RunReport, now: datetime) -> None:
    facts: dict[str, str | Text | None] = {
        "Run": text(info.id, "bold"),
        "Workflow": info.workflow + (f" (attempt {info.attempt})" if info.attempt > 1 else ""),
        "Status": terminal.status(info.status),
        "Waiting for": info.waiting_on,
        "Error": info.error and text(info.error, "red"),
        "Parent": info.parent,
        "Queue": info.queue + (f", key {info.queue_key}" if info.queue_key else ""),
        "Created": f"{stamp(info.created_at)} ({relative(info.created_at, now)})",
        "Closed": f"{stamp(info.closed_at)} (after {age(info, now)})" if info.closed_at else None,
    }
    terminal.table((), [(text(name, "dim"), fact) for name, fact in facts.items() if fact], crop=False)


def _print_timeline(history: History, info: RunReport, now: datetime, everything: bool) -> None:
    def row(it: Checkpoint) -> tuple[str | Text, ...]:
        took = duration(it.at - it.began) if it.began and it.kind not in MESSAGES else ""
        kind = text(it.kind, "dim" if it.superseded else "red" if it.error else "")
        name = " ".join([it.name, *filter(None, [it.run_id]), *(f"({remark})" for remark in remarks(it))])
        if it.error:
            detail = text(_one_line(excerpt(it.error, _LINE)), "red")
        else:
            detail = text("" if it.value is None else _one_line(value_text(it.value, _LINE, indent=None)))
        return str(it.seq), f"+{duration(it.at - info.created_at)}", kind, name.strip(), took, detail

    most = _EVERYTHING if everything else _RECENT_CHECKPOINTS
    calls = history.open_calls
    unfinished = [
        ("", "", it.kind, f"{it.name} {it.run_id or ''}", duration((info.closed_at or now) - it.began), "unfinished")
        for it in calls[:most]
    ]
    terminal.heading("Timeline")
    terminal.table(("SEQ", "AT", "KIND", "NAME", "TOOK", "VALUE, OR ERROR"), [*map(row, history[-most:]), *unfinished])
    if left_out := max(0, len(history) - most) + max(0, len(calls) - most):
        terminal.say(text(f"{left_out:,} left out: add --all.", "dim"))


def _print_checkpoint(history: History, seq: int, as_json: bool) -> None:
    if seq >= len(history):
        raise UsageError(f"run {history.run_id!r} has checkpoints 0 to {len(history) - 1}, not {seq}")
    it = history[seq]
    if as_json:
        terminal.print_json(it)
    else:
        terminal.say(f"Checkpoint {seq} at {stamp(it.at)}: {it.kind} {it.name}")
        _print_contents(it, "Value", None)


def _print_contents(it: Checkpoint, title: str, most: int | None) -> None:
    if it.value is not None:
        shown = value_text(it.value, most)
        terminal.heading(title)
        terminal.block(shown.text)
        if shown.cut:
            terminal.say(text(f"Cut short: add --checkpoint {it.seq} for all of it.", "dim"))
    if it.error and is_error(it):
        terminal.heading("Traceback" if it.traceback else "Error")
        terminal.block(it.traceback or it.error)


def _one_line(shown: Excerpt) -> str:
    return shown.text + "…" * shown.cut
