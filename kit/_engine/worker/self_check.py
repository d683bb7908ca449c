"""Checks that asyncio and anyio are as `_replay/hooks.py` takes them to be.

A release that renamed one of those private names would raise no error, but change the order of a replay. So each
hook is tried on the real thing, once in a process.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

from ..._model.records import Created, Started
from ..._model.values.codec import UNTYPED
from ..._replay import hooks
from ..._replay.execution import Execution
from ..._replay.loop import Loop
from ..._replay.tasks import Future, Task

_Probe = Callable[[Loop], Coroutine[Any, Any, object]]
_BUDGET = 1000
_passed: set[_Probe] = set()


async def _nothing() -> None: ...


async def _gather(loop: Loop) -> bool:
    gathered = asyncio.gather(_nothing())
    await gathered
    return isinstance(gathered, Future)


async def _sleep(loop: Loop) -> bool:
    sleeper = loop.create_task(asyncio.sleep(1))
    await asyncio.sleep(0)
    timer = loop.owner.timers.earliest()  # type: ignore[union-attr]
    return timer.name == "sleep" and hooks.awaited_by(sleeper) is not None and not hooks.is_in_anyio_group(sleeper)


async def _wait_for(loop: Loop) -> bool:
    async def branch() -> object:
        return loop.branch()

    return await asyncio.wait_for(branch(), 1) is loop.branch()


async def _as_completed(loop: Loop) -> bool:
    async def number(it: int) -> int:
        return it

    return [await it for it in asyncio.as_completed([number(it) for it in range(12)])] == list(range(12))


async def _task_group(loop: Loop) -> bool:
    async with asyncio.TaskGroup() as group:
        group.create_task(_nothing())
        had_tasks = not hooks.has_emptied(group)
    return had_tasks and hooks.has_emptied(group) and hooks.has_exit_flag(group)


async def _cancel_scope(loop: Loop) -> bool:
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep_forever)
        await asyncio.sleep(0)
        member: Task[Any] = list(loop.tasks)[-1]
        is_member = hooks.is_in_anyio_group(member)
        group.cancel_scope.cancel()
        was_polled = bool(loop.scopes.polls)
    return is_member and was_polled and member.cancelled_in is not None


async def _anyio_threads(loop: Loop) -> bool:
    return hooks.knows_anyio_threads(sys.modules[type(anyio.CancelScope()).__module__])


_PROBES: dict[str, _Probe] = {
    "asyncio.gather": _gather,
    "asyncio.sleep": _sleep,
    "asyncio.wait_for": _wait_for,
    "asyncio.as_completed": _as_completed,
    "asyncio.TaskGroup": _task_group,
    "anyio's cancel scopes": _cancel_scope,
    "anyio's threads": _anyio_threads,
}


def check_libraries() -> None:
    for subject, probe in _PROBES.items():
        if probe not in _passed:
            try:
                _run(probe)
            except Exception as cause:
                raise hooks.unsupported(subject) from cause
            _passed.add(probe)


class _Program:
    result = UNTYPED

    def __init__(self, probe: _Probe) -> None:
        self._probe = probe

    async def begin(self, created: Created) -> object:
        return await self._probe(asyncio.get_running_loop())  # type: ignore[arg-type]


def _run(probe: _Probe) -> None:
    execution = Execution("self-check", _Program(probe))
    try:
        execution.deliver(Created("", {}, ""), 0, _BUDGET)
        execution.deliver(Started(), 0, _BUDGET)
        if execution.main is None or execution.main.result() is not True:
            raise AssertionError("it ran, but kit did not recognise it")
    finally:
        execution.unload()
