import asyncio

import pytest

import kit

from ..support import HOUR, MINUTE
from .common import go, note, notes, work


@kit.step
async def explode(text: str) -> None:
    raise ValueError(text)


@kit.workflow
async def trip(ending: str) -> None:
    async with kit.Saga() as saga:
        saga.on_failure(note, "undo hotel")
        await note("hotel")
        saga.on_failure(work, MINUTE)
        if ending == "bad undo":
            saga.on_failure(explode, "cannot undo")
        saga.on_failure(note, text="undo flight")
        await note("flight")
        if ending == "wait":
            await go.receive()
        elif ending == "continue":
            kit.continue_as_new(trip("succeed"))
        elif ending != "succeed":
            await explode("no car")


UNDONE = ["hotel", "flight", "undo flight", "undo hotel"]


async def test_nothing_is_undone_on_success_continuation_or_crash(open_box):
    async with open_box([trip]) as box:
        await box.run(trip("continue"))
        await box.start(trip("wait"))
        await box.crash()
        assert notes(box) == ["hotel", "flight"] * 3


async def test_a_failure_undoes_in_reverse_and_cannot_be_resumed(open_box):
    async with open_box([trip]) as box:
        run = await box.start(trip("fail"))
        await box.crash()
        with pytest.raises(ValueError, match="no car"):
            await box.finish(run)
        assert notes(box) == UNDONE
        with pytest.raises(kit.UsageError, match="fork"):
            await run.resume()


async def test_a_cancel_undoes_too(open_box):
    async with open_box([trip]) as box:
        run = await box.start(trip("wait"))
        await run.cancel()
        with pytest.raises(kit.RunCancelled):
            await box.finish(run)
        assert notes(box) == UNDONE


async def test_a_cancel_does_not_cut_the_compensations_short(open_box):
    async with open_box([trip]) as box:
        run = await box.start(trip("fail"))
        await run.cancel()
        with pytest.raises(kit.RunCancelled):
            await box.finish(run)
        assert notes(box) == UNDONE


async def test_a_failed_compensation_is_reported_and_the_rest_still_run(open_box):
    async with open_box([trip]) as box:
        with pytest.raises(kit.CompensationError, match=r"no car.*cannot undo"):
            await box.run(trip("bad undo"))
        assert notes(box) == UNDONE


async def test_the_refund_starts_only_after_a_timed_out_charge_has_stopped(open_box):
    order = []

    @kit.step
    async def charge() -> None:
        try:
            await kit.sleep(HOUR)
        finally:
            await kit.sleep(MINUTE)
            order.append("charge stopped")

    @kit.step
    async def refund() -> None:
        order.append("refund")

    @kit.workflow
    async def pay() -> None:
        async with asyncio.timeout(MINUTE), kit.Saga() as saga:
            saga.on_failure(refund)
            await charge()

    async with open_box([pay]) as box:
        run = await box.start(pay())
        with pytest.raises(TimeoutError):
            await box.finish(run)
        with pytest.raises(kit.UsageError, match="refund"):
            await run.resume()
    assert order == ["charge stopped", "refund"]


async def test_a_saga_that_another_tasks_continuation_cuts_short_is_undone(open_box):
    @kit.workflow
    async def rolling(first: bool) -> None:
        async def roll():
            await kit.sleep(MINUTE)
            kit.continue_as_new(rolling(False))

        if first:
            async with kit.Saga() as saga:
                saga.on_failure(note, "refund")
                await asyncio.wait([asyncio.create_task(roll()), asyncio.create_task(work(HOUR))])

    async with open_box([rolling]) as box:
        await box.run(rolling(True))
        assert notes(box) == ["refund"]
