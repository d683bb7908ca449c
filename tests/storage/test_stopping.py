"""However an engine is stopped, its runs are left as they were, and the process exits."""

import asyncio
import multiprocessing
import signal
import threading
import time
from contextlib import suppress

import pytest

import kit

from ..support.ledger import Ledger, eventually
from ..support.sql import is_postgres
from ..support.workflows import collect, job, number, reaches, steps_of, work, worker


@kit.workflow
async def guarded(wait: str) -> str:
    """Has a compensation to run and a child to terminate, should stopping ever count as a failure."""
    async with kit.Saga() as saga:
        saga.on_failure(work, "compensation")
        child = await kit.start(collect(1), id=f"child of {wait}")
        if wait == "timer":
            with suppress(TimeoutError):
                await number.receive(timeout=3600)
        elif wait == "signal":
            await number.receive()
        else:
            await work("slow", wait)
        await child.send(number, 1)
        await child.result()
    return wait


WAITS = ["short step", "long step", "timer", "signal"]


async def host(database, ledger, how):
    async def serve():
        async with worker(database, ledger, guarded, grace=1) as engine:
            runs = {wait: await engine.start(guarded(wait), id=wait) for wait in WAITS}
            await ledger.shows("step", times=2)
            for wait in ("timer", "signal"):
                await reaches(runs[wait], "waiting")
            ledger.note("ready")
            await ledger.shows("leave")

    async def end_the_short_step_during_the_grace_period():
        await ledger.shows("stopping")
        await asyncio.sleep(0.1)
        ledger.note("short step")

    helper = asyncio.create_task(end_the_short_step_during_the_grace_period())
    if how == "cancel":
        task = asyncio.create_task(serve())
        await ledger.shows("stopping")
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    else:
        await serve()
    await helper


@pytest.mark.parametrize(("how", "exit_code"), [("leave", 0), ("cancel", 0), ("SIGINT", -2), ("SIGTERM", -15)])
async def test_stopping_has_no_effect_on_runs(database, ledger, spawn, how, exit_code):
    process = spawn(host, database, how=how)
    await ledger.shows("ready")
    process.signal(getattr(signal, how)) if how.startswith("SIG") else ledger.note(how)
    ledger.note("stopping")
    assert await process.exit_code() == exit_code, process.errors
    assert how == "SIGINT" or process.errors == ""
    async with kit.Engine(database) as client:
        assert [info.status.closed for info in await client.list()] == [False] * 8
    ledger.note("long step")
    async with worker(database, ledger, guarded) as engine:
        for wait in WAITS:
            run = await engine.get(wait)
            if "step" not in wait:
                await run.send(number, 0)
            assert await run.result() == wait
    assert [steps_of(ledger, wait) for wait in WAITS] == [["slow"], ["slow", "slow"], [], []]


@kit.step
def block_a_thread() -> None:
    kit.resource(Ledger).note("in a thread")
    threading.Event().wait()


@kit.workflow
async def threaded() -> None:
    await block_a_thread()


async def careless_host(database, ledger, how):
    engine = worker(database, ledger, threaded, grace=0.1)
    if how == "raises in the block":
        async with engine:
            await _get_busy(engine, ledger)
            raise ZeroDivisionError("the real error")
    await _get_busy(await engine.__aenter__(), ledger)
    if how == "raises without closing":
        raise ZeroDivisionError("the real error")


async def _get_busy(engine, ledger):
    await engine.start(job("go"), id="held")
    await engine.start(threaded())
    await ledger.shows("step", "held", "middle")
    await ledger.shows("in a thread")


@pytest.mark.parametrize("how", ["never closes", "raises without closing", "raises in the block"])
async def test_a_careless_host_still_exits_with_its_own_error(database, ledger, spawn, how):
    process = spawn(careless_host, database, how=how)
    await ledger.shows("in a thread")
    assert await process.exit_code(seconds=15) == int("raises" in how)
    assert process.errors.splitlines()[-1:] == ["ZeroDivisionError: the real error"] * ("raises" in how)
    ledger.note("go")
    async with worker(database, ledger) as engine:
        await (await engine.get("held")).result()
    assert steps_of(ledger, "held") == ["first", "middle", "middle", "last"]


async def cancel_while_opening(database, ledger):
    async def enter():
        async with worker(database, ledger):
            opened.set()
            await asyncio.Event().wait()

    opened, delay = asyncio.Event(), 0.0
    while not opened.is_set():
        task = asyncio.create_task(enter())
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        delay = delay * 1.2 + 0.0002
    async with worker(database, ledger) as engine:
        await engine.run(job())


async def test_cancelling_at_any_point_of_opening_leaves_nothing_behind(database, spawn):
    process = spawn(cancel_while_opening, database)
    await process.succeeds()
    assert is_postgres(database) or process.errors == ""  # asyncpg logs a handshake that is cut short.


async def stuck_host(database, ledger):
    async with worker(database, ledger):
        ledger.note("ready")
        time.sleep(600)


async def test_a_second_sigterm_kills_at_once(sqlite_path, ledger, spawn):
    process = spawn(stuck_host, sqlite_path)
    await ledger.shows("ready")
    await eventually(lambda: process.signal(signal.SIGTERM) or not process.alive, seconds=5)
    assert await process.exit_code() == -signal.SIGTERM


async def test_the_hosts_own_sigterm_handler_is_left_alone(sqlite_path, ledger):
    def own(*_):
        ledger.note("own handler")

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        async with worker(sqlite_path, ledger):
            pass
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.signal(signal.SIGTERM, own)
        async with worker(sqlite_path, ledger) as engine:
            signal.raise_signal(signal.SIGTERM)
            await engine.run(job())
        assert signal.getsignal(signal.SIGTERM) is own and ledger.count("own handler") == 1
    finally:
        signal.signal(signal.SIGTERM, before)


async def terminate_a_forked_child(database, ledger):
    async with worker(database, ledger) as engine:
        child = multiprocessing.get_context("fork").Process(target=lambda: (ledger.note("forked"), time.sleep(600)))
        child.start()
        await ledger.shows("forked")
        child.terminate()
        await eventually(lambda: child.exitcode == -signal.SIGTERM, seconds=5)
        await engine.run(job())


async def test_a_forked_child_still_dies_of_sigterm(sqlite_path, spawn):
    await spawn(terminate_a_forked_child, sqlite_path).succeeds()
