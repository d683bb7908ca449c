"""Resuming a run that failed because its child did."""

import asyncio
from contextlib import suppress

import pytest

import kit
from kit.testing import crash_everywhere

from ..support import HOUR
from .common import echo, go, note, notes, status, statuses


class Gateway:
    def __init__(self):
        self.up = False
        self.keys = []


@kit.step
async def charge() -> str:
    gateway = kit.resource(Gateway)
    gateway.keys.append(kit.current().idempotency_key)
    if not gateway.up:
        raise ConnectionError("down")
    return "paid"


@kit.workflow
async def pay(depth: int, saga: bool = False) -> str:
    async with kit.Saga() as undoing:
        await note(f"level {depth}")
        if saga:
            undoing.on_failure(note, "undo")
        return await (pay(depth - 1) if depth else charge())


@kit.workflow
async def order(saga: bool = False, queue: str | None = None) -> str:
    child = await kit.start(pay(1, saga), id="child", queue=queue, queue_key="k")
    return await child.result()


@kit.workflow
async def onlooker() -> None:
    with suppress(ConnectionError):
        await (await kit.start(pay(1, False), id="child")).result()


@kit.workflow
async def hold() -> None:
    await go.receive()


WORKFLOWS = [pay, order, onlooker, hold]


@pytest.fixture
def gateway():
    return Gateway()


async def test_the_failed_step_of_a_descendant_runs_again_with_its_key(open_box, gateway):
    async with open_box(WORKFLOWS, resources=[gateway]) as box:
        run = await box.start(order())
        await run.resume()  # Too early.
        await box.settle()
        assert list((await statuses(box)).values()) == ["failed"] * 3

        gateway.up = True
        with pytest.raises(kit.UsageError, match="resume the parent"):
            await (await box.engine.get("child")).resume()
        await run.resume()
        assert await box.finish(run) == "paid"
        assert list((await statuses(box)).values()) == ["completed"] * 3
        assert notes(box) == ["level 1", "level 0"]
        assert gateway.keys == gateway.keys[:1] * 3
        assert ("resumed", "child") in [(it.kind, it.run_id) for it in await run.history()]


async def test_it_survives_a_crash_anywhere(gateway):
    async def scenario(box):
        gateway.up = False
        run = await box.start(order())
        gateway.up = True
        await run.resume()
        return await box.finish(run), list((await statuses(box)).values())

    report = await crash_everywhere(scenario, WORKFLOWS, resources=[gateway])
    assert report.result == ("paid", ["completed"] * 3)


@pytest.mark.parametrize("obstacle", ["compensated", "seen by another run", "deleted"])
async def test_a_child_that_cannot_be_resumed_gives_its_failure_again(open_box, gateway, obstacle):
    async with open_box(WORKFLOWS, resources=[gateway]) as box:
        run = await box.start(order(saga=obstacle == "compensated"))
        if obstacle == "seen by another run":
            await box.run(onlooker())
        elif obstacle == "deleted":
            await (await box.engine.get("child")).delete()
        gateway.up = True
        await run.resume()
        with pytest.raises(ConnectionError):
            await box.finish(run)
        assert len(gateway.keys) == 1


async def test_a_run_that_was_only_joined_is_not_resumed(open_box, gateway):
    async with open_box(WORKFLOWS, resources=[gateway]) as box:
        joined = await box.start(pay(1, False), id="child")
        run = await box.start(order())
        gateway.up = True
        await run.resume()
        await box.settle()
        assert (await status(run), await status(joined), len(gateway.keys)) == ("failed", "failed", 1)


async def test_a_child_that_was_being_cancelled_is_not_resumed(open_box, gateway):
    @kit.workflow
    async def pay_on_the_way_out() -> None:
        try:
            await go.receive()
        finally:
            await charge()

    @kit.workflow
    async def impatient() -> None:
        async with asyncio.timeout(HOUR):
            await pay_on_the_way_out()

    async with open_box([impatient, pay_on_the_way_out], resources=[gateway]) as box:
        run = await box.start(impatient())
        await box.advance(HOUR)
        gateway.up = True
        await run.resume()
        with pytest.raises(TimeoutError):
            await box.finish(run)
        assert len(gateway.keys) == 1


async def test_a_child_that_shares_its_parents_slot_waits_for_the_parents_turn(open_box, gateway):
    async with open_box(WORKFLOWS, resources=[gateway], queues=[kit.RunQueue("q", per_key=1)]) as box:
        run = await box.start(order(queue="q"), queue="q", queue_key="k")
        holder = await box.start(hold(), queue="q", queue_key="k")
        gateway.up = True
        await run.resume()
        await box.settle()
        assert len(gateway.keys) == 1
        await holder.send(go)
        assert await box.finish(run) == "paid"


async def test_children_that_failed_together_are_resumed_together(open_box, gateway):
    @kit.workflow
    async def split() -> list[str]:
        children = await asyncio.gather(*(kit.start(pay(0)) for _ in range(3)))
        return [await child.result() for child in children]

    async with open_box([split, pay], resources=[gateway]) as box:
        run = await box.start(split())
        assert list((await statuses(box)).values()) == ["failed"] * 4
        gateway.up = True
        await run.resume()
        assert await box.finish(run) == ["paid"] * 3


async def test_an_abandoned_child_is_not_resumed(open_box, gateway):
    @kit.workflow
    async def launch() -> None:
        await kit.start(pay(0), on_parent_close="abandon", id="child", delay=HOUR)
        await charge()

    async with open_box([launch, pay], resources=[gateway]) as box:
        run = await box.start(launch())
        await box.advance(HOUR)
        assert await status(await box.engine.get("child")) == "failed"
        gateway.up = True
        await run.resume()
        await box.finish(run)
        assert await status(await box.engine.get("child")) == "failed"


async def test_a_child_that_its_parent_asked_to_cancel_is_not_resumed(open_box, gateway):
    @kit.workflow
    async def stubborn() -> None:
        with suppress(asyncio.CancelledError):
            await go.receive()
        await charge()

    @kit.workflow
    async def regretful() -> None:
        child = await kit.start(stubborn())
        await kit.sleep(HOUR)
        await child.cancel()
        await child.result()

    async with open_box([regretful, stubborn], resources=[gateway]) as box:
        run = await box.start(regretful())
        await box.advance(HOUR)
        gateway.up = True
        await run.resume()
        with pytest.raises(ConnectionError):
            await box.finish(run)
        assert len(gateway.keys) == 1


async def test_a_start_that_is_confirmed_again_comes_before_the_childs_end(open_box, gateway):
    @kit.workflow
    async def beside() -> str:
        async def start_child():
            await note("first")
            return await kit.start(echo("done"), on_parent_close="abandon")

        starting = asyncio.create_task(start_child())
        await asyncio.sleep(0)
        try:
            await charge()
        finally:
            child = await starting
        return await child.result()

    async with open_box([beside, echo], resources=[gateway]) as box:
        run = await box.start(beside())
        gateway.up = True
        await run.resume()
        assert await box.finish(run) == "done"


async def test_a_childs_end_still_comes_before_a_later_signal(open_box, gateway):
    @kit.workflow
    async def nap() -> None:
        await kit.sleep(2 * HOUR)

    @kit.step
    async def charge_slowly() -> str:
        await kit.sleep(HOUR)
        if not gateway.up:
            raise ConnectionError("down")
        return "paid"

    @kit.workflow
    async def race() -> bool:
        ended = asyncio.create_task((await kit.start(nap())).result())
        first = asyncio.wait([ended, asyncio.create_task(go.receive())], return_when="FIRST_COMPLETED")
        (done, _), _ = await asyncio.gather(first, charge_slowly())
        return ended in done

    async with open_box([race, nap]) as box:
        run = await box.start(race())
        await run.pause()
        await box.advance(3 * HOUR)
        await run.send(go)
        await run.resume()
        await box.settle()
        assert await status(run) == "failed"
        gateway.up = True
        await run.resume()
        assert await box.finish(run) is True
