"""`now`, `random`, `uuid`, `logger` and `current`, and the edges of sleeping."""

import asyncio
import logging
import math
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import kit
from kit.testing import Sandbox

from ..support import DAY, HOUR
from .common import after, echo, echoed, outcome, run_once

CENTURY = timedelta(days=36500)


def draw():
    return [kit.now(), kit.random().random(), kit.uuid()]


async def test_time_and_randomness_are_the_same_on_replay_and_differ_between_runs():
    @kit.workflow
    async def flow():
        drawn = [draw(), draw()]
        await echo(drawn)
        await asyncio.sleep(HOUR)
        return drawn

    async with Sandbox([flow]) as box:
        began, runs = box.now, [await box.start(flow()) for _ in range(2)]
        await box.crash(downtime=DAY)
        results = [await box.finish(run) for run in runs]
        assert results == echoed(box)
    times, numbers, ids = zip(*results[0], *results[1], strict=True)
    assert set(times) == {began}
    assert len(set(numbers)) == len(set(ids)) == 4
    assert {id.version for id in ids} == {4}


async def test_a_tasks_numbers_do_not_depend_on_how_tasks_interleave():
    async def drawn_after(*delays):
        async def branch(delay):
            await asyncio.sleep(delay)
            return draw()[1:]

        async def flow():
            return await asyncio.gather(*map(branch, delays))

        return await run_once(flow)

    first, second = await drawn_after(1, 2)
    assert first != second
    assert await drawn_after(2, 1) == [first, second]


async def test_now_shows_when_a_late_timer_was_delivered():
    @kit.workflow
    async def flow():
        await kit.sleep(1)
        return kit.now()

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        await box.crash(downtime=DAY)
        assert await box.finish(run) == box.now


async def test_the_logger_says_each_thing_once_with_the_run_id(caplog):
    @kit.step
    def threaded():
        kit.logger.info("in a step")

    @kit.workflow
    async def flow():
        kit.logger.info("before")
        await threaded()
        await asyncio.sleep(1)
        kit.logger.info("after", extra={"order": 7})

    caplog.set_level(logging.INFO, "kit.workflow")
    async with Sandbox([flow]) as box:
        run = await box.start(flow(), id="r")
        await box.crash()
        await box.finish(run)
    assert [(it.message, it.run_id) for it in caplog.records] == [("before", "r"), ("in a step", "r"), ("after", "r")]
    assert (caplog.records[-1].order, caplog.records[-1].funcName) == (7, "flow")


async def test_a_steps_key_lasts_through_retries_and_crashes_and_differs_for_each_call():
    seen = []

    @kit.step(retry=2)
    async def flaky():
        current = kit.current()
        seen.append((current.run_id, current.attempt, current.idempotency_key))
        await kit.sleep(HOUR)
        if current.attempt == 1:
            raise ConnectionError

    @kit.workflow
    async def flow():
        await flaky()
        await flaky()
        return kit.current().run_id

    async with Sandbox([flow]) as box:
        run = await box.start(flow(), id="r")
        await box.crash()
        assert await box.finish(run) == "r"
    one, two = dict.fromkeys(key for _, _, key in seen)
    assert seen == [("r", 1, one), ("r", 1, one), ("r", 2, one), ("r", 1, two), ("r", 2, two)]


async def test_a_workflow_has_no_idempotency_key():
    async def flow():
        return kit.current().idempotency_key

    with pytest.raises(kit.UsageError, match="only in a step"):
        await run_once(flow)


async def test_outside_a_run():
    before = datetime.now(UTC)
    assert before <= kit.now() <= datetime.now(UTC)
    assert kit.uuid() != kit.uuid()
    assert await after(0, "called directly") == "called directly"
    for needs_a_run in (kit.current, lambda: kit.patched("v2")):
        with pytest.raises(kit.UsageError, match="works only in"):
            needs_a_run()


@pytest.mark.parametrize("sleep", [kit.sleep, asyncio.sleep])
@pytest.mark.parametrize("seconds", [CENTURY.total_seconds(), 1e300, math.inf])
async def test_short_timers_fire_beside_a_very_long_one(sleep, seconds):
    async def flow():
        long = asyncio.create_task(sleep(seconds))
        await sleep(1)
        await sleep(DAY)
        return long.done()

    assert await outcome(flow) is False


@pytest.mark.parametrize(
    ("duration", "slept"), [(0, 0), (-5, 0), (-math.inf, 0), (1e-6, 1e-6), (CENTURY, CENTURY.total_seconds())]
)
async def test_how_long_a_sleep_takes(duration, slept):
    async def flow():
        began = kit.now()
        await kit.sleep(duration)
        return (kit.now() - began).total_seconds()

    assert await outcome(flow) == slept


@pytest.mark.parametrize("duration", [timedelta.max, 10**400], ids=["timedelta.max", "10**400"])
async def test_a_sleep_past_the_calendars_end_never_ends(duration):
    async def flow():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kit.sleep(duration), CENTURY.total_seconds())

    await run_once(flow)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kit.sleep(math.nan), "not nan"),
        (lambda: kit.sleep("5"), "not '5'"),
        (lambda: kit.sleep(1, jitter=math.nan), "jitter"),
        (lambda: asyncio.sleep(math.nan), "NaN"),
        (lambda: kit.sleep_until(datetime(2040, 1, 1)), "with a time zone"),
    ],
)
async def test_a_meaningless_time_raises_at_the_call(call, message):
    async def flow():
        with pytest.raises((kit.UsageError, ValueError), match=message):
            await call()
        await kit.sleep(1)

    await run_once(flow)


async def test_sleep_until():
    noon = datetime(2031, 7, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))

    async def flow():
        await kit.sleep_until(noon)
        await kit.sleep_until(datetime.min.replace(tzinfo=UTC))
        return kit.now()

    assert await outcome(flow) == noon


async def test_jitter_is_within_its_range_and_lasts_through_a_crash():
    async def flow():
        slept = []
        for _ in range(4):
            began = kit.now()
            await kit.sleep(100, jitter=10)
            slept.append((kit.now() - began).total_seconds())
        return slept

    slept = await outcome(flow)
    assert len(set(slept)) == 4
    assert all(100 <= seconds <= 110 for seconds in slept)
