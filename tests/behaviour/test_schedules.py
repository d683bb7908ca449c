import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import kit
from kit._model.calendar import Calendar

from ..support import DAY, HOUR, MINUTE
from ..support.zones import RARE_ZONE, rare_zone_installed
from .common import echo, statuses

PARIS = ZoneInfo("Europe/Paris")


@kit.workflow
async def lasting(seconds: int) -> None:
    await kit.sleep(seconds)


async def starts(box, name=""):
    return [it.started_at for it in reversed(await box.engine.list(limit=1000)) if it.id.startswith(name)]


async def minutes(box, began):
    return [(at - began) / timedelta(minutes=1) for at in await starts(box)]


@pytest.mark.parametrize("began", [datetime(2030, 3, 30, tzinfo=UTC), datetime(2030, 10, 26, tzinfo=UTC)])
async def test_ticks_rise_strictly_across_daylight_saving_changes(open_box, began):
    async with open_box([echo], now=began) as box:
        await box.engine.schedule("hourly", echo("h"), cron="@hourly", tz="Europe/Paris")
        await box.engine.schedule("daily", echo("d"), cron="30 2 * * *", tz="Europe/Paris")
        await box.advance(25 * HOUR + 10 * MINUTE)
        await box.crash()
        await box.engine.schedule("daily", echo("d"), cron="30 2 * * *", tz="Europe/Paris")
        await box.advance(2 * DAY - 70 * MINUTE)
        assert await starts(box, "hourly") == [began + timedelta(hours=n) for n in range(1, 73)]
        days = [at.astimezone(PARIS).date() for at in await starts(box, "daily")]
        assert days == [began.date() + timedelta(days=n) for n in range(3)]


async def test_four_engines_start_one_run_a_tick(open_box):
    async with AsyncExitStack() as stack:
        boxes = [await stack.enter_async_context(open_box([echo], seed=seed)) for seed in range(4)]
        began = boxes[0].now
        await asyncio.gather(*(box.engine.schedule("s", echo("x"), every=HOUR, overlap="allow") for box in boxes))
        for _ in range(5):
            await asyncio.gather(*(box.advance(HOUR) for box in boxes))
        ids = sorted(await statuses(boxes[0]))
    assert ids == [f"s@{began + timedelta(hours=n):%Y-%m-%dT%H:%M:%SZ}" for n in range(1, 6)]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [("skip", [10, 40]), ("buffer", [10, 35]), ("allow", [10, 20, 30, 40, 50]), ("cancel", [10, 20, 30, 40, 50])],
)
async def test_overlap_policies(open_box, overlap, expected):
    async with open_box([lasting]) as box:
        began = box.now
        await box.engine.schedule("s", lasting(25 * MINUTE), every=10 * MINUTE, overlap=overlap)
        await box.advance(55 * MINUTE)
        assert await minutes(box, began) == expected
        assert len(await statuses(box, status="cancelled")) == (4 if overlap == "cancel" else 0)


@pytest.mark.parametrize("timing", [{"every": HOUR}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize(("catch_up", "expected"), [(0, []), (1, [30]), (3, [30, 31, 32])])
async def test_catch_up_is_bounded_and_does_not_overlap(open_box, timing, catch_up, expected):
    async with open_box([lasting]) as box:
        back = box.now + timedelta(days=1000)
        await box.engine.schedule("s", lasting(MINUTE), catch_up=catch_up, **timing)
        await box.crash(downtime=1000 * DAY + 30 * MINUTE)
        await box.advance(40 * MINUTE)
        assert await minutes(box, back) == [*expected, 60]


async def test_jitter_delays_each_start_by_a_different_amount(open_box):
    async with open_box([echo]) as box:
        began = box.now
        await box.engine.schedule("s", echo("x"), every=HOUR, jitter=MINUTE)
        await box.advance(5 * HOUR + MINUTE)
        delays = {offset % 60 for offset in await minutes(box, began)}
    assert len(delays) == 5
    assert max(delays) <= 1


async def test_a_schedule_can_be_listed_updated_and_removed(open_box):
    async with open_box([echo]) as box:
        await box.engine.schedule("s", echo("old"), every=HOUR)
        await box.engine.schedule("s", echo("new"), every=MINUTE)
        (info,) = await box.engine.schedules()
        assert (info.name, info.every, info.next_at) == ("s", 60, box.now + timedelta(minutes=1))
        await box.advance(MINUTE)
        assert [await box.engine.unschedule("s"), await box.engine.unschedule("s")] == [True, False]
        await box.advance(DAY)
        assert [await (await box.engine.get(id)).result() for id in await statuses(box)] == ["new"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"cron": "@daily", "tz": "Paris"}, "time zone"),
        ({"cron": "0 30 2 * * *"}, r"six fields.*'30 2 \* \* \*'.*every="),
        ({"cron": "0 9 * * * *"}, r"six fields.*'0 9 \* \* \*'"),
        ({"every": 0}, "longer than zero"),
        ({}, "either"),
        ({"every": 1, "overlap": "queue"}, "'buffer'"),
    ],
)
async def test_a_bad_schedule_is_refused_when_it_is_given(options, message):
    async with kit.Engine(":memory:") as engine:
        with pytest.raises(kit.UsageError, match=message):
            await engine.schedule("s", echo("x"), **options)


async def test_a_missed_tick_waits_for_a_run_that_the_outage_interrupted(open_box):
    async with open_box([lasting]) as box:
        began = box.now
        await box.engine.schedule("s", lasting(1), every=HOUR)
        await box.advance(HOUR)
        await box.crash(downtime=2 * HOUR + 5 * MINUTE)
        await box.advance(MINUTE)
        assert await minutes(box, began) == [60, 185]


async def test_a_stored_expression_with_six_fields_goes_on(open_box, monkeypatch):
    async with open_box([echo]) as box:
        began = box.now
        with monkeypatch.context() as patch:  # As kit 0.1.0 stored it.
            patch.setattr(Calendar, "checked", lambda cron, every, tz, now: Calendar(cron, every, tz))
            await box.engine.schedule("s", echo("x"), cron="30 * * * * *")
        await box.crash()
        await box.advance(2 * MINUTE)
        assert await minutes(box, began) == [0.5, 1.5]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_missing_zone_holds_up_only_its_schedule_until_it_is_installed(open_box, caplog, restart):
    async with open_box([echo]) as box:
        with rare_zone_installed():
            await box.engine.schedule("zoned", echo("z"), cron="@hourly", tz=RARE_ZONE)
            await box.engine.schedule("interval", echo("i"), every=HOUR, tz=RARE_ZONE)
        await box.advance(3 * HOUR + 10 * MINUTE)
        assert [len(await starts(box, name)) for name in ("interval", "zoned")] == [3, 0]
        interval, zoned = await box.engine.schedules()
        assert interval.error is None and RARE_ZONE in zoned.error
        (logged,) = caplog.records
        assert logged.levelname == "ERROR" and "'zoned'" in logged.message and RARE_ZONE in logged.message

        with rare_zone_installed():
            await (box.crash() if restart else box.advance(MINUTE))
            await box.advance(0)
            assert len(await starts(box, "zoned")) == 1
            await box.advance(HOUR)
            assert len(await starts(box, "zoned")) == 2
            assert [it.error for it in await box.engine.schedules()] == [None, None]


async def test_many_schedules_without_their_zone_do_not_crowd_out_the_rest(open_box):
    async with open_box([echo]) as box:
        with rare_zone_installed():
            for n in range(120):
                await box.engine.schedule(f"zoned {n}", echo("z"), cron="* * * * *", tz=RARE_ZONE)
        await box.engine.schedule("plain", echo("p"), every=2 * MINUTE)
        await box.advance(4 * MINUTE)
        assert len(await starts(box)) == 2


WITHOUT_ZONE_FILES = """
import asyncio, sys, zoneinfo
zoneinfo.reset_tzpath([])
{preparation}
import kit.testing

@kit.workflow
async def noop() -> None: ...

async def main():
    async with kit.testing.Sandbox([noop]) as box:
        await box.engine.schedule("s", noop(), {timing})
        await box.advance(60)
        assert len(await box.engine.list()) == 1

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("preparation", "timing"),
    [
        ("", "cron='* * * * *', tz='US/Eastern'"),
        ("sys.modules['tzdata'] = None", "cron='* * * * *'"),
        ("sys.modules['tzdata'] = None", "every=60"),
    ],
)
def test_a_host_without_zone_files(preparation, timing):
    subprocess.run(
        [sys.executable, "-c", WITHOUT_ZONE_FILES.format(preparation=preparation, timing=timing)], check=True
    )
