"""Several processes on one database, and what happens when one of them stops, dies or freezes."""

import asyncio
import os
import signal
import time

import pytest

import kit
from kit._engine.worker import watchdog

from ..support.ledger import Ledger, eventually
from ..support.workflows import collect, job, number, poison, reaches, serve, steps_of, work, worker


async def test_four_processes_drain_a_thousand_runs_and_each_step_runs_once(database, ledger, spawn):
    for _ in range(4):
        spawn(serve, database)
    await ledger.shows("serving", times=4)
    async with kit.Engine(database) as client:
        runs = await asyncio.gather(*(client.start(job(), id=f"job-{n}") for n in range(1000)))
        results = [await run.result() for run in runs]
    executions = [(run_id, name, pid) for run_id, name, pid, _ in ledger.entries("step")]
    assert sorted(executions) == sorted(
        (run.id, name, pid)
        for run, pids in zip(runs, results, strict=True)
        for name, pid in zip(["first", "middle", "last"], pids, strict=True)
    )
    assert len({pid for *_, pid in executions}) > 1


async def start_from_twenty_tasks(database, ledger):
    ledger.note("ready")
    await ledger.shows("set off")
    async with worker(database, ledger, grace=5) as engine:
        starts = (engine.start(job("go"), id=id) for id in ["recovering", "new"] for _ in range(20))
        runs = await asyncio.gather(*starts)
        ledger.note("started")
        for run in runs:
            ledger.note("result", run.id, str(await run.result()))


async def test_one_id_started_from_many_places_during_recovery_is_one_execution(database, ledger, spawn):
    first = spawn(serve, database)
    starters = [spawn(start_from_twenty_tasks, database) for _ in range(2)]
    async with kit.Engine(database) as client:
        await client.start(job("go"), id="recovering")
    await ledger.shows("step", "recovering", "middle")
    await ledger.shows("ready", times=2)
    first.kill()
    ledger.note("set off")
    await ledger.shows("started", times=2)
    ledger.note("go")
    for starter in starters:
        await starter.succeeds()
    assert ledger.count("result") == 80 and len(set(ledger.entries("result"))) == 2
    assert steps_of(ledger, "recovering") == ["first", "middle", "middle", "last"]
    assert steps_of(ledger, "new") == ["first", "middle", "last"]


async def hand_a_run_to(process, database, ledger):
    async with kit.Engine(database) as client:
        await client.start(job("go"), id="held")
    await ledger.shows("step", "held", "middle", process.pid)


@pytest.mark.parametrize("fate", ["stops", "is killed"])
async def test_an_engine_takes_over_without_waiting_for_a_lease(database, ledger, spawn, fate):
    a = spawn(serve, database, lease=3600)
    await hand_a_run_to(a, database, ledger)
    async with worker(database, ledger, lease=3600) as b:
        await b.run(collect(0))
        assert steps_of(ledger, "held") == ["first", "middle"]
        ledger.note("leave") if fate == "stops" else a.kill()
        await ledger.shows("step", "held", "middle", os.getpid())
        ledger.note("go")
        assert await (await b.get("held")).result() == [a.pid, os.getpid(), os.getpid()]
    assert steps_of(ledger, "held") == ["first", "middle", "middle", "last"]
    assert len({key for _, key in ledger.entries("step", "held", "middle")}) == 1


async def test_a_frozen_engine_loses_its_runs_and_its_late_writes_are_refused(database, ledger, spawn):
    a = spawn(serve, database, lease=1)
    await hand_a_run_to(a, database, ledger)
    a.freeze()
    ledger.note("go")  # So its step ends, and wants to be recorded, as soon as it thaws.
    async with worker(database, ledger) as b:
        run = await b.get("held")
        assert await run.result() == [a.pid, os.getpid(), os.getpid()]
        history = list(await run.history())
    a.thaw()
    async with kit.Engine(database) as client:
        assert await client.run(job()) == [a.pid] * 3  # It has joined again.
        assert await (await client.get("held")).history() == history
    assert steps_of(ledger, "held") == ["first", "middle", "middle", "last"]


@kit.step(concurrency=1)
async def one_at_a_time(gate: str) -> int:
    return await work("narrow", gate)


@kit.workflow
async def narrow(gate: str) -> int:
    return await one_at_a_time(gate)


async def serve_narrow(database, ledger):
    async with worker(database, ledger, narrow, lease=1) as engine:
        await engine.start(narrow("go"), id="ahead")
        await ledger.shows("step", "ahead")
        behind = await engine.start(narrow("go"), id="behind")
        await eventually(lambda: _has_started(behind))
        ledger.note("queued")
        await behind.result()
        await engine.run(job())


async def _has_started(run):
    return (await run.history()).open_calls


async def test_a_thawed_engine_starts_no_step_of_a_run_that_it_has_lost(database, ledger, spawn):
    a = spawn(serve_narrow, database)
    await ledger.shows("queued")
    a.freeze()
    ledger.note("go")
    async with worker(database, ledger, narrow) as b:
        assert await (await b.get("behind")).result() == os.getpid()
    a.thaw()
    await a.succeeds()
    assert steps_of(ledger, "behind") == ["narrow"]


async def test_a_host_that_blocks_its_loop_for_a_few_seconds_loses_nothing(database, ledger, spawn):
    async with worker(database, ledger) as engine:
        run = await engine.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        spawn(serve, database)
        await ledger.shows("serving")
        time.sleep(2)
        ledger.note("go")
        assert await run.result() == [os.getpid()] * 3
    assert steps_of(ledger, "held") == ["first", "middle", "last"]


async def test_starts_signals_and_results_cross_processes(database, ledger, spawn):
    spawn(serve, database)
    async with kit.Engine(database) as client:
        run = await client.start(collect(3), id="sum")
        for n in range(3):
            await reaches(run, "waiting")
            await run.send(number, n)
            await ledger.shows("step", "sum", f"got {n}")
        assert await run.result() == [0, 1, 2]


async def test_a_run_that_kills_its_process_blocks_and_its_neighbours_finish(database, ledger, spawn):
    async with kit.Engine(database) as client:
        healthy = [await client.start(job("go")) for _ in range(2)]
        culprit = await client.start(poison())
        healthy += [await client.start(job("go")) for _ in range(2)]
        process = spawn(serve, database)

        async def blocked_under_a_supervisor():
            nonlocal process
            if not process.alive:
                if ledger.count("poison") == 2:  # They have been in flight at enough crashes to be suspects.
                    ledger.note("go")
                process = spawn(serve, database)
            return (await culprit.info()).status == "blocked"

        await eventually(blocked_under_a_supervisor)
        for run in healthy:
            assert len(await run.result()) == 3
        with pytest.raises(kit.RunBlocked, match="its process died"):
            await culprit.result()
    assert process.alive and 3 <= ledger.count("poison") <= 8


@kit.workflow
async def spin() -> None:
    await work("before")
    while True: pass  # fmt: skip  # noqa: E701


async def test_a_workflow_that_spins_is_blocked_with_its_line(sqlite_path, ledger, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS", 1)
    with open(__file__) as source:
        line = next(n for n, text in enumerate(source, 1) if text.startswith("    while True: pass"))
    async with worker(sqlite_path, ledger, spin) as engine:
        neighbour = await engine.start(collect(1))
        with pytest.raises(kit.RunBlocked, match=rf"test_processes\.py:{line} in spin.*@kit\.step"):
            await engine.run(spin())
        await neighbour.send(number, 7)
        assert await neighbour.result() == [7]


@kit.step
async def freeze_own_process() -> None:
    kit.resource(Ledger).note("frozen", os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)


@kit.workflow
async def freezing() -> None:
    await freeze_own_process()


async def serve_freezing(database, ledger):
    async with worker(database, ledger, freezing, lease=0.5):
        await ledger.shows("leave")


async def test_a_step_that_freezes_every_engine_blocks_its_run(postgres_url, ledger, spawn):
    async with worker(postgres_url, ledger) as bystander:
        run = await bystander.start(freezing(), queue="default")
        for _ in range(4):
            spawn(serve_freezing, postgres_url)
        with pytest.raises(kit.RunBlocked, match="died or froze 4 times"):
            await run.result()
    assert ledger.count("frozen") == 4
