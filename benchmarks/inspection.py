"""How quickly the command and the dashboard answer on a large database: `python -m benchmarks.inspection`.

Exits with 1 if a list spends over 100 ms in the database, or the long run takes over a second to open.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from unittest.mock import patch

import httpx

import kit
from kit._cli.app import run as run_command
from kit._store.rows import Gate
from kit.ui import dashboard
from tests.support.sql import query

LIST_DATABASE_MS = 100
OPEN_MS = 1000
REPEATS = 5

# Copies of the row of one real run, spread as in a busy system. The oldest tenth are children of one parent, and
# the oldest hundred are the only runs of their workflow, so a filter that scans has a long way to go.
FILL = f"""
    INSERT INTO kit_runs (
        pk, id, workflow, queue, priority, parent, created_at, status, seed, version, epoch, gate, queued_at,
        inbox_seq, closed_at, details
    )
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {{runs}})
    SELECT
        n + 100, 'run-' || n, CASE WHEN n <= 100 THEN 'rare' ELSE 'flow-' || (n / 100 % 8) END, queue, 0,
        CASE WHEN n <= {{runs}} / 10 THEN 'parent' END, created_at,
        CASE n % 100 WHEN 0 THEN 'pending' WHEN 1 THEN 'waiting' WHEN 2 THEN 'paused' WHEN 3 THEN 'failed'
            WHEN 4 THEN 'cancelled' WHEN 5 THEN 'timed_out' ELSE 'completed' END,
        seed, 1, 1, CASE WHEN n % 100 = 0 THEN {Gate.READY} END, created_at, 0,
        CASE WHEN n % 100 > 2 THEN closed_at END, details
    FROM numbers, kit_runs WHERE id = 'parent'
"""


@kit.step
async def fetch(page: int) -> dict[str, int | str]:
    return {"page": page, "title": f"The title of page {page}"}


@kit.workflow
async def crawl(pages: int) -> None:
    for first in range(0, pages, 100):
        await asyncio.gather(*map(fetch, range(first, min(first + 100, pages))))


async def fill(location, runs, checkpoints):
    async with kit.Engine(location, [crawl], durability="process") as engine:
        await engine.run(crawl(1), id="parent")
        await engine.run(crawl(checkpoints), id="long")
    async with kit.Engine(location, durability="process", lease=3600) as engine:
        await engine._session.database.transact(lambda sql: sql.fetch(FILL.format(runs=runs)))


@contextmanager
def timed_reads(driver):
    """Collects how long each read takes, from asking to having the decoded rows."""
    seconds, read = [], driver.read

    async def timed(*arguments, **options):
        began = time.perf_counter()
        try:
            return await read(*arguments, **options)
        finally:
            seconds.append(time.perf_counter() - began)

    with patch.object(driver, "read", timed):
        yield seconds


async def measure(action, driver):
    """The median milliseconds in the database, and in all."""
    samples = []
    for _ in range(REPEATS):
        with timed_reads(driver) as reads:
            began = time.perf_counter()
            await action()
            samples.append((sum(reads), time.perf_counter() - began))
    return [1000 * statistics.median(column) for column in zip(*samples, strict=True)]


async def report(location, runs):
    """Prints a table, and returns whether every target was met."""

    async def page(path):
        (await client.get(path)).raise_for_status()

    async def command(line):
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as messages:
            if await asyncio.to_thread(run_command, [*line.split(), "--db", location]):
                raise RuntimeError(messages.getvalue())

    async def process(line):
        arguments = ["-m", "kit", *line.split(), "--db", location]
        child = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.DEVNULL)
        if await child.wait():
            raise RuntimeError(f"kit {line} failed")

    filters = [
        "", "status=completed", "status=failed", "status=blocked", "workflow=flow-3", "workflow=rare",
        "workflow=flow-3&status=failed", f"after=run-{runs // 2}", "parent=parent", "parent=parent&status=failed",
        "parent=parent&status=blocked", "parent=parent&workflow=rare",
    ]  # fmt: skip
    lists = {f"list page {query}": partial(page, f"/?{query}") for query in filters}
    lists["queues page"] = partial(page, "/queues")
    for options in ("", "--status waiting --status failed", "--workflow rare"):
        lists[f"kit list {options}"] = partial(command, f"list {options}")
    openings = {"page of the long run": partial(page, "/run?id=long"), "kit show long": partial(command, "show long")}

    met = True
    async with kit.Engine(location) as engine:
        transport, driver = httpx.ASGITransport(dashboard(engine, lambda _: True)), type(engine._session.database)
        async with httpx.AsyncClient(transport=transport, base_url="http://dashboard") as client:
            print(f"{f'median of {REPEATS}, in ms':<46}{'database':>9}{'in all':>9}")
            for name, action in (lists | openings).items():
                database, whole = await measure(action, driver)
                slow = database > LIST_DATABASE_MS if name in lists else whole > OPEN_MS
                print(f"{name:<46}{database:>9.1f}{whole:>9.1f}{'  over the target' * slow}")
                met = met and not slow
        _, whole = await measure(partial(process, "show long"), driver)
        print(f"{'kit show long, with the start of Python':<55}{whole:>9.1f}{'  over the target' * (whole > OPEN_MS)}")
    return met and whole <= OPEN_MS


async def main(url, runs, checkpoints):
    async with AsyncExitStack() as stack:
        if url is None:
            location = f"{stack.enter_context(tempfile.TemporaryDirectory())}/inspection.db"
        else:
            schema = f"inspection_{uuid.uuid4().hex}"
            location = f"{url}{'&' if '?' in url else '?'}schema={schema}"
            stack.push_async_callback(query, url, f"DROP SCHEMA IF EXISTS {schema} CASCADE")
        print(f"Storing {runs:,} runs, and one with {checkpoints:,} steps...")
        await fill(location, runs, checkpoints)
        if url is not None:
            await query(url, f"VACUUM ANALYZE {schema}.kit_runs")  # As autovacuum soon would.
        return await report(location, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", metavar="URL", help="a PostgreSQL database, in which it makes and drops a schema")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--checkpoints", type=int, default=10_000)
    options = parser.parse_args()
    if options.db is not None and not options.db.startswith(("postgresql://", "postgres://")):
        parser.error("--db takes a postgresql:// URL; leave it out for SQLite")
    sys.exit(not asyncio.run(main(options.db, options.runs, options.checkpoints)))
