"""Checking code against a history, without running any step."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from .._authoring.workflows import Workflow
from .._engine.base.settings import workflows_by_name
from .._engine.client.history import History
from .._engine.worker.self_check import check_libraries
from .._engine.worker.watchdog import Watchdog
from .._model.errors import PayloadError, RunBlocked, UsageError
from .._model.records import Ending, Status
from .._model.values.compare import check_same
from .._model.values.shapes import Refusal
from .._replay.divergence import ADVICE
from .._replay.execution import Execution
from .._replay.script import Script
from .._replay.state import Blocked
from .._replay.unwinding import Unloaded

T = TypeVar("T")


async def replay(history: History | str | os.PathLike[str], workflows: Iterable[object]) -> None:
    """Raise `kit.RunBlocked` if today's code would not replay `history`, which may be a saved file's path."""
    if isinstance(history, str | os.PathLike):
        history = History.load(history)
    if not isinstance(history, History):
        raise UsageError("replay() takes what run.history() returned, or the path of a saved history")
    async with replayed(history, workflows_by_name(workflows)):
        pass


@asynccontextmanager
async def replayed(
    history: History, workflows: dict[str, Workflow[..., Any]], watchdog: Watchdog | None = None
) -> AsyncIterator[Execution]:
    if damage := next((it.error for it in history if it.kind == "damaged"), None):
        raise RunBlocked(f"run {history.run_id!r} does not replay: {damage}")
    if history.workflow not in workflows:
        raise UsageError(f"run {history.run_id!r} is of the workflow {history.workflow!r}; add it to workflows=")
    check_libraries()
    workflow = workflows[history.workflow]
    execution = Execution(history.run_id, workflow)
    execution.load(Script(history.turns))
    try:
        try:
            while not _watched(execution, watchdog, execution.replay):
                await asyncio.sleep(0)
            if execution.started_at is None and execution.created is not None:
                workflow.begin(execution.created).close()
            elif execution.ending is not None and history.ending is not None:
                _check_ending(workflow, history.ending, execution.ending)
        except (Blocked, PayloadError) as reason:
            raise RunBlocked(f"run {history.run_id!r} does not replay: {reason}") from None
        yield execution
    finally:
        _watched(execution, watchdog, execution.unload)


def _watched(execution: Execution, watchdog: Watchdog | None, work: Callable[[], T]) -> T:
    if watchdog is None:
        return work()
    watchdog.watch(execution)
    try:
        return work()
    except Unloaded as interruption:  # It landed outside the workflow's tasks, in a validator for one.
        raise execution.fault or interruption from None
    finally:
        watchdog.watch(None)


def _check_ending(workflow: Workflow[..., Any], recorded: Ending, replayed: Ending) -> None:
    if recorded.status is Status.COMPLETED and replayed.status is Status.COMPLETED:
        try:
            check_same(workflow.result.decode(recorded.value), workflow.result.decode(replayed.value))
        except Refusal as difference:
            raise Blocked(
                f"the code returned another result than was recorded, at ${difference.path}. {ADVICE}"
            ) from None
    elif Status.COMPLETED in (recorded.status, replayed.status):
        now = replayed.failure.summary if replayed.failure else replayed.status
        raise Blocked(f"it was recorded as {recorded.status}, but the code ended with {now}. {ADVICE}")
