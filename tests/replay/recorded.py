"""The workflows behind `histories/`. To record them afresh, on Python 3.11: python -m tests.replay.recorded

A saved history that stops replaying means that users' open runs would too. Record afresh only for a new
storage format, or to add a workflow.
"""

import asyncio
import itertools
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import anyio

import kit
from kit.testing import Sandbox

from ..support import HOUR
from .common import after, echo, fail, go

FOLDER = Path(__file__).with_name("histories")
_serials = itertools.count()


@kit.step
async def alloc() -> int:
    return next(_serials)


@kit.workflow
async def wait_for_beside_a_bare_call():
    """3.11 gives `wait_for` a task of its own, which must not change who gets which result."""
    return await asyncio.gather(asyncio.wait_for(alloc(), 60), alloc())


@kit.workflow
async def draws_under_wait_for():
    async def draw():
        return [await alloc(), kit.uuid(), kit.random().random(), await asyncio.create_task(alloc())]

    async def branch():
        return [await asyncio.wait_for(asyncio.wait_for(draw(), 60), 90), await draw()]

    return await asyncio.gather(branch(), draw(), branch())


@kit.workflow
async def order_around_wait_for():
    log, ready = [], asyncio.Event()

    async def noting(name, awaitable):
        log.append(f"{name} began")
        try:
            await awaitable
        finally:
            log.append(f"{name} ended")

    def pair(wait):
        return noting("outer", asyncio.wait_for(noting("inner", wait()), 60)), noting("bare", wait())

    asyncio.get_running_loop().call_later(1, ready.set)
    await asyncio.gather(*pair(ready.wait))
    cancelled = asyncio.gather(*pair(asyncio.Event().wait), return_exceptions=True)
    await asyncio.sleep(1)
    cancelled.cancel()
    await asyncio.gather(cancelled, return_exceptions=True)
    return log


@kit.workflow
async def timeouts():
    caught = []
    for slow in (lambda: after(HOUR), go.receive, lambda: kit.sleep(HOUR, jitter=60)):
        try:
            await asyncio.wait_for(slow(), 5)
        except TimeoutError:
            caught.append(kit.now())
        with anyio.move_on_after(5):
            async with asyncio.timeout(10):
                await slow()
    return await echo(caught)


@kit.workflow
async def set_orders():
    await asyncio.wait_for(alloc(), 60)
    orders = []
    for wrap in (asyncio.create_task, asyncio.shield, asyncio.gather):
        done, _ = await asyncio.wait([wrap(alloc()) for _ in range(6)])
        orders.append([future.result() for future in done])
    orders.append([await it for it in asyncio.as_completed({echo(index) for index in range(6)})])
    return orders


@kit.workflow
async def groups_and_locks():
    log, lock = [], asyncio.Lock()

    async def branch(name):
        try:
            async with lock:
                await after(2, name)
        finally:
            with anyio.CancelScope(shield=True):
                log.append([name, await alloc()])

    async with asyncio.TaskGroup() as outer, anyio.create_task_group() as inner:
        for name in "abc":
            outer.create_task(branch(name))
            inner.start_soon(branch, name.upper())
        await asyncio.sleep(3)
        inner.cancel_scope.cancel()
    return log


@dataclass
class Invoice:
    total: Decimal
    due: datetime
    tags: frozenset[str]
    note: str = ""


@kit.workflow
async def bill(invoice: Invoice) -> Invoice:
    await go.receive()
    return invoice


@kit.workflow
async def children_and_values():
    invoice = Invoice(Decimal("1.50"), datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Paris")), frozenset("xyz"))
    child = await kit.start(bill(invoice))
    await child.send(go)
    outcomes = await kit.fan_out([echo({1: (2**80, b"\0")}), fail(), bill(invoice)], limit=2, timeout=60)
    return [(await child.result()) == invoice, kit.patched("v2"), outcomes[0].value, repr(outcomes[1].error)]


@kit.workflow
async def stopped_tasks():
    """The order in which a saga, and then the workflow's end, stop what is left running."""
    log = []

    async def linger(name, *others):
        try:
            await asyncio.gather(after(HOUR), *map(asyncio.shield, others))
        finally:
            log.append([name, await alloc()])

    outsider = asyncio.create_task(linger("outsider", linger("under the outsider")))
    with suppress(Exception):
        async with kit.Saga() as saga:
            saga.on_failure(alloc)
            await asyncio.gather(linger("a", linger("under a")), fail(), linger("b"))
    return [log, outsider.done()]


WORKFLOWS = [
    wait_for_beside_a_bare_call,
    draws_under_wait_for,
    order_around_wait_for,
    timeouts,
    set_orders,
    groups_and_locks,
    children_and_values,
    stopped_tasks,
]


async def record():
    for workflow in WORKFLOWS:
        async with Sandbox([workflow, bill]) as box:
            run = await box.start(workflow(), id=workflow.name)
            await box.finish(run)
            history = await run.history()
            for turn in history.turns:
                if failure := getattr(getattr(turn.event, "ending", None), "failure", None):
                    failure.traceback = ""  # It names the folder that it was recorded in.
            history.save(FOLDER / f"{workflow.name}.json")


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 11):
        sys.exit("record on Python 3.11, whose asyncio differs most from the others")
    asyncio.run(record())
