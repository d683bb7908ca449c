"""Guarantees 4 and 5: replay does what the run did before, or blocks, and nothing takes effect twice."""

import asyncio

import pytest

import kit

from ..behaviour.common import echo, go, note, notes, number, work
from ..support import HOUR, MINUTE


@kit.step
async def shout(text: str) -> str:
    return text


@pytest.mark.parametrize("changed", [(shout, "hello"), (note, "bye")], ids=["another step", "other arguments"])
async def test_a_run_blocks_if_replay_makes_another_call(sandbox, changed):
    step, text = note, "hello"

    @kit.workflow
    async def greet() -> None:
        await step(text)
        await go.receive()

    async with sandbox([greet]) as box:
        run = await box.start(greet())
        step, text = changed
        await box.crash()
        await run.send(go)
        await box.settle()
        assert (await run.info()).status == "blocked", "the run went on"
        step, text = note, "hello"  # The sandbox replays the run as it closes.


@kit.workflow
async def race() -> list[str]:
    racers = [work(HOUR, "tortoise"), work(MINUTE, "hare")]
    finishers = [await racer for racer in asyncio.as_completed(racers)]
    await go.receive()
    return finishers


async def test_a_race_has_the_same_winner_after_a_crash(open_box):
    """No later call depends on the winner, so the check on calls cannot stand in for the order of events."""
    async with open_box([race]) as box:
        run = await box.start(race())
        await box.advance(2 * HOUR)
        await box.crash()
        await run.send(go)
        assert await box.finish(run) == ["hare", "tortoise"], "the race had another winner on replay"


@kit.workflow
async def alarm() -> int:
    rings = asyncio.Queue()  # Unlike a sleep, it would show a second firing.
    asyncio.get_running_loop().call_later(HOUR, rings.put_nowait, "rang")
    await note(await rings.get())
    await go.receive()
    return rings.qsize()


async def test_a_timer_fires_once_and_on_time_across_crashes(open_box):
    async with open_box([alarm]) as box:
        run = await box.start(alarm())
        await box.crash(downtime=HOUR - 1)
        assert notes(box) == [], "the timer fired early"
        await box.advance(1)
        assert notes(box) == ["rang"], "the timer did not fire"
        await box.crash(downtime=HOUR)
        await run.send(go)
        assert (await box.finish(run), notes(box)) == (0, ["rang"]), "the timer fired twice"


@kit.workflow
async def two_numbers() -> list[int]:
    return [await number.receive(), await number.receive()]


async def test_a_signal_that_was_received_does_not_come_again_after_a_crash(open_box):
    async with open_box([two_numbers]) as box:
        run = await box.start(two_numbers())
        await run.send(number, 1)
        await box.settle()
        await box.crash()
        await run.send(number, 2)
        assert await box.finish(run) == [1, 2], "a signal came twice"


@kit.workflow
async def parent() -> str:
    child = await kit.start(echo("hello"), id="child")
    await note(f"heard {await child.result()}")
    await go.receive()
    return await note("done")


async def test_a_child_starts_once_and_reports_once(open_box):
    async with open_box([parent, echo]) as box:
        run = await box.start(parent())
        assert notes(box) == ["hello", "heard hello"], "the child's result did not arrive"
        await (await box.engine.get("child")).delete()  # While it exists, a second start would only join it.
        await box.crash()
        await run.send(go)
        await box.finish(run)
        assert await box.engine.list(workflow=echo) == [], "the child was started again"
        assert notes(box) == ["hello", "heard hello", "done"]
