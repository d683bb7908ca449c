"""Guarantees 2 and 3: a checkpointed step never runs again, and nothing gets ahead of its commit."""

import asyncio
import os

import kit

from ..support.workflows import job, serve, steps_of, work, worker
from .faults import retry_warning, table_refuses_rows


async def test_after_a_kill_only_the_step_in_flight_runs_again_and_with_its_key(database, ledger, spawn):
    first = spawn(serve, database)
    async with kit.Engine(database) as client:
        await client.start(job("go"), id="held")
    await ledger.shows("step", "held", "middle")
    first.kill()
    async with worker(database, ledger) as engine:
        await ledger.shows("step", "held", times=3)
        assert steps_of(ledger, "held") == ["first", "middle", "middle"], "a checkpointed step ran again"
        ledger.note("go")
        assert await (await engine.get("held")).result() == [first.pid, os.getpid(), os.getpid()]
    (_, key_before), (_, key_after) = ledger.entries("step", "held", "middle")
    assert key_before == key_after, "the step ran again under another key"


@kit.workflow
async def pair() -> None:
    await work("first", "go")
    await work("second")


async def test_a_step_waits_for_the_commit_of_the_one_before(database, ledger):
    async with worker(database, ledger, pair) as engine:
        run = await engine.start(pair(), id="held")
        await ledger.shows("step", "held", "first")
        with retry_warning() as warned:
            async with table_refuses_rows(database, "kit_journal"):
                ledger.note("go")
                await warned
                assert steps_of(ledger, "held") == ["first"], "a step started ahead of its commit"
        await run.result()
    assert steps_of(ledger, "held") == ["first", "second"]


async def test_a_result_waits_for_its_commit(database, ledger):
    async with worker(database, ledger) as engine:
        with retry_warning() as warned:
            async with table_refuses_rows(database, "kit_endings"):
                run = await engine.start(job())
                result = asyncio.create_task(run.result())
                await asyncio.wait([warned, result], return_when=asyncio.FIRST_COMPLETED)
                assert (await run.info()).status == "running"
                assert not result.done(), "the result was shown ahead of its commit"
        assert await result == [os.getpid()] * 3
