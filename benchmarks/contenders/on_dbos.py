"""On SQLite, with the settings that DBOS was fastest with. On PostgreSQL, only its polling is changed."""

import sqlite3
from contextlib import asynccontextmanager, closing

from dbos import DBOS

from . import POLL, die_if_doomed


@DBOS.step()
async def add_one(n):
    return n + 1


@DBOS.step()
async def die():
    die_if_doomed()


async def add_up(steps):
    total = 0
    for _ in range(steps):
        total = await add_one(total)
    return total


@DBOS.workflow()
async def chain(steps):
    return await add_up(steps)


@DBOS.workflow()
async def fan(width):
    children = [await DBOS.start_workflow_async(chain, 1) for _ in range(width)]
    return sum([await child.get_result(polling_interval_sec=POLL) for child in children])


@DBOS.workflow()
async def wait(_):
    return await DBOS.recv_async("value")


@DBOS.workflow()
async def doomed(steps):
    total = await add_up(steps)
    await die()
    return total


WORKFLOWS = {"chain": chain, "fan": fan, "wait": wait, "doomed": doomed}


class Contender:
    async def start(self, name, n):
        return await DBOS.start_workflow_async(WORKFLOWS[name], n)

    async def find(self):
        return await DBOS.retrieve_workflow_async((await DBOS.list_workflows_async())[0].workflow_id)

    async def signal(self, handle, n):
        await DBOS.send_async(handle.workflow_id, n, "value")

    async def result(self, handle):
        return await handle.get_result(polling_interval_sec=POLL)


@asynccontextmanager
async def opened(database):
    config = {"name": "bench", "application_version": "1", "log_level": "ERROR", "enable_otlp": False}
    if "://" not in database:
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            assert connection.execute("PRAGMA synchronous").fetchone() == (2,), "the default should be FULL"
        database = f"sqlite:///{database}"
        config |= {"max_executor_threads": 1, "notification_listener_polling_interval_sec": POLL}
    DBOS(config={**config, "system_database_url": database})
    DBOS.launch()
    yield Contender()
