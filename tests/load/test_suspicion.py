"""On a busy host, engines and runs are blamed for what they did, and for nothing else."""

import asyncio
import os
import threading
import time

import pytest

import kit
from kit._engine.worker import watchdog
from kit._store.postgres.database import Postgres
from kit._store.sqlite import Sqlite

from ..support.fixtures import ledger, spawn
from ..support.sql import query
from ..support.workflows import job, serve, steps_of, worker

__all__ = ["ledger", "spawn"]


@pytest.fixture
def before_each_commit(monkeypatch):
    """Takes an `async def`, which is given the database of the engine that commits."""

    def install(hook):
        for driver in (Sqlite, Postgres):

            async def transact(database, work, original=driver.transact):
                await hook(database)
                return await original(database, work)

            monkeypatch.setattr(driver, "transact", transact)

    return install


async def test_a_slow_engine_takes_over_from_a_frozen_one(database, ledger, spawn, before_each_commit):
    frozen = spawn(serve, database, lease=1)
    async with kit.Engine(database) as client:
        await client.start(job("go"), id="held")
    await ledger.shows("step", "held", "middle")
    frozen.freeze()
    async with asyncio.timeout(30), worker(database, ledger):
        before_each_commit(lambda _: asyncio.sleep(1))  # This stands for a large batch on a distant server.
        await ledger.shows("step", "held", "middle", os.getpid())
        ledger.note("go")


async def test_an_outage_longer_than_the_lease_evicts_nobody(database, ledger, before_each_commit, caplog):
    async with worker(database, ledger, lease=1) as first:
        run = await first.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        async with worker(database, ledger, lease=1):
            began, last_back = time.monotonic(), first._open("a test").committer.database

            async def outage(database):
                """The engine that owns the run finds the database again most of a second after the other."""
                await asyncio.sleep(began + (3.8 if database is last_back else 3) - time.monotonic())

            before_each_commit(outage)
            await first.run(job())
            ledger.note("go")
            await run.result()
            assert await query(database, "SELECT count(*) FROM kit_engines") == [(2,)]
    assert steps_of(ledger, "held") == ["first", "middle", "last"]
    assert "taken for dead" not in caplog.text


@pytest.fixture(params=["with thread clocks", "without"])
def impatient(request, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS", 1)
    if request.param == "without":
        monkeypatch.delattr(time, "pthread_getcpuclockid", raising=False)


async def test_a_run_is_not_blamed_for_threads_that_hog_the_gil(sqlite_path, impatient):
    began, ended = threading.Event(), threading.Event()

    def hog():
        began.wait()
        while not ended.is_set():
            sum(range(1000))

    @kit.workflow
    async def modest() -> None:
        began.set()
        wall, own = time.monotonic(), time.thread_time()
        while time.monotonic() - wall < 3.5 and time.thread_time() - own < 0.4:
            pass
        ended.set()

    hogs = [threading.Thread(target=hog) for _ in range(40)]
    for thread in hogs:
        thread.start()
    try:
        async with kit.Engine(sqlite_path, [modest]) as engine:
            await engine.run(modest())
    finally:
        began.set()
        ended.set()
        for thread in hogs:
            thread.join()


@kit.workflow
async def hold_the_loop(nap: float | None) -> None:
    while True:
        if nap is not None:
            time.sleep(nap)


@pytest.mark.parametrize("nap", [None, 0.01, 1.5])
async def test_a_run_that_spins_or_sleeps_is_blocked(sqlite_path, impatient, nap):
    async with kit.Engine(sqlite_path, [hold_the_loop]) as engine:
        with pytest.raises(kit.RunBlocked, match="held the event loop"):
            await engine.run(hold_the_loop(nap))
