import asyncio
import time
import uuid
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest

import kit
from kit.testing import Sandbox, Stalled

from ..behaviour.common import echo, go, note, status, waiter, work
from ..support import DAY, HOUR


def running(step, *args):
    @kit.workflow
    async def caller():
        return await step(*args)

    return caller


async def test_advance_stops_at_each_timer_on_the_way():
    monday = datetime(2031, 6, 2, tzinfo=UTC)

    @kit.workflow
    async def daily() -> None:
        while True:
            await kit.sleep(DAY)
            await note(f"{kit.now():%a}")

    async with Sandbox([daily], now=monday) as box:
        await box.start(daily())
        await box.advance(timedelta(days=3, hours=1))
        assert box.calls(note) == [{"text": "Tue"}, {"text": "Wed"}, {"text": "Thu"}]
        assert box.now == monday + timedelta(days=3, hours=1)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_step_that_takes_real_time_beats_a_timer(in_thread):
    slow = kit.step(lambda: time.sleep(0.2), name="slow") if in_thread else None

    @kit.step
    async def slow_async() -> None:
        await asyncio.sleep(0.2)

    @kit.workflow
    async def race() -> str:
        await asyncio.wait_for((slow or slow_async)(), HOUR)
        return "the step"

    async with Sandbox([race]) as box:
        assert await box.run(race()) == "the step"


async def test_time_can_move_under_a_step_when_asked():
    @kit.step(timeout=HOUR)
    async def stuck() -> None:
        await asyncio.Event().wait()

    async with Sandbox([workflow := running(stuck)]) as box:
        run = await box.engine.start(workflow())
        await box.advance(HOUR, wait_for_steps=False)
        with pytest.raises(kit.StepTimeout):
            await run.result()


@pytest.mark.parametrize("mock", [lambda _: "mocked", AsyncMock(return_value="mocked"), lambda *, text: "mocked"])
async def test_a_mock_replaces_a_step(mock):
    async with Sandbox([echo], mocks={note: mock}) as box:
        assert await box.run(echo("real")) == "mocked"
        assert box.calls(note) == [{"text": "real"}]


async def test_a_mock_replaces_a_child_and_sleeps_on_the_fake_clock():
    async def slow_child(label):
        await kit.sleep(DAY)
        return label.upper()

    async with Sandbox([parent := running(waiter, "a")], mocks={waiter: slow_child}) as box:
        began = box.now
        assert await box.run(parent()) == "A"
        assert (box.calls(waiter), box.now - began) == ([{"label": "a"}], timedelta(days=1))


async def test_a_mocks_result_is_checked_against_the_real_annotation():
    async with Sandbox([echo], mocks={note: lambda text: 5}) as box:
        with pytest.raises(kit.PayloadError, match=r"result of note\(\)"):
            await box.run(echo("x"))


async def test_calls_counts_executions_across_crashes_but_not_replays():
    @kit.workflow
    async def job() -> None:
        await note("once")
        await work(HOUR)

    async with Sandbox([job]) as box:
        run = await box.start(job())
        await box.crash()
        await box.finish(run)
        assert box.calls(note) == [{"text": "once"}]
        assert box.calls(work) == [{"seconds": HOUR, "label": ""}] * 2


@pytest.mark.parametrize("bare", [False, True])
async def test_a_run_that_cannot_move_raises_stalled_with_its_wait_and_line(bare):
    async with Sandbox([parent := running(waiter), waiter]) as box:
        run = await box.start(parent())
        with pytest.raises(Stalled, match=r"(?s)child waiter.*in caller.*signal 'go'.*common\.py:\d+ in waiter"):
            await (run.result() if bare else box.finish(run))


async def test_a_bare_wait_is_not_stalled_while_the_test_supplies_input():
    async with Sandbox([waiter]) as box:
        run = await box.start(waiter("a"))
        assert await asyncio.gather(run.result(), run.send(go)) == ["a", None]


@pytest.mark.parametrize("pause", [0, DAY])
async def test_finish_gives_up_on_a_run_that_loops_for_ever(pause):
    @kit.workflow
    async def endless() -> None:
        while True:
            await kit.sleep(pause)
            await note("")

    async with Sandbox([endless], max_commits=200) as box:
        with pytest.raises(Stalled, match="200 commits"):
            await box.run(endless())


async def test_a_step_that_never_ends_raises_stalled():
    @kit.step
    async def stuck() -> None:
        await asyncio.Event().wait()

    async with Sandbox([workflow := running(stuck)], patience=0.05) as box:
        with pytest.raises(Stalled, match=r"step stuck, at .*test_sandbox\.py"):
            await box.run(workflow())


@pytest.mark.parametrize("where", ["argument", "result", "earlier history"])
async def test_leaving_fails_a_run_that_would_not_replay(where):
    @kit.workflow
    async def careless(first: bool = True) -> str:
        if where == "result":
            return str(uuid.uuid4())
        if first:
            await note(str(uuid.uuid4()))
        if first and where == "earlier history":
            kit.continue_as_new(careless(False))
        return ""

    with pytest.raises(AssertionError, match=r"kit\.uuid"):
        async with Sandbox([careless]) as box:
            assert await status(await box.start(careless())) == "completed"


async def test_the_same_seed_gives_the_same_random_values():
    @kit.workflow
    async def draw() -> str:
        return f"{kit.uuid()} {kit.random().random()} {kit.current().run_id}"

    async def drawn(seed):
        async with Sandbox([draw], seed=seed) as box:
            return await box.run(draw())

    assert await drawn(1) == await drawn(1) != await drawn(2)
