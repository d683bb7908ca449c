"""One workload on one engine, in a process of its own: `python -m benchmarks.workloads ENGINE WORKLOAD DATABASE`."""

import asyncio
import importlib
import os
import statistics
import sys
import time

REPLAYED = 2000


def check(result, expected):
    if result != expected:
        raise SystemExit(f"wrong result: {result!r} instead of {expected!r}")


async def run(contender, name, n):
    check(await contender.result(await contender.start(name, n)), n)


async def timed(awaitable):
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def concurrent(contender, runs=500):
    return runs / await timed(asyncio.gather(*(run(contender, "chain", 5) for _ in range(runs))))


async def fan_out(contender):
    return 300 / await timed(run(contender, "fan", 300))


async def sequential(contender):
    return 500 / await timed(run(contender, "chain", 500))


async def start_latency(contender):
    return 1000 * statistics.median([await timed(run(contender, "chain", 1)) for _ in range(200)])


async def signal_latency(contender):
    async def wake(handle):
        await contender.signal(handle, 7)
        check(await contender.result(handle), 7)

    times = []
    for _ in range(50):
        handle = await contender.start("wait", 0)
        await asyncio.sleep(0.02)  # Until it is waiting.
        times.append(await timed(wake(handle)))
    return 1000 * statistics.median(times)


async def idle(contender):
    """The baseline for counting system calls."""
    return 0


async def main(engine, workload, database):
    opened = importlib.import_module(f"benchmarks.contenders.on_{engine}").opened
    began = time.perf_counter()
    async with opened(database) as contender:
        if workload == "doom":
            await run(contender, "doomed", REPLAYED)
        elif workload == "replay":
            check(await contender.result(await contender.find()), REPLAYED)
            figure = 1000 * (time.perf_counter() - began)
        else:
            await concurrent(contender, runs=20)  # Warms up caches and lazy imports.
            figure = await globals()[workload](contender)
    print(figure, flush=True)
    os._exit(0)  # DBOS's threads take seconds to stop.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
