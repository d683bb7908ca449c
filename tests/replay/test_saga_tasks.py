"""What a saga does about the tasks that its block started."""

import asyncio
from contextlib import suppress

import anyio
import pytest

import kit
from kit.testing import Sandbox

from ..behaviour.common import go, note, notes, work
from ..behaviour.test_sagas import explode
from ..support import HOUR, MINUTE


async def book_slowly(label):
    try:
        await work(HOUR)
        await note(f"book {label}")
    finally:
        await work(MINUTE)
        await note(f"stopped {label}")


async def fail_beside(*others):
    async def fail():
        await kit.sleep(MINUTE)
        await explode("no car")

    await asyncio.gather(fail(), *others)


@pytest.mark.parametrize("how", ["a sibling fails", "the run is cancelled"])
async def test_the_tasks_of_the_block_have_stopped_before_anything_is_undone(how):
    async def in_a_saga_of_its_own():
        async with kit.Saga() as inner:
            inner.on_failure(note, "undo inner")
            inner.on_failure(work, 5 * MINUTE)
            await asyncio.gather(book_slowly("inner"), go.receive())

    @kit.workflow
    async def package() -> None:
        outsider = asyncio.create_task(work(2 * HOUR))
        try:
            async with kit.Saga() as saga:
                saga.on_failure(note, "undo outer")
                await fail_beside(book_slowly("outer"), in_a_saga_of_its_own())
        finally:
            await outsider
            await note("outsider finished")

    async with Sandbox([package]) as box:
        run = await box.start(package())
        if how == "the run is cancelled":
            await run.cancel()
        with pytest.raises(ValueError if how == "a sibling fails" else kit.RunCancelled):
            await box.finish(run)
        assert sorted(notes(box)[:2]) == ["stopped inner", "stopped outer"]
        assert notes(box)[2:] == ["undo inner", "undo outer", "outsider finished"]


async def test_a_saga_that_succeeds_leaves_its_tasks_alone():
    @kit.workflow
    async def package() -> str:
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo")
            later = asyncio.create_task(work(HOUR, "done"))
        return await later

    async with Sandbox([package]) as box:
        assert await box.run(package()) == "done"


async def test_a_task_group_outside_the_block_is_not_cancelled():
    @kit.workflow
    async def package() -> None:
        async with anyio.create_task_group() as group:
            with suppress(ValueError):
                async with kit.Saga() as saga:
                    saga.on_failure(note, "undo")
                    group.start_soon(book_slowly, "outside")
                    await explode("no car")
                await note("unreachable")
            await note("handled")

    async with Sandbox([package]) as box:
        await box.run(package())
        assert notes(box) == ["undo", "handled", "book outside", "stopped outside"]


async def test_a_task_group_in_a_task_of_the_block_is_stopped():
    async def grouped():
        async with anyio.create_task_group() as group:
            group.start_soon(work, HOUR)
        await note("too late")

    @kit.workflow
    async def package() -> None:
        with suppress(ValueError):
            async with kit.Saga() as saga:
                saga.on_failure(note, "undo")
                await fail_beside(grouped())
        await kit.sleep(2 * HOUR)

    async with Sandbox([package]) as box:
        await box.run(package())
        assert notes(box) == ["undo"]


@pytest.mark.parametrize("enclosed", [True, False])
async def test_a_saga_under_wait_for_is_undone_though_it_is_cancelled_twice(enclosed):
    async def inner():
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo inner")
            saga.on_failure(work, HOUR)
            await go.receive()

    @kit.workflow
    async def package() -> None:
        async with kit.Saga() as saga, asyncio.timeout(2 * MINUTE):
            if enclosed:
                saga.on_failure(note, "undo outer")
            await asyncio.wait_for(inner(), MINUTE)

    async with Sandbox([package]) as box:
        with pytest.raises(TimeoutError):
            await box.run(package())
        assert notes(box) == ["undo inner", "undo outer"][: 1 + enclosed]


async def test_a_task_that_carries_on_after_its_clean_up_is_cancelled_then():
    async def poll():
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(MINUTE / 2):
                    await book_slowly("poll")

    @kit.workflow
    async def package() -> None:
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo")
            await fail_beside(poll())

    async with Sandbox([package]) as box:
        run = await box.start(package())
        await box.advance(HOUR)
        assert (await run.info()).status == "failed"
        assert set(notes(box)[:-1]) == {"stopped poll"} and notes(box)[-1] == "undo"


async def test_a_compensation_that_awaits_a_stopped_task_does_not_skip_the_rest():
    async def undo_booking(booking):
        await note(f"undo {await booking}")

    @kit.workflow
    async def package() -> None:
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo first")
            saga.on_failure(undo_booking, asyncio.create_task(work(HOUR)))
            await explode("no car")

    async with Sandbox([package]) as box:
        with pytest.raises(kit.CompensationError, match="undo_booking raised CancelledError"):
            await box.run(package())
        assert notes(box) == ["undo first"]


@pytest.mark.parametrize("drive", [lambda it: asyncio.wait_for(it, HOUR), asyncio.ensure_future])
async def test_a_saga_in_a_generator_does_not_wait_for_the_task_that_drives_it(drive):
    async def stages():
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo")
            yield
            await explode("no car")

    @kit.workflow
    async def package() -> None:
        generator = stages()
        await anext(generator)
        await drive(anext(generator))

    async with Sandbox([package]) as box:
        with pytest.raises(ValueError, match="no car"):
            await box.run(package())
        assert notes(box) == ["undo"]


@pytest.mark.parametrize("enclosed", [True, False])
async def test_the_failed_compensation_of_a_stopped_task_is_reported(caplog, enclosed):
    async def inner():
        async with kit.Saga() as saga:
            saga.on_failure(explode, "cannot undo")
            await go.receive()

    @kit.workflow
    async def package() -> None:
        async with kit.Saga() as saga:
            if enclosed:
                saga.on_failure(note, "undo outer")
            await fail_beside(inner())

    async with Sandbox([package]) as box:
        with pytest.raises(kit.CompensationError if enclosed else ValueError) as raised:
            await box.run(package())
    assert ("cannot undo" in str(raised.value)) == enclosed
    assert sum("the compensation explode raised" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("how", ["under wait_for", "in a generator"])
@pytest.mark.parametrize("clean_up", ["a compensation", "a task"])
async def test_an_inner_saga_does_not_stop_its_callers_clean_up(how, clean_up):
    async def ship():
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo inner")
            await book_slowly("inner")

    async def stages():
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo inner")
            yield
            await book_slowly("inner")

    async def refund():
        await work(HOUR)
        await note("refund")

    async def begin():
        if how == "under wait_for":
            async with asyncio.timeout(1.5 * MINUTE):
                await asyncio.wait_for(ship(), MINUTE)
        else:
            generator = stages()
            await anext(generator)
            shipping = asyncio.ensure_future(anext(generator))
            await kit.sleep(MINUTE)
            shipping.cancel()
            raise TimeoutError

    @kit.workflow
    async def package() -> None:
        if clean_up == "a compensation":
            async with kit.Saga() as saga:
                saga.on_failure(refund)
                await begin()
        try:
            await begin()
        finally:
            await asyncio.create_task(refund())

    async with Sandbox([package]) as box:
        with pytest.raises(TimeoutError):
            await box.run(package())
        assert notes(box)[-2:] == ["undo inner", "refund"]


async def test_a_task_that_is_handling_its_groups_failure_is_stopped():
    async def pay():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(explode("declined"))
        except* ValueError:
            await go.receive()

    @kit.workflow
    async def package() -> None:
        async with kit.Saga() as saga:
            saga.on_failure(note, "undo")
            await fail_beside(pay())

    async with Sandbox([package]) as box:
        with pytest.raises(ValueError, match="no car"):
            await box.run(package())
        assert notes(box) == ["undo"]
