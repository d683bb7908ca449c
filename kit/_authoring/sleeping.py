"""Durable timers."""

import asyncio
from contextvars import copy_context
from datetime import UTC, datetime

from .._model.records import derive
from .._model.times import SECOND, Duration, instant, span
from .._replay.execution import Execution, current_execution
from .._replay.handles import Handle
from .context import random
from .step_scope import step_scope


async def sleep(duration: Duration, jitter: Duration = 0) -> None:
    """Wait for `duration`, plus a random part of `jitter`."""
    length, spread = span(duration), span(jitter, "jitter")
    if execution := current_execution():
        # Drawn apart from `kit.random()`, so that adding jitter does not shift a live run's numbers.
        branch = execution.loop.branch()
        draw = int(derive(execution.seed, f"jitter/{branch.path}/{branch.timers}"), 16) if spread > 0 else 0
        await asyncio.sleep((length + draw % (max(spread, 0) + 1)) / SECOND)
    else:
        await _sleep_outside(_now() + length + random().randint(0, max(spread, 0)))


async def sleep_until(when: datetime) -> None:
    """Wait until the wall clock shows `when`."""
    due = instant(when, "the time to sleep until")
    if execution := current_execution():
        await _timer(execution, due)
    else:
        await _sleep_outside(due)


async def _timer(execution: Execution, due: int) -> None:
    fired = execution.loop.create_future()
    timer = execution.start_timer(due / SECOND, "sleep", Handle(release, (fired,), copy_context()), wall_due=due)
    try:
        await fired
    finally:
        timer.cancel()


def release(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _now() -> int:
    scope = step_scope.get()
    return scope.now() if scope else instant(datetime.now(UTC))


async def _sleep_outside(due: int) -> None:
    scope = step_scope.get()
    await (scope.sleep_until(due) if scope else asyncio.sleep((due - _now()) / SECOND))
