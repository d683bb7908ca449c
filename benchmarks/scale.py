"""kit on its own: against bare SQLite, at ten times the usual sizes, and as a guest in its host's loop."""

import argparse
import asyncio
import dataclasses
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import msgspec

import kit
from kit.testing import Sandbox

from .contenders.on_kit import WORKFLOWS, add_one, chain, fan, value, wait
from .workloads import check, timed

HOUR, DAY = 3600, 86400
tokens = kit.Feed("tokens", str)
BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def report(what, figure):
    print(f"| {what} | {figure} |", flush=True)


@asynccontextmanager
async def engine_on(path, *workflows, **options):
    """An engine, and a list that grows by one with each of its commits."""
    async with kit.Engine(path, [*WORKFLOWS.values(), *workflows], **options) as engine:
        commits = []
        engine._session.environment.committed = lambda _: commits.append(None)
        yield engine, commits


async def runs_per_second(engine, runs=500, **options):
    async def one():
        check(await engine.run(chain(5), **options), 5)

    return runs / await timed(asyncio.gather(*(one() for _ in range(runs))))


def memory_mb():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


async def idle_cpu(seconds=5):
    before = time.process_time()
    await asyncio.sleep(seconds)
    return f"{(time.process_time() - before) / seconds:.2%}"


@asynccontextmanager
async def ticker():
    """How late a 1 ms sleep is, in milliseconds."""
    lateness = []

    async def tick():
        while True:
            lateness.append(1000 * await timed(asyncio.sleep(0.001)) - 1)

    task = asyncio.create_task(tick())
    yield lateness
    task.cancel()


def tail(lateness):
    p99 = statistics.quantiles(lateness, n=100, method="inclusive")[98]
    return f"{p99:.1f} ms at p99, {max(lateness):.0f} ms at worst"


@benchmark
async def commits(path):
    with closing(sqlite3.connect(f"{path}-bare", isolation_level=None)) as bare:
        bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (body BLOB)")
        began = time.perf_counter()
        for _ in range(3000):
            bare.execute("INSERT INTO rows VALUES (?)", (b"x" * 100,))
        bare_rate = 3000 / (time.perf_counter() - began)
    async with engine_on(path) as (engine, made):
        rate = 3000 / await timed(engine.run(chain(3000)))
        report(
            "Sequential steps, beside bare SQLite commits",
            f"{rate:,.0f}/s, {rate / bare_rate:.0%} of {bare_rate:,.0f}/s",
        )
        made.clear()
        await runs_per_second(engine)
        report("Steps per commit, 500 concurrent runs", f"{2500 / len(made):.0f}")


@kit.workflow
async def sleeper(until: float) -> None:
    await asyncio.sleep(until - kit.now().timestamp())


def multiply(path, count):
    """Copy the database's one run, since starting a million would take minutes and prove nothing more."""
    with closing(sqlite3.connect(path)) as connection, connection:
        numbers = f"WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
        rest = ", ".join(column[1] for column in connection.execute("PRAGMA table_info(kit_runs)").fetchall()[2:])
        connection.execute(
            f"{numbers} INSERT INTO kit_runs SELECT i, 'copy-' || i, {rest} FROM n, kit_runs WHERE pk = 1"
        )
        connection.execute(f"{numbers} INSERT INTO kit_journal SELECT i, seq, turn FROM n, kit_journal WHERE run = 1")


async def park_copies(path, seconds, count):
    async with kit.Engine(path, [sleeper]) as engine:
        run = await engine.start(sleeper(time.time() + seconds))
        while (await run.info()).status != "waiting":
            pass
    multiply(path, count)


@benchmark
async def parked(path):
    await park_copies(path, 100 * DAY, 1_000_000)
    began = time.perf_counter()
    async with engine_on(path, sleeper) as (full, _):
        report("1,000,000 parked runs: opening", f"{1000 * (time.perf_counter() - began):.0f} ms")
        report("1,000,000 parked runs: idle CPU", await idle_cpu())
        async with engine_on(f"{path}-empty", sleeper) as (empty, _):
            ratios = [await runs_per_second(full) / await runs_per_second(empty) for _ in range(9)]
        report("1,000,000 parked runs: new runs, against an empty database", f"{statistics.median(ratios):.0%}")
        report("1,000,000 parked runs: memory", f"{memory_mb():.0f} MB")


@benchmark
async def timers(path):
    await park_copies(path, 1, 100_000)
    await asyncio.sleep(1)
    began, peak = time.perf_counter(), 0
    async with engine_on(path, sleeper) as (engine, _), ticker() as lateness:
        while await engine.list(status=["waiting", "running"], limit=1):
            peak = max(peak, await asyncio.to_thread(memory_mb))
            await asyncio.sleep(0.5)
    report(
        "100,000 timers due at once",
        f"{100_000 / (time.perf_counter() - began):,.0f}/s in {peak:.0f} MB; host late {tail(lateness)}",
    )


@kit.workflow
async def long_then_wait(steps: int) -> int:
    for n in range(steps):
        await add_one(n)
    return await value.receive()


@benchmark
async def host_loop(path):
    async def load(engine, until):
        while time.monotonic() < until:
            await engine.run(chain(5))

    async with engine_on(path, long_then_wait) as (engine, _):
        run = await engine.start(long_then_wait(40_000))
        while (await run.info()).status != "waiting":
            await asyncio.sleep(0.1)
    async with engine_on(path, long_then_wait) as (engine, _):
        async with ticker() as lateness:
            await asyncio.gather(*(load(engine, time.monotonic() + 3) for _ in range(500)))
        report("A 1 ms ticker is late, at full load", tail(lateness))
        async with ticker() as lateness:
            run = await engine.get(run.id)
            await run.send(value, 1)
            await run.result()
        report("A 1 ms ticker is late, while 40,000 steps replay", tail(lateness))


@kit.workflow
async def drain(count: int) -> int:
    return sum([await value.receive() for _ in range(count)])


@kit.workflow
async def fan_steps(width: int) -> int:
    return len(await kit.fan_out(add_one(n) for n in range(width)))


@benchmark
async def sizes(path):
    async def inbox(engine, size):
        run = await engine.start(drain(size))
        await run.pause()
        await asyncio.gather(*(run.send(value, 1) for _ in range(size)))
        await run.resume()
        check(await run.result(), size)

    async def backlog(engine, size):
        await asyncio.gather(*(engine.run(chain(1), queue="limited") for _ in range(size)))

    async def one_tenant(engine, size):
        await asyncio.gather(*(engine.run(chain(1), queue="limited", queue_key="tenant") for _ in range(size)))

    jobs = {
        "step of a history": lambda engine, size: engine.run(chain(size)),
        "child of a fan-out": lambda engine, size: engine.run(fan(size)),
        "step of a fan-out": lambda engine, size: engine.run(fan_steps(size)),
        "signal in an inbox": inbox,
        "run in a queue of concurrency 50": backlog,
        "run of one key, per_key=1": one_tenant,
    }
    queues = [kit.RunQueue("limited", concurrency=50, per_key=1)]
    async with engine_on(path, drain, fan_steps, queues=queues) as (engine, _):
        for title, job in jobs.items():
            costs = [f"{1e6 * await timed(job(engine, size)) / size:,.0f} µs" for size in (1_000, 10_000)]
            report(f"Cost per {title}, of 1,000 and of 10,000", " and ".join(costs))


@benchmark
async def payloads(path):
    import pydantic

    class Struct(msgspec.Struct):
        id: int
        text: str

    @dataclasses.dataclass
    class Dataclass:
        id: int
        text: str

    class Model(pydantic.BaseModel):
        id: int
        text: str

    for kind in (Struct, Dataclass, Model, dict):
        items = []

        @kit.step
        async def fetch(items=items) -> list[kind]:
            return items

        @kit.workflow
        async def carry(fetch=fetch) -> int:
            return len(await fetch())

        @kit.step
        def fetch_in_thread(items=items) -> list[kind]:
            return items

        @kit.workflow
        async def carry_from_thread(fetch=fetch_in_thread) -> int:
            return len(await fetch())

        costs = []
        async with kit.Engine(f"{path}-{kind.__name__}", [carry, carry_from_thread]) as engine:
            for count in (1, 20_000, 200_000):
                items[:] = [kind(id=n, text="x" * 85) for n in range(count)]
                seconds = statistics.median([await timed(engine.run(carry())) for _ in range(3)])
                costs.append(f"{1000 * seconds:,.1f} ms")
            async with ticker() as lateness:
                check(await engine.run(carry_from_thread()), len(items))
        report(f"A step's result of 100 B, 2 MB and 20 MB, as 100-byte {kind.__name__} items", ", ".join(costs))
        report("The longest stall of the host, with those 20 MB from a plain step", f"{max(lateness):.0f} ms")


@kit.step
async def speak(count: int) -> None:
    for _ in range(count // 10):
        for _ in range(10):
            tokens.publish("token")
        await asyncio.sleep(0.01)


@kit.workflow
async def speaker(count: int) -> None:
    await speak(count)


@benchmark
async def streams(path):
    async with engine_on(path, speaker) as (_, made), kit.Engine(path) as reader:
        run = await reader.start(speaker(3000))
        check(len([entry async for entry in run.stream(tokens)]), 3000)
        report("Streaming 1,000 tokens a second to another engine", f"{3000 / len(made):.0f} tokens a commit")


@benchmark
async def other_engines(path):
    async with engine_on(path) as (engine, _), engine_on(path), kit.Engine(path) as client:
        delays = []
        for _ in range(40):
            run = await engine.start(wait(0))
            await asyncio.sleep(0.013)
            await (await client.get(run.id)).send(value, 1)
            delays.append(1000 * await timed(run.result()))
        report("A client's signal to the result", f"{statistics.median(delays):.0f} ms, {max(delays):.0f} ms at worst")
    async with engine_on(path), engine_on(path):
        report("Idle CPU of two engines that watch each other, together", await idle_cpu())


@kit.workflow
async def review_gate() -> int:
    draft = await add_one(0)
    try:
        return await value.receive(timeout=48 * HOUR)
    except TimeoutError:
        return await add_one(draft)


@kit.workflow
async def daily() -> int:
    total = 0
    for _ in range(365):
        await kit.sleep(DAY)
        total = await add_one(total)
    return total


@benchmark
async def sandbox(_):
    async def test(workflow, expected):
        async with Sandbox([workflow]) as box:
            check(await box.run(workflow()), expected)

    for title, workflow, expected in (("a 48-hour review gate", review_gate, 2), ("a year of daily steps", daily, 365)):
        seconds = statistics.median([await timed(test(workflow, expected)) for _ in range(9)])
        report(f"A whole sandbox test of {title}", f"{1000 * seconds:.1f} ms")


@kit.step
async def haul(load: bytes) -> None:
    await asyncio.sleep(0.15)


@kit.workflow(timeout=5)
async def freight(load: bytes) -> None:
    await haul(load)


async def queue_freight(path, count, size):
    async with kit.Engine(path, durability="process") as client:
        at_once = 1 if size else 1000
        for _ in range(count // at_once):
            await asyncio.gather(*(client.start(freight(bytes(size))) for _ in range(at_once)))


async def work_off(path, count, size):
    """Another process fills the database, so that the peak of memory is the worker's alone."""
    fill = f"import asyncio, benchmarks.scale as it; asyncio.run(it.queue_freight({path!r}, {count}, {size}))"
    subprocess.run([sys.executable, "-c", fill], check=True)
    began, waits = time.perf_counter(), []
    async with kit.Engine(path, [freight, chain]) as engine:
        while await engine.list(["pending", "running", "waiting"], freight, limit=1):
            await asyncio.sleep(0.5)
            waits.append(await timed(engine.run(chain(1))))
        seconds = time.perf_counter() - began
        assert not await engine.list(["failed", "timed_out", "blocked"])
    peak = next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    urgent = f"{1000 * statistics.median(waits):.0f} ms, {1000 * max(waits):.0f} at worst"
    report(
        f"A backlog of {count:,} runs of {size:,} bytes",
        f"{seconds:.0f} s in {peak // 1024} MB; another run takes {urgent}",
    )


@benchmark
async def long_backlog(path):
    await work_off(path, 100_000, 0)


@benchmark
async def heavy_backlog(path):
    await work_off(path, 100, 20_000_000)


START_UP = """
import time; began = time.perf_counter()
import asyncio, sys, kit
@kit.workflow
async def nothing(): pass
async def main():
    async with kit.Engine(sys.argv[1], [nothing]): print(time.perf_counter() - began)
asyncio.run(main())
"""


@benchmark
async def start_up(path):
    """With bytecode, as an installed package has."""
    compiled = {
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": f"{path}-bytecode",
    }
    times = [
        float(subprocess.check_output([sys.executable, "-c", START_UP, f"{path}{n}"], env=compiled)) for n in range(9)
    ]
    report("`import kit` and opening a new database", f"{1000 * statistics.median(times):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if len(names) > 1:  # A process each, so that none inherits another's memory.
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.scale", name], check=True)
        return
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        asyncio.run(BENCHMARKS[names[0]](os.path.join(folder, "app.db")))


if __name__ == "__main__":
    main()
