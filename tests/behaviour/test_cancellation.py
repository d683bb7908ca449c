import asyncio
from contextlib import suppress

import pytest

import kit

from ..support import HOUR, MINUTE
from .common import go, note, notes, status, waiter, work


async def test_cancel_raises_once_and_clean_up_may_await_steps(open_box):
    @kit.workflow
    async def tidy() -> None:
        try:
            await go.receive()
        finally:
            await work(MINUTE)
            await note("tidied")

    async with open_box([tidy]) as box:
        run = await box.start(tidy())
        await run.cancel()
        await box.settle()
        await run.cancel()
        await box.crash()
        with pytest.raises(kit.RunCancelled):
            await box.finish(run)
        assert notes(box) == ["tidied"]


async def test_a_loop_of_short_steps_always_ends_cancelled(database):
    @kit.workflow
    async def busy() -> None:
        while True:
            await note("again")

    async with kit.Engine(database, [busy]) as engine:
        for offset in range(40):
            run = await engine.start(busy())
            waiting = asyncio.create_task(run.result())
            for _ in range(offset * 3):
                await asyncio.sleep(0)
            await run.cancel()
            with pytest.raises(kit.RunCancelled):
                await waiting


async def test_a_run_that_has_not_begun_closes_without_running(open_box):
    async with open_box([waiter]) as box:
        run = await box.start(waiter(), delay=HOUR)
        await run.cancel()
        await box.advance(2 * HOUR)
        assert (await status(run), notes(box)) == ("cancelled", [])


async def test_a_workflow_may_catch_the_cancel_and_complete(open_box):
    @kit.workflow
    async def stubborn() -> str:
        try:
            await work(HOUR)
        except asyncio.CancelledError:
            return await note("partial")
        return "whole"

    async with open_box([stubborn]) as box:
        run = await box.start(stubborn())
        await run.cancel()
        assert await box.finish(run) == "partial"


async def test_a_cancelled_step_is_awaited_journalled_and_not_restarted(open_box):
    @kit.step
    async def reluctant() -> str:
        try:
            await kit.sleep(HOUR)
        except asyncio.CancelledError:
            await kit.sleep(MINUTE)
        return "finished anyway"

    @kit.workflow
    async def caller() -> None:
        await reluctant()
        await note("unreachable")

    async with open_box([caller]) as box:
        recorded, crashed = await box.start(caller()), await box.start(caller())
        await recorded.cancel()
        await box.advance(MINUTE - 1)
        assert await status(recorded) == "running"
        await crashed.cancel()
        await box.advance(1)
        await box.crash()
        await box.settle()
        assert [await status(recorded), await status(crashed)] == ["cancelled"] * 2
        assert (await recorded.history())[-2].value == "finished anyway"
        assert (len(box.calls(reluctant)), notes(box)) == (2, [])


async def test_a_step_in_backoff_is_cancelled_at_once(open_box):
    @kit.step(retry=9)
    async def failing() -> None:
        raise OSError

    @kit.workflow
    async def caller() -> None:
        await failing()

    async with open_box([caller]) as box:
        run = await box.start(caller())
        await run.cancel()
        await box.settle()
        assert (await status(run), len(box.calls(failing))) == ("cancelled", 1)


async def test_terminate_runs_no_more_code(open_box):
    @kit.workflow
    async def tidy() -> None:
        try:
            await work(HOUR)
        finally:
            await note("tidied")

    async with open_box([tidy]) as box:
        run = await box.start(tidy())
        await run.terminate()
        await box.advance(2 * HOUR)
        with pytest.raises(kit.RunTerminated):
            await run.result()
        assert notes(box) == []


@pytest.mark.parametrize("action", ["cancel", "terminate"])
async def test_another_engine_can_stop_a_running_step(database, action):
    began, stopped = asyncio.Event(), asyncio.Event()

    @kit.step
    async def endless() -> None:
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @kit.workflow
    async def caller() -> None:
        await endless()

    async with kit.Engine(database, [caller]) as engine, kit.Engine(database) as client:
        run = await engine.start(caller())
        await began.wait()
        await getattr(await client.get(run.id), action)()
        await stopped.wait()
        with pytest.raises(kit.RunCancelled if action == "cancel" else kit.RunTerminated):
            await run.result()


async def test_leftover_tasks_are_cancelled_and_their_clean_up_awaited(open_box):
    async def background():
        try:
            await work(HOUR)
        finally:
            await note("background tidied")

    @kit.workflow
    async def hasty() -> str:
        task = asyncio.create_task(background())
        await work(MINUTE)
        return f"done, {task.done()}"

    async with open_box([hasty]) as box:
        assert await box.run(hasty()) == "done, False"
        assert notes(box) == ["background tidied"]


@kit.step
async def slow_to_stop() -> None:
    try:
        await kit.sleep(HOUR)
    finally:
        await kit.sleep(MINUTE)


async def in_a_timeout():
    with suppress(TimeoutError):
        async with asyncio.timeout(MINUTE):
            await slow_to_stop()


async def after_a_failed_task_group():
    async def fail():
        await note("")
        raise ValueError

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except* ValueError:
        pass


async def after_a_swallowed_cancel():
    asyncio.current_task().cancel()
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(1)


@pytest.mark.parametrize("earlier", [in_a_timeout, after_a_failed_task_group, after_a_swallowed_cancel])
async def test_an_earlier_cancel_does_not_spare_a_leftover_task(open_box, earlier):
    async def poll():
        await earlier()
        while True:
            await kit.sleep(HOUR)
            await note("polled")

    @kit.workflow
    async def hasty() -> bool:
        task = asyncio.create_task(poll())
        await kit.sleep(1.5 * MINUTE)
        return task.done()

    async with open_box([hasty], max_commits=100) as box:
        assert await box.run(hasty()) is False
        assert "polled" not in notes(box)


async def test_a_cancelled_fan_out_waits_past_its_deadline_for_its_steps_to_stop(open_box):
    @kit.workflow
    async def wide() -> None:
        await kit.fan_out([slow_to_stop()], timeout=1)

    async with open_box([wide]) as box:
        run = await box.start(wide())
        await run.cancel()
        await box.advance(MINUTE - 1)
        assert await status(run) == "running"
        await box.advance(1)
        assert await status(run) == "cancelled"
