"""unhinged's own wait for a result backs off from 50 ms, so this polls for it every millisecond instead."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from functools import partial

from unhinged import AsyncUnhinged

from . import POLL, die_if_doomed


async def add_one(n):
    return n + 1


class Contender:
    def __init__(self, database):
        self.app = AsyncUnhinged(database, synchronous="full")
        for handler in (self.chain, self.fan, self.wait, self.doomed):
            self.app.register_task(handler.__name__)(handler)

    async def chain(self, steps, context):
        total = 0
        for _ in range(steps):
            total = await context.step("add_one", partial(add_one, total))
        return total

    async def fan(self, width, context):
        children = [await context.step("spawn", partial(self.start, "chain", 1)) for _ in range(width)]
        return sum([await self.result(child) for child in children])

    async def wait(self, _, context):
        return await context.await_event(context.task_id)

    async def doomed(self, steps, context):
        total = await self.chain(steps, context)
        await context.step("die", die_if_doomed)
        return total

    async def start(self, name, n):
        return self.app.spawn(name, n)["task_id"]

    async def find(self):
        with closing(sqlite3.connect(self.app.path)) as connection:
            return connection.execute("SELECT task_id FROM t_default").fetchone()[0]

    async def signal(self, task, n):
        self.app.emit_event(task, n)

    async def result(self, task):
        while not (snapshot := self.app.fetch_task_result(task)).terminal:
            await asyncio.sleep(POLL)
        return snapshot.result


@asynccontextmanager
async def opened(database):
    contender = Contender(database)
    # The lease is short so that it has run out by the time the replay workload restarts.
    worker = asyncio.create_task(contender.app.start_worker(concurrency=500, poll_interval=POLL, claim_timeout=2))
    yield contender
    contender.app.stop_worker()
    await worker
