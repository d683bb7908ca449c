"""News for one waiter costs the same, however many others wait."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

import kit
from kit._engine.client import notifier

from ..support import HOUR
from ..support.ledger import eventually
from ..support.sql import query
from .costs import counting

double = kit.Request("double", int, int)
go = kit.Signal("go")


@kit.step
async def twice(number: int) -> int:
    return 2 * number


@kit.workflow
async def doubler(gated: bool = False) -> None:
    if gated:
        await go.receive()
    async for question in double:
        question.reply(await twice(question.value))


@kit.workflow
async def gate(steps: int = 0) -> int:
    await go.receive()
    return sum([await twice(1) for _ in range(steps)])


@kit.workflow
async def ticker(ticks: int) -> None:
    for _ in range(ticks):
        await go.receive()


@kit.workflow
async def joiner() -> int:
    return await (await kit.start(gate(1), id="shared")).result()


@pytest.fixture(params=["the same engine", "another engine"])
def open_client(request, database):
    @asynccontextmanager
    async def opened():
        async with kit.Engine(database, [doubler, gate, ticker], durability="process") as worker:
            if request.param == "the same engine":
                yield worker
            else:
                async with kit.Engine(database, durability="process") as client:
                    yield client

    return opened


async def unread(run, count):
    async def check():
        return sum(checkpoint.unread for checkpoint in await run.history()) == count

    await eventually(check)


def rows_beyond_sweeps(counts, began):
    """Sweeps read rows at a fixed rate, whatever happens."""
    return counts["rows"] - 4000 * (time.monotonic() - began)


async def test_many_asks_on_one_run(open_client):
    async with open_client() as client:
        run = await client.start(doubler(gated=True))
        asks = asyncio.gather(*(run.ask(double, n) for n in range(500)))
        await unread(run, 500)
        with counting() as counts:
            await run.send(go)
            assert await asks == [2 * n for n in range(500)]
    assert counts["queries"] < 8 * 500


async def test_many_waiters_for_the_result_of_one_busy_run(open_client):
    async with open_client() as client:
        run = await client.start(ticker(20))
        results = asyncio.gather(*(run.result() for _ in range(500)))
        with counting() as counts:
            for _ in range(20):
                await run.send(go)
                await unread(run, 0)
            await results
    assert counts["queries"] < 6 * 500


@pytest.mark.parametrize("wanted", ["results", "replies"])
async def test_waiters_on_many_runs(open_client, wanted):
    async with open_client() as client:
        call = gate if wanted == "results" else lambda: doubler(gated=True)
        runs = await asyncio.gather(*(client.start(call()) for _ in range(1000)))
        waits = [asyncio.create_task(run.result() if wanted == "results" else run.ask(double, 0)) for run in runs]
        await runs[0].send(go)  # It commits after the requests.
        assert await waits[0] == 0
        with counting() as counts:
            began = time.monotonic()
            for run, wait in zip(runs[1:31], waits[1:], strict=False):
                await run.send(go)
                assert await wait == 0
            assert rows_beyond_sweeps(counts, began) < 10_000
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)


@pytest.mark.parametrize("fate", ["closed long ago", "blocked", "deleted"])
async def test_a_sweep_finds_what_the_latest_news_does_not_show(database, fate, monkeypatch):
    monkeypatch.setattr(notifier, "_SWEPT_PER_SECOND", 50)
    async with kit.Engine(database) as client, kit.Engine(database) as other:
        runs = [await client.start(gate()) for _ in range(20)]
        waits = [asyncio.create_task(run.result()) for run in runs]
        for run, wait in zip(runs[:3], waits, strict=False):
            await (await other.get(run.id)).terminate()
            with pytest.raises(kit.RunTerminated):
                await wait
        update = "UPDATE kit_runs SET version = version + 1,"
        change, error = {
            "closed long ago": (f"{update} status = 'terminated', closed_at = 1, gate = NULL", kit.Error),
            "blocked": (f"{update} status = 'blocked'", kit.RunBlocked),
            "deleted": (f"{update} id = 'gone ' || id", kit.RunNotFound),
        }[fate]
        await query(database, f"{change} WHERE closed_at IS NULL")
        await other.start(gate())
        assert all(isinstance(it, error) for it in await asyncio.gather(*waits[3:], return_exceptions=True))


async def test_an_asker_learns_that_its_run_was_started_anew(database):
    async with kit.Engine(database) as client, kit.Engine(database) as other:
        run = await client.start(doubler(), id="renewed")
        ask = asyncio.create_task(run.ask(double, 1, idempotency_key="k"))
        await unread(run, 1)
        same = await other.get("renewed")
        await asyncio.gather(same.terminate(), other.start(doubler(), id="renewed", if_closed="restart"))
        with pytest.raises(kit.RunClosed):
            await ask


async def test_many_runs_join_one(open_box):
    async def bytes_to_join(box, count):
        with counting() as counts:
            runs = [await box.start(joiner()) for _ in range(count)]
        return runs, counts["bytes"] / count

    async with open_box([gate, joiner]) as box:
        shared = await box.start(gate(1), id="shared")
        first, early = await bytes_to_join(box, 20)
        later, late = await bytes_to_join(box, 180)
        assert late < 1.5 * early
        await shared.send(go)
        assert [await box.finish(run) for run in first + later] == [2] * 200


async def test_a_run_forgets_those_who_joined_it_and_left(open_box, database):
    async with open_box([gate, joiner]) as box:
        shared = await box.start(gate(1), id="shared")
        patient = [await box.start(joiner()) for _ in range(3)]
        for _ in range(100):
            await (await box.start(joiner())).terminate()
        assert (await query(database, "SELECT count(*) FROM kit_awaiters"))[0][0] <= 32
        await shared.send(go)
        assert [await box.finish(run) for run in patient] == [2] * 3
        assert await query(database, "SELECT count(*) FROM kit_awaiters") == [(0,)]


async def stored_keys(database):
    return (await query(database, "SELECT count(*) FROM kit_keys"))[0][0]


async def test_unkeyed_replies_are_deleted_and_keyed_ones_stay(open_client, database):
    async with open_client() as client:
        run = await client.start(doubler())
        assert await run.ask(double, 1, idempotency_key="kept") == 2
        for n in range(20):
            assert await run.ask(double, n) == 2 * n
        assert await run.ask(double, 99, idempotency_key="kept") == 2
        assert await stored_keys(database) == 1


async def test_an_unkeyed_ask_that_times_out_is_still_delivered_and_leaves_nothing(open_box, database):
    async with open_box([doubler]) as box:
        run = await box.start(doubler(gated=True))
        with pytest.raises(TimeoutError):
            await run.ask(double, 1, timeout=0)
        await run.send(go)
        await box.advance(0)
        assert [it.name for it in await run.history() if it.kind == "request"] == ["double"]
        assert await stored_keys(database) == 0


async def test_replies_that_their_askers_never_took_are_deleted_in_time(open_box, database):
    async with open_box([doubler]) as box:
        run = await box.start(doubler(gated=True), id="entity")
        async with kit.Engine(database) as client:
            asks = [asyncio.create_task((await client.get("entity")).ask(double, n)) for n in range(5)]
            await unread(run, 5)
        assert all(isinstance(it, kit.StorageError) for it in await asyncio.gather(*asks, return_exceptions=True))
        await run.send(go)
        assert await run.ask(double, 7, idempotency_key="kept") == 14
        assert await stored_keys(database) == 6
        await box.advance(2 * HOUR)
        assert await run.ask(double, 1) == 2
        assert await run.ask(double, 0, idempotency_key="kept") == 14
        assert await stored_keys(database) == 1


async def test_an_asker_whose_reply_is_gone_is_told_so(database):
    async with kit.Engine(database) as client, kit.Engine(database) as other:
        run = await client.start(doubler())
        ask = asyncio.create_task(run.ask(double, 1))
        await unread(run, 1)
        await query(database, "DELETE FROM kit_keys")
        await other.start(gate())
        with pytest.raises(TimeoutError, match="unread for an hour"):
            await ask
