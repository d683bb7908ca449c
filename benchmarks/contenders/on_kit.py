from contextlib import asynccontextmanager

import anyio._backends._asyncio  # noqa: F401 (anyio would import it lazily, inside the timed opening)

import kit

from . import die_if_doomed

value = kit.Signal("value", int)


@kit.step
async def add_one(n: int) -> int:
    return n + 1


@kit.step
async def die() -> None:
    die_if_doomed()


async def add_up(steps: int) -> int:
    total = 0
    for _ in range(steps):
        total = await add_one(total)
    return total


@kit.workflow
async def chain(steps: int) -> int:
    return await add_up(steps)


@kit.workflow
async def fan(width: int) -> int:
    return sum(outcome.value for outcome in await kit.fan_out(chain(1) for _ in range(width)))


@kit.workflow
async def wait(_: int) -> int:
    return await value.receive()


@kit.workflow
async def doomed(steps: int) -> int:
    total = await add_up(steps)
    await die()
    return total


WORKFLOWS = {workflow.name: workflow for workflow in (chain, fan, wait, doomed)}


class Contender:
    def __init__(self, engine):
        self.engine = engine

    async def start(self, name, n):
        return await self.engine.start(WORKFLOWS[name](n))

    async def find(self):
        return await self.engine.get((await self.engine.list())[0].id)

    async def signal(self, run, n):
        await run.send(value, n)

    async def result(self, run):
        return await run.result()


@asynccontextmanager
async def opened(database):
    async with kit.Engine(database, WORKFLOWS.values()) as engine:
        yield Contender(engine)
