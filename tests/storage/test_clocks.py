"""The wall clock jumps, as when it is corrected or the machine wakes from sleep, and monotonic clocks differ."""

import asyncio
import os
import time
from datetime import UTC, datetime, timedelta

import pytest

import kit

from ..support import HOUR
from ..support.ledger import eventually
from ..support.sql import query
from ..support.workflows import job, number, reaches, serve, steps_of, worker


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


async def serve_in_a_container(database, ledger, offset, lease, wall_clock_stands_still=False):
    """Its monotonic clock is `offset` seconds from the host's, as in another time namespace."""
    monotonic_ns, wall_clock = time.monotonic_ns, time.time_ns()
    time.monotonic_ns = lambda: monotonic_ns() + offset * 10**9
    time.monotonic = lambda: time.monotonic_ns() / 10**9
    if wall_clock_stands_still:
        time.time_ns = lambda: wall_clock
    await serve(database, ledger, lease=lease)


async def container_in_a_step(database, ledger, spawn, **options):
    async with kit.Engine(database) as client:
        await client.start(job("go"), id="held")
    container = spawn(serve_in_a_container, database, **options)
    await ledger.shows("step", "held", "middle")
    return container


async def renewals(database, count):
    """Wait until the engines have renewed their leases so many times between them."""
    seen = set()

    async def enough():
        seen.add(frozenset(await query(database, "SELECT id, expires_at FROM kit_engines")))
        return len(seen) > count

    await eventually(enough)


@pytest.mark.parametrize(
    "clocks", [{"offset": -HOUR}, {"offset": HOUR}, {"offset": 0, "wall_clock_stands_still": True}], ids=str
)
async def test_engines_whose_clocks_differ_do_not_evict_each_other(sqlite_path, ledger, spawn, caplog, clocks):
    container = await container_in_a_step(sqlite_path, ledger, spawn, lease=2, **clocks)
    async with worker(sqlite_path, ledger, lease=2) as engine:
        await renewals(sqlite_path, 16)
        run = await engine.get("held")
        ledger.note("go")
        assert await run.result() == [container.pid] * 3
    assert "taken for dead" not in caplog.text + container.errors


@pytest.mark.parametrize("jumps_by", [0, -HOUR])
async def test_a_frozen_engine_loses_its_runs_whatever_the_clocks_show(sqlite_path, ledger, spawn, jump, jumps_by):
    container = await container_in_a_step(sqlite_path, ledger, spawn, offset=HOUR, lease=1)
    container.freeze()
    jump(jumps_by)
    ledger.note("go")
    async with worker(sqlite_path, ledger) as engine:
        assert await (await engine.get("held")).result(timeout=20) == [container.pid, os.getpid(), os.getpid()]


async def test_an_engine_is_held_to_its_own_lease_and_not_to_its_peers(database, ledger, spawn):
    container = await container_in_a_step(database, ledger, spawn, offset=0, lease=HOUR)
    async with worker(database, ledger, lease=0.5) as engine:
        await renewals(database, 20)
        ledger.note("go")
        assert await (await engine.get("held")).result() == [container.pid] * 3
