"""Operations that meet in one transaction, or on two engines."""

import asyncio
import itertools
import threading
import time

import pytest
import tenacity

import kit
from kit.testing import Sandbox

from ..support import DAY, HOUR, MINUTE
from .common import echo, go, note, number, status, statuses, waiter, work


async def later(passes, action):
    for _ in range(passes):
        await asyncio.sleep(0)
    await action()


async def test_a_cancel_is_not_lost_to_a_continuation_in_the_same_transaction():
    @kit.workflow
    async def rounds() -> None:
        await go.receive()
        kit.continue_as_new(rounds())

    for start_at, cancel_at in itertools.product(range(10), repeat=2):
        async with Sandbox([rounds, echo], queues=[kit.RunQueue("default", concurrency=5)]) as box:
            run = await box.start(rounds())
            other = later(start_at, lambda: box.engine.start(echo("")))
            await asyncio.gather(run.send(go), other, later(cancel_at, run.cancel))
            await box.settle()
            assert await status(run) == "cancelled", (start_at, cancel_at)


async def test_a_fork_claimed_beside_its_source_leaves_the_source_alone(open_box):
    async with open_box([waiter]) as box:
        await box.start(waiter("a"), id="source")
    async with open_box([]) as client:
        source = await client.engine.get("source")
        await source.fork(at=0)
        await source.send(go)
    async with open_box([waiter]) as box:
        assert await box.finish(await box.engine.get("source")) == "a"


async def test_a_fork_of_a_failure_cannot_be_resumed_into_its_sources_keys(open_box):
    @kit.workflow
    async def failing() -> None:
        raise KeyError(await note("x"))

    async with open_box([failing]) as box:
        run = await box.start(failing())
        fork = await run.fork(at=(await run.history())[-1].seq)
        await box.settle()
        with pytest.raises(kit.UsageError, match="forked after"):
            await fork.resume()


async def test_pause_holds_back_steps_that_wait_for_a_slot(open_box):
    @kit.step(concurrency=1)
    async def pay() -> None:
        await kit.sleep(MINUTE)

    @kit.workflow
    async def payroll() -> None:
        await asyncio.gather(*(pay() for _ in range(5)))

    async with open_box([payroll]) as box:
        run = await box.start(payroll())
        await run.pause()
        await box.advance(HOUR)
        assert len(box.calls(pay)) == 1
        await run.resume()
        await box.finish(run)
        assert len(box.calls(pay)) == 5


async def test_a_run_that_comes_back_from_another_engine_carries_on(open_box):
    @kit.step(retry=tenacity.Retrying(wait=tenacity.wait_fixed(HOUR)))
    async def flaky() -> int:
        await kit.sleep(MINUTE)
        if kit.current().attempt == 1:
            raise OSError
        return kit.current().attempt

    @kit.workflow
    async def job() -> int:
        return await flaky()

    async with open_box([job]) as first:
        run = await first.start(job())
        await run.pause()
        await first.advance(MINUTE)
        async with open_box([job], now=first.now) as second:
            await (await second.engine.get(run.id)).resume()
            await second.settle()
            await (await second.engine.get(run.id)).pause()
        await run.resume()
        assert await first.finish(run) == 2


async def test_a_result_is_seen_though_the_loop_was_busy_when_another_engine_made_it(sqlite_path):
    serving, finished = threading.Event(), threading.Semaphore(0)
    runs = 6

    async def serve():
        async with kit.Engine(sqlite_path, [echo]) as engine:
            serving.set()
            for count in range(1, runs + 1):
                while len(await engine.list(status="completed")) < count:
                    await asyncio.sleep(0.005)
                finished.release()

    async def hog():
        if finished.acquire(timeout=0.2):  # It comes only if the start was already under way.
            time.sleep(0.06)  # Blocking the loop past the next look for changes is the point.

    server = threading.Thread(target=asyncio.run, args=(serve(),))
    server.start()
    serving.wait()
    async with kit.Engine(sqlite_path) as client:
        for passes in range(runs):
            run, _ = await asyncio.gather(client.start(echo("x")), later(passes, hog))
            assert await run.result(timeout=30) == "x"
            finished.acquire(blocking=False)
    server.join()


async def test_a_slot_is_freed_by_a_run_closed_and_deleted_at_once(open_box):
    @kit.workflow
    async def slow() -> None:
        await work(HOUR)

    async with open_box([slow, echo], queues=[kit.RunQueue("default", concurrency=1)]) as box:
        first, second = await box.start(slow()), await box.start(echo("x"))
        await asyncio.gather(first.terminate(), first.delete())
        assert await box.finish(second) == "x"


async def test_a_buffered_schedule_survives_a_restart_of_its_last_run(open_box):
    async with open_box([waiter]) as box:
        await box.engine.schedule("s", waiter(), every=HOUR, overlap="buffer")
        await box.advance(HOUR)
        (id,) = await statuses(box)
        await (await box.engine.get(id)).send(go)
        await box.settle()
        again = await box.start(waiter(), id=id, if_closed="restart")
        await box.advance(HOUR)
        await again.send(go)
        await box.settle()
        assert sorted((await statuses(box)).values()) == ["completed", "waiting"]


async def test_retention_reaches_the_children_of_a_run_that_continues_for_ever(open_box):
    @kit.workflow
    async def hourly() -> None:
        await echo("x")
        await kit.sleep(HOUR)
        kit.continue_as_new(hourly())

    async with open_box([hourly, echo], retention=2 * HOUR) as box:
        await box.start(hourly())
        await box.advance(DAY)
        assert len(await statuses(box)) <= 5


async def test_those_who_wait_on_a_much_joined_run_all_hear_of_its_end(open_box):
    @kit.workflow
    async def visitor(stays: bool) -> str:
        shared = await kit.start(waiter("end"), id="shared", signal=(number, 1))
        return await shared.result() if stays else ""

    async with open_box([visitor, waiter]) as box:
        shared = await box.start(waiter("end"), id="shared")
        runs = [await box.start(visitor(index % 10 == 0)) for index in range(100)]
        await shared.send(go)
        assert [await box.finish(run) for run in runs[::10]] == ["end"] * 10


async def test_a_pause_of_a_blocked_run_outlasts_the_next_deploy(open_box):
    label = ["old"]

    @kit.workflow
    async def job() -> None:
        await note(label[0])
        await go.receive()

    async with open_box([job]) as box:
        run = await box.start(job())
        label[0] = "new"
        await box.crash()
        await run.send(go)
        await box.settle()
        await run.pause()
        label[0] = "old"
        await box.crash()
        assert await status(run) == "blocked"
        await run.resume()
        assert await box.finish(run) is None


async def test_a_child_that_outlives_its_parent_keeps_their_key_busy(open_box):
    @kit.workflow
    async def parent() -> None:
        await kit.start(waiter(), "abandon", id="child", queue_key="k")

    async with open_box([parent, waiter, echo], queues=[kit.RunQueue("default", per_key=1)]) as box:
        await box.start(parent(), queue_key="k")
        behind = await box.start(echo("x"), queue_key="k")
        assert await status(behind) == "pending"
        await (await box.engine.get("child")).send(go)
        assert await box.finish(behind) == "x"


async def test_a_run_that_continues_as_another_workflow_joins_its_queue(open_box):
    @kit.workflow(queue="one")
    async def heavy() -> str:
        return await work(HOUR, "done")

    @kit.workflow
    async def light() -> str:
        kit.continue_as_new(heavy())

    async with open_box([light, heavy], queues=[kit.RunQueue("one", concurrency=1)]) as box:
        runs = [await box.start(light()) for _ in range(3)]
        assert len(box.calls(work)) == 1
        assert await box.finish(runs[-1]) == "done"


async def test_a_run_whose_slot_has_passed_to_its_child_is_not_resumed_behind_it(open_box):
    @kit.workflow
    async def parent() -> None:
        await kit.start(waiter(), "abandon", queue_key="k")
        raise KeyError

    async with open_box([parent, waiter], queues=[kit.RunQueue("default", per_key=1)]) as box:
        with pytest.raises(kit.UsageError, match="passed to its child"):
            await (await box.start(parent(), queue_key="k")).resume()


async def test_a_grandchild_keeps_the_slot_that_its_open_grandparent_holds(open_box):
    @kit.workflow
    async def middle() -> None:
        await kit.start(echo("x"), "abandon", id="last", queue_key="k", delay=MINUTE)

    @kit.workflow
    async def top() -> None:
        await middle()
        await go.receive()

    async with open_box([top, middle, echo], queues=[kit.RunQueue("default", per_key=1)]) as box:
        await box.start(top(), queue_key="k")
        assert await box.finish(await box.engine.get("last")) == "x"


async def test_a_continuation_into_a_queue_counts_against_its_rate(open_box):
    @kit.workflow(queue="slow")
    async def paced() -> None:
        await note("")

    @kit.workflow
    async def entry() -> None:
        kit.continue_as_new(paced())

    async with open_box([entry, paced], queues=[kit.RunQueue("slow", rate=(1, HOUR))]) as box:
        for _ in range(3):
            await box.start(entry())
        await box.advance(HOUR)
        assert len(box.calls(note)) == 2


async def test_a_poison_run_is_found_though_an_innocent_one_has_a_long_step():
    @kit.workflow
    async def innocent() -> None:
        await work(5 * MINUTE)

    @kit.step
    async def poison() -> None:
        await kit.sleep(DAY)

    @kit.workflow
    async def culprit() -> None:
        await poison()

    async with Sandbox([innocent, culprit]) as box:
        await box.start(innocent(), id="innocent")
        await box.start(culprit(), id="culprit")
        crashes = 0
        for _ in range(200):
            await box.advance(10)
            if len(box.calls(poison)) > crashes:
                crashes += 1
                await box.crash()
        assert await statuses(box) == {"innocent": "completed", "culprit": "blocked"}
