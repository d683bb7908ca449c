"""Unlike SQLite's, PostgreSQL's writers run at once. Each engine here has a connection of its own."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

import kit

from ..support.ledger import Ledger, eventually
from ..support.sql import outside_connection, query
from ..support.workflows import collect, job, number, reaches, steps_of, worker

progress = kit.Feed("progress", int)
QUEUES = [kit.RunQueue("three", concurrency=3), kit.RunQueue("keyed", per_key=1), kit.RunQueue("slow", rate=(5, 3600))]


@kit.workflow
async def relay(count: int) -> list[int]:
    numbers = []
    for _ in range(count):
        numbers.append(await number.receive())
        progress.publish(numbers[-1])
    return numbers


@kit.workflow
async def parent_of(child_id: str, policy: str) -> None:
    await kit.start(relay(1), id=child_id, on_parent_close=policy)
    await number.receive()


@kit.workflow
async def family(size: int) -> int:
    return sum(len(pids) for pids in await asyncio.gather(*(job() for _ in range(size))))


@kit.step
async def occupy(key: str) -> None:
    kit.resource(Ledger).note("in and out", key, kit.current().run_id, +1)
    await asyncio.sleep(0.01)
    kit.resource(Ledger).note("in and out", key, kit.current().run_id, -1)


@kit.workflow
async def occupant(key: str) -> None:
    await occupy(key)


@pytest.fixture
async def engines(postgres_url, ledger, caplog):
    async with AsyncExitStack() as stack:
        workflows = relay, parent_of, family, occupant
        yield [await stack.enter_async_context(worker(postgres_url, ledger, *workflows, queues=QUEUES)) for _ in "abc"]
    assert [record.getMessage() for record in caplog.get_records("call")] == []  # Conflicts stay out of sight.


async def test_a_signal_that_races_a_park_wakes_the_run(engines, postgres_url):
    async def one(index):
        dice = random.Random(index)
        await engines[index % 3].start(relay(8), id=str(index))
        run = await client.get(str(index))
        for n in range(8):
            await asyncio.sleep(dice.uniform(0, 0.01))
            await run.send(number, n)
        return await run.result()

    async with kit.Engine(postgres_url) as client:
        assert await asyncio.gather(*map(one, range(30))) == [list(range(8))] * 30


async def test_signals_from_several_writers_arrive_once_and_readers_miss_none(engines):
    run = await engines[0].start(relay(150), id="busy")

    async def send(engine, first):
        for n in range(first, first + 50):
            await (await engine.get("busy")).send(number, n)

    async def follow(engine):
        return [entry.value async for entry in (await engine.get("busy")).stream(progress)]

    *followed, _, _, _ = await asyncio.gather(*map(follow, engines), *map(send, engines, (0, 100, 200)))
    numbers = await run.result()
    assert followed == [numbers] * 3
    assert sorted(numbers, key=lambda n: n // 100) == [first + n for first in (0, 100, 200) for n in range(50)]


async def test_one_idempotency_key_from_several_writers_is_one_signal(engines):
    await engines[0].start(relay(30), id="busy")
    runs = [await engine.get("busy") for engine in engines]
    for n in range(30):
        await asyncio.gather(*(run.send(number, n, idempotency_key=str(n)) for run in runs))
    assert await runs[0].result() == list(range(30))


async def test_a_run_whose_number_commits_out_of_order_is_still_found(engines, postgres_url):
    hold_up = "BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NEW; END"
    async with outside_connection(postgres_url) as execute, kit.Engine(postgres_url) as client:
        await execute(f"CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS '{hold_up}'")
        when = "BEFORE INSERT ON kit_runs FOR EACH ROW WHEN (NEW.id = 'slow')"
        await execute(f"CREATE TRIGGER slow {when} EXECUTE FUNCTION hold_up()")
        await execute("SELECT pg_advisory_lock(7)")
        slow = asyncio.create_task(client.start(relay(0), id="slow"))
        await eventually(lambda: execute("SELECT 1 FROM pg_locks WHERE objid = 7 AND NOT granted"))
        await engines[0].run(relay(0), id="quick")
        await execute("SELECT pg_advisory_unlock(7)")
        assert await (await slow).result() == []
        assert [info.id for info in await client.list()] == ["quick", "slow"]


@pytest.mark.parametrize(("policy", "imposed"), [("terminate", "terminated"), ("cancel", "cancelled")])
async def test_a_child_closes_as_its_parent_closes(engines, policy, imposed):
    async def one(index):
        parent = await engines[0].start(parent_of(f"child {index}", policy))
        await eventually(lambda: engines[1].list(parent=parent.id, status="waiting"))
        child = await engines[1].get(f"child {index}")
        sent, _ = await asyncio.gather(child.send(number, 1), parent.send(number, 1), return_exceptions=True)
        await parent.result()
        (outcome,) = await asyncio.gather(child.result(), return_exceptions=True)
        assert (await child.info()).status == ("completed" if outcome == [1] else imposed)
        assert sent is None or isinstance(sent, kit.RunClosed)

    await asyncio.gather(*map(one, range(20)))


async def test_children_on_several_engines_all_report_to_their_parents(engines, ledger):
    assert await asyncio.gather(*(engines[n % 3].run(family(30)) for n in range(6))) == [90] * 6
    assert ledger.count("step") == 540


def most_at_once(entries):
    inside = most = 0
    for _, change in entries:
        inside += change
        most = max(most, inside)
    return most


async def test_engines_that_admit_to_one_queue_keep_its_concurrency(engines, ledger):
    await asyncio.gather(*(engines[n % 3].run(occupant("any"), queue="three") for n in range(60)))
    assert ledger.count("in and out") == 120
    assert most_at_once(ledger.entries("in and out", "any")) == 3


async def test_engines_that_admit_to_one_queue_keep_each_keys_order(engines, ledger):
    async def line(key):
        runs = [await engines[n % 3].start(occupant(key), queue="keyed", queue_key=key) for n in range(12)]
        await runs[-1].result()
        assert ledger.entries("in and out", key) == [(run.id, change) for run in runs for change in (+1, -1)]

    await asyncio.gather(*map(line, "wxyz"))


async def test_engines_that_admit_to_one_queue_keep_its_rate(engines):
    await asyncio.gather(*(engines[n % 3].start(relay(0), queue="slow") for n in range(30)))

    async def five_are_done():
        return len(await engines[0].list(status="completed")) >= 5

    await eventually(five_are_done)
    await asyncio.gather(*(engine.run(job()) for engine in engines))
    assert len(await engines[0].list(status="pending")) == 25


async def test_a_deadlock_is_retried_out_of_sight(engines, postgres_url):
    parent = await engines[0].start(parent_of("child", "terminate"), id="parent")
    await eventually(lambda: engines[0].list(parent="parent", status="waiting"))
    await reaches(parent, "waiting")
    async with outside_connection(postgres_url) as execute:
        await execute("BEGIN")
        await execute("SELECT FROM kit_runs WHERE id = 'child' FOR UPDATE")
        terminating = asyncio.create_task(parent.terminate())  # Locks the parent, then wants the child.
        await eventually(lambda: execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        await execute("SELECT FROM kit_runs WHERE id = 'parent' FOR UPDATE")
        await execute("COMMIT")
    await terminating
    assert [info.status for info in await engines[1].list()] == ["terminated"] * 2


@pytest.mark.parametrize("conflict", ["serialization_failure", "deadlock_detected"])
async def test_a_transaction_that_the_server_rolls_back_is_retried(engines, postgres_url, ledger, conflict):
    body = f"BEGIN IF nextval('tries') % 2 = 1 THEN RAISE {conflict}; END IF; RETURN NULL; END"
    await query(postgres_url, "CREATE SEQUENCE tries")
    await query(postgres_url, f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $${body}$$")
    await query(postgres_url, "CREATE TRIGGER fail AFTER INSERT ON kit_journal EXECUTE FUNCTION fail()")
    assert await engines[0].run(collect(1), id="tried", signal=(number, 5)) == [5]
    assert steps_of(ledger, "tried") == ["got 5"]
    assert (await query(postgres_url, "SELECT last_value FROM tries"))[0][0] > 3
