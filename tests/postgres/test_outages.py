"""A restarted server, a dropped connection and a lost acknowledgement neither lose nor double anything."""

import asyncio
import itertools
import os
import random

import pytest

import kit

from ..support import orders
from ..support.ledger import eventually
from ..support.sql import query
from ..support.workflows import collect, job, number, reaches, steps_of, worker
from .proxy import proxy_for


async def take_orders_during(trouble, url, ledger):
    """Checks that no caller sees an error, and returns the audit."""
    dice = random.Random(0)
    a, b = (kit.Engine(url, **orders.engine_options(ledger, dice)) for _ in "ab")

    async def customer(name):
        for n in itertools.takewhile(lambda _: not troubling.done(), itertools.count()):
            await orders.place(f"{name}{n}", lambda: dice.choice([a, b]), ledger, dice)

    async with a, b:
        troubling = asyncio.create_task(trouble())
        await asyncio.gather(troubling, *map(customer, "wxyz"))
        report = await orders.audit(a, ledger, patience=60)
    assert report.faults == [] and report.steps
    return report


async def progress(ledger):
    await ledger.shows("effect", times=ledger.count("effect") + 10)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_the_server_restarts(server, url, ledger, mode):
    async def restart():
        await progress(ledger)
        await asyncio.to_thread(server.stop, mode)
        await asyncio.to_thread(server.start)
        await progress(ledger)

    assert (await take_orders_during(restart, url, ledger)).rerun_in_flight == 0


@pytest.mark.parametrize("tell_server", [True, False])
async def test_connections_drop(url, ledger, tell_server):
    async def drop():
        for _ in range(4):
            await progress(ledger)
            proxy.drop_clients(tell_server)

    async with proxy_for(url) as proxy:
        await take_orders_during(drop, proxy.url, ledger)


async def test_an_engine_listens_again_though_the_server_holds_its_old_connections(url, ledger):
    async with proxy_for(url) as proxy, worker(proxy.url, ledger), kit.Engine(url) as client:
        proxy.drop_clients(tell_server=False)
        for _ in range(2):
            await (await client.start(job())).result(timeout=30)


@pytest.mark.parametrize("loss", ["answer", "request"])
async def test_every_other_commit_is_left_in_doubt(url, ledger, loss):
    commits = itertools.count()
    async with proxy_for(url) as proxy, worker(proxy.url, ledger) as engine:
        proxy.lose = lambda request: loss if b"INTO kit_receipts" in request and next(commits) % 2 == 0 else None
        run = await engine.start(collect(3), id="doubted")
        for n in range(3):
            await run.send(number, n)  # With no idempotency key, so a blind retry would double it.
        assert await run.result() == [0, 1, 2]
        assert not any(checkpoint.unread for checkpoint in await run.history())
    assert steps_of(ledger, "doubted") == ["got 0", "got 1", "got 2"]
    assert next(commits) > 5


async def test_a_writer_that_stalls_inside_a_statement_does_not_keep_its_locks(url, ledger):
    stalled = asyncio.Event()

    def stall(request):
        # Preparing a statement leaves the session "active", where the server's idle timeout does not apply.
        if b"FROM kit_keys" in request:
            stalled.set()
            return "the rest"
        return None

    async with proxy_for(url) as proxy, worker(url, ledger, lease=1) as engine, kit.Engine(proxy.url) as client:
        run = await engine.start(collect(2), id="locked")
        await reaches(run, "waiting")
        proxy.lose = stall
        stalling = asyncio.create_task((await client.get("locked")).send(number, 2, idempotency_key="k"))
        await stalled.wait()
        proxy.lose = lambda _: None
        await run.send(number, 1)
        await stalling
        assert sorted(await run.result()) == [1, 2]


async def test_an_engine_stops_if_the_server_has_lost_commits_that_it_confirmed(url, ledger):
    with pytest.raises(kit.StorageError, match="has lost commits"):
        async with proxy_for(url) as proxy, worker(proxy.url, ledger) as engine:
            await engine.run(job())
            await query(url, "UPDATE kit_receipts SET commits = commits - 1")  # As on a replica that lagged.
            proxy.drop_clients()
            await engine.run(job())
    async with worker(url, ledger) as engine:
        assert await engine.run(job()) == [os.getpid()] * 3


async def test_an_engine_closes_while_the_server_is_down(server, url, ledger):
    try:
        async with worker(url, ledger) as engine:
            await engine.start(job("go"), id="held")
            await ledger.shows("step", "held", "middle")
            await asyncio.to_thread(server.stop)
    finally:
        await asyncio.to_thread(server.start)
    ledger.note("go")
    async with worker(url, ledger) as engine:
        await eventually(lambda: engine.list(status="completed"))
    assert steps_of(ledger, "held") == ["first", "middle", "middle", "last"]
