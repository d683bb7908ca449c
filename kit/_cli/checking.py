"""`kit check`: would today's code block any open run?"""

import asyncio
import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import Annotated

import msgspec
import typer

from .._engine.engine import Engine
from .._engine.worker.watchdog import Watchdog
from .._model.errors import RunBlocked, RunNotFound
from .._model.records import OPEN, Status
from .._operator import admin
from .._operator.text import counted
from . import terminal
from .loading import engine_for
from .options import AsJson, OptionalDatabase, Target


class _Blocked(msgspec.Struct):
    id: str
    workflow: str
    status: Status
    reason: str


class _Findings(msgspec.Struct):
    checked: int = 0
    blocked: list[_Blocked] = []
    skipped: dict[str, int] = {}
    """How many open runs there are of each workflow that the target lacks."""


def check(
    target: Target,
    db: OptionalDatabase = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail if an open run's workflow is missing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Replay every open run against today's code. It runs no step and changes no run."""
    with redirect_stdout(sys.stderr):  # The user's code may print.
        served, watchdog = engine_for(target, db), Watchdog()
        try:
            findings = asyncio.run(_replay_open_runs(served, watchdog))
        finally:
            watchdog.stop()
    if as_json:
        terminal.print_json(findings)
    else:
        _print(findings, target)
    if strict and findings.skipped:
        terminal.complain("--strict fails the check, because some open runs are of workflows that it does not serve")
    if findings.blocked or (strict and findings.skipped):
        raise typer.Exit(terminal.Exit.NO)


async def _replay_open_runs(served: Engine, watchdog: Watchdog) -> _Findings:
    from rich.progress import track

    from ..testing._replays import replayed

    workflows = admin.workflows(served)
    async with admin.client_of(served) as engine:
        runs = await admin.every_run(engine, OPEN)
        findings = _Findings(skipped=Counter(it.workflow for it in runs if it.workflow not in workflows))
        ours = [it for it in runs if it.workflow in workflows]
        for info in track(ours, "Replaying", console=terminal.err, transient=True, disable=not sys.stderr.isatty()):
            try:
                async with replayed(await (await engine.get(info.id)).history(), workflows, watchdog):
                    pass
            except RunNotFound:  # It has closed and been deleted since.
                continue
            except RunBlocked as reason:
                findings.blocked.append(_Blocked(info.id, info.workflow, info.status, str(reason)))
            findings.checked += 1
    return findings


def _print(findings: _Findings, target: str) -> None:
    for it in findings.blocked:
        verdict = "still blocked " if it.status is Status.BLOCKED else "would block "
        terminal.say(terminal.text(verdict, "bold red"), f"{it.id} ({it.workflow})")
        terminal.block(it.reason)
    for workflow, count in findings.skipped.items():
        terminal.say(
            terminal.text("skipped ", "yellow"), f"{counted(count, 'run')} of {workflow}, which {target} lacks"
        )
    terminal.say(f"Replayed {counted(findings.checked, 'open run')}: {len(findings.blocked) or 'none'} would block.")
