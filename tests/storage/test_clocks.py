"""The wall clock jumps, as when it is corrected or the machine wakes from sleep."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

import kit

from ..support import HOUR
from ..support.workflows import job, number, reaches, steps_of, worker


@pytest.fixture
def jump(monkeypatch):
    def jump(seconds):
        before = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: before() + seconds * 10**9)

    return jump


@kit.workflow
async def nap(seconds: float) -> list[datetime]:
    times = [kit.now()]
    await number.receive()
    times.append(kit.now())
    await asyncio.sleep(seconds)
    return [*times, kit.now()]


@kit.workflow
async def appointment(when: datetime) -> datetime:
    await kit.sleep_until(when)
    return kit.now()


async def test_after_a_jump_forward_the_timers_that_it_passed_fire_and_no_others(database, ledger, jump):
    async with worker(database, ledger, nap) as engine:
        passed, later = [await engine.start(nap(hours * HOUR), signal=(number, 0)) for hours in (1, 3)]
        for run in (passed, later):
            await reaches(run, "waiting")
        jump(2 * HOUR)
        _, began, woke = await passed.result(timeout=20)
        assert woke - began >= timedelta(hours=1)
        assert (await later.info()).status == "waiting"


async def test_after_a_jump_back_time_does_not_run_backwards_and_a_sleep_keeps_its_length(database, ledger, jump):
    async with worker(database, ledger, nap) as engine:
        run = await engine.start(nap(0.2))
        await reaches(run, "waiting")
        jump(-HOUR)
        began = time.monotonic()
        await run.send(number, 0)
        times = await run.result(timeout=20)
        assert time.monotonic() - began >= 0.2
        assert times == sorted(times)


async def test_after_a_jump_back_an_appointment_waits_for_the_clock(database, ledger, jump):
    when = datetime.now(UTC) + timedelta(seconds=HOUR)
    async with worker(database, ledger, appointment) as engine:
        run = await engine.start(appointment(when))
        await reaches(run, "waiting")
        jump(-HOUR)
        await engine.run(job())
        jump(HOUR + HOUR // 2)
        await engine.run(job())
        assert (await run.info()).status == "waiting"
        jump(HOUR)
        assert await run.result(timeout=20) >= when


async def test_a_jump_costs_no_engine_its_lease(database, ledger, jump):
    async with worker(database, ledger) as a:
        run = await a.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        jump(24 * HOUR)
        async with worker(database, ledger):
            await asyncio.sleep(0.8)  # Two looks at its peers, which is what expiring a lease takes.
            ledger.note("go")
            await run.result()
    assert steps_of(ledger, "held") == ["first", "middle", "last"]
