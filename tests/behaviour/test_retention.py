import asyncio
import sqlite3
from contextlib import closing

import kit
from kit.testing import Sandbox

from ..support import DAY, HOUR
from .common import echo, go, statuses, waiter


async def test_closed_runs_stay_by_default(open_box):
    async with open_box([echo]) as box:
        await box.run(echo("x"), id="old")
        await box.advance(1000 * DAY)
        assert await statuses(box) == {"old": "completed"}


async def test_retention_deletes_old_closed_runs_but_none_that_an_open_run_needs(open_box):
    @kit.workflow
    async def parent() -> None:
        await kit.start(echo("x"), id="child")
        await go.receive()

    async with open_box([echo, waiter, parent], retention=DAY) as box:
        await box.run(echo("x"), id="old")
        run = await box.start(parent(), id="parent")
        await box.advance(DAY - HOUR)
        await box.run(echo("x"), id="young")
        await box.advance(2 * HOUR)
        assert set(await statuses(box)) == {"parent", "child", "young"}
        await run.send(go)
        await box.advance(DAY + HOUR)
        assert await statuses(box) == {}


async def test_the_file_stops_growing(sqlite_path):
    pages = []
    async with Sandbox([echo], database=sqlite_path, retention=HOUR) as box:
        for _ in range(6):
            await asyncio.gather(*(box.engine.run(echo("x" * 2000)) for _ in range(250)))
            await box.advance(2 * HOUR)
            with closing(sqlite3.connect(sqlite_path)) as connection:
                pages.append(connection.execute("PRAGMA page_count").fetchone()[0])
    assert pages[-1] < pages[0] * 1.1
