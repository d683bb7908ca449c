"""Guarantee 6: a run has one owner at a time, and the database refuses a stale owner's writes."""

import os
import time

import pytest

import kit

from ..support.ledger import Ledger
from ..support.workflows import job, number, steps_of, worker


@kit.step
async def contested() -> int:
    """Its first execution freezes its whole engine. That one's outcome is then ready before any news can be."""
    ledger = kit.resource(Ledger)
    is_first = not ledger.count("began")
    ledger.note("began")
    if is_first:
        while not ledger.count("thaw"):
            time.sleep(0.01)
    else:
        await ledger.shows("go")
    return os.getpid()


@kit.workflow
async def prize() -> int:
    return await contested()


async def freeze_in_a_step(database, ledger):
    async with worker(database, ledger, prize, lease=0.5, grace=30) as engine:
        await engine.start(prize(), id="prize")
        await ledger.shows("thaw")


@pytest.mark.parametrize("fate", ["taken over", "replaced"])
async def test_a_stale_write_is_refused_while_another_engine_is_in_the_same_step(database, ledger, spawn, fate):
    """The run is open and owned, and its journal has room for the stale turn, so only fencing can refuse it.

    A run that was taken over differs only in its epoch. One that was replaced differs only in its seed.
    """
    stale = spawn(freeze_in_a_step, database)
    await ledger.shows("began")
    if fate == "replaced":
        async with kit.Engine(database) as client:
            await (await client.get("prize")).terminate()
    async with worker(database, ledger, prize) as engine:
        run = await engine.start(prize(), id="prize", if_closed="restart")
        await ledger.shows("began", times=2)
        ledger.note("thaw")
        await stale.succeeds()  # An engine writes what it has before it closes.
        assert stale.pid not in [it.value for it in await run.history()], "the stale owner's write was accepted"
        ledger.note("go")
        assert await run.result() == os.getpid()


async def test_a_signal_does_not_hand_an_executing_run_to_another_engine(database, ledger):
    async with worker(database, ledger) as owner:
        run = await owner.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        await run.send(number, 1)
        async with worker(database, ledger) as other:  # It looks for work as it opens.
            await other.run(job())  # By its end, this engine has begun whatever else it took.
            assert steps_of(ledger, "held") == ["first", "middle"], "two engines are executing the run"
            ledger.note("go")
            await run.result()
