"""A backlog stays in the database, and harms neither its own runs nor others."""

import asyncio
import random
import threading
from collections import Counter

import pytest

import kit
from kit.testing import Sandbox

from ..support import HOUR, MINUTE
from ..support.ledger import eventually
from .costs import counting

go = kit.Signal("go")


class Gauge:
    now = peak = 0

    async def hold(self, seconds):
        self.now += 1
        self.peak = max(self.peak, self.now)
        try:
            await kit.sleep(seconds)
        finally:
            self.now -= 1


@kit.step
async def slow(load: bytes = b"") -> None:
    await kit.resource(Gauge).hold(MINUTE)


@kit.workflow(timeout=2 * MINUTE)
async def job(load: bytes = b"") -> None:
    await slow(load)


@kit.workflow(timeout=HOUR + 2 * MINUTE)
async def later(until_signal: bool = False) -> None:
    await (go.receive() if until_signal else kit.sleep(HOUR))
    await slow()


@kit.workflow
async def wide(count: int) -> None:
    await kit.fan_out(slow() for _ in range(count))


async def statuses(engine, **filters):
    return Counter(it.status for it in await engine.list(limit=10_000, **filters))


async def start_many(box, call, count, **options):
    runs = await asyncio.gather(*(box.engine.start(call(), **options) for _ in range(count)))
    await box.advance(1)
    return runs


async def test_by_default_500_async_steps_run_at_once():
    async with Sandbox([wide], resources=[gauge := Gauge()]) as box:
        await box.run(wide(1200))
        assert (gauge.peak, len(box.calls(slow))) == (500, 1200)


@pytest.mark.parametrize("workflow", [job, later])
async def test_a_backlog_waits_in_the_database_and_does_not_time_out(open_box, workflow):
    async with open_box([workflow], resources=[gauge := Gauge()], max_steps=10) as box:
        await start_many(box, workflow, 120)
        await box.advance(HOUR if workflow is later else 0)
        assert await statuses(box.engine) == {"running": 42, "waiting" if workflow is later else "pending": 78}
        waits = Counter(it.waiting_on for it in await box.engine.list("running"))
        assert waits == {None: 10, "room for step slow (max_steps=)": 32}
        await box.advance(13 * MINUTE)
        assert await statuses(box.engine) == {"completed": 120}
        assert (gauge.peak, len(box.calls(slow))) == (10, 120)


async def test_a_run_still_times_out_for_its_own_slowness_after_a_wait():
    async with Sandbox([job], resources=[Gauge()], max_steps=1) as box:
        began, _ = box.now, await box.start(job())
        with pytest.raises(kit.RunTimedOut):
            await box.run(job(), timeout=30)
        assert (box.now - began).total_seconds() == 90


async def test_the_timers_of_a_run_that_is_given_back_untouched_have_not_begun():
    @kit.workflow
    async def hasty() -> None:
        async with asyncio.timeout(6 * MINUTE):
            await slow()

    async with Sandbox([hasty], resources=[Gauge()], max_steps=10) as box:
        await start_many(box, hasty, 200)
        await box.advance(HOUR)
        assert await statuses(box.engine) == {"completed": 200}


async def test_a_cancel_does_not_wait_for_the_backlog(open_box):
    async with open_box([later], resources=[Gauge()], max_steps=1) as box:
        runs = await start_many(box, lambda: later(True), 50, signal=(go,))
        for run in runs:
            await run.cancel()
        await box.settle()
        assert await statuses(box.engine) == {"cancelled": 50}


async def test_other_work_starts_at_once_and_a_priority_goes_first():
    async with Sandbox([job, wide], resources=[Gauge()], max_steps=10) as box:
        await start_many(box, job, 100)
        began = box.now
        await box.run(wide(1))
        assert (box.now - began).total_seconds() == MINUTE
        await box.run(job(), priority=9)
        assert (await statuses(box.engine, workflow=job))["completed"] <= 40


async def test_large_runs_are_taken_by_their_bytes_and_small_ones_pass_them(open_box):
    async with open_box([job], resources=[gauge := Gauge()], max_bytes=250_000) as box:
        await start_many(box, lambda: job(bytes(100_000)), 20)
        assert gauge.now == 3
        await box.start(job())
        assert gauge.now == 4
        await box.advance(HOUR)
        assert (await statuses(box.engine), gauge.peak) == ({"completed": 21}, 4)


async def test_runs_count_as_large_once_others_of_their_workflow_have_grown_so():
    @kit.step
    async def download() -> bytes:
        await slow()
        return bytes(100_000)

    @kit.workflow
    async def fetch() -> None:
        await download()

    async with Sandbox([fetch], resources=[gauge := Gauge()], max_bytes=250_000) as box:
        await box.run(fetch())
        await box.run(fetch())
        await start_many(box, fetch, 20)
        await box.advance(HOUR)
        assert (await statuses(box.engine), gauge.peak) == ({"completed": 22}, 3)


async def test_max_runs_bounds_the_runs_that_execute():
    async with Sandbox([job], resources=[gauge := Gauge()], max_runs=5) as box:
        await start_many(box, job, 20)
        await box.advance(HOUR)
        assert (await statuses(box.engine), gauge.peak) == ({"completed": 20}, 5)


@pytest.mark.parametrize("concurrency", [None, 100])
async def test_a_step_that_waits_for_another_run_does_not_keep_it_from_a_slot(concurrency):
    @kit.step(concurrency=concurrency)
    async def delegate() -> None:
        await box.engine.run(job())

    @kit.workflow
    async def boss() -> None:
        await delegate()

    async with Sandbox([boss, job], resources=[Gauge()], max_steps=2) as box:
        await start_many(box, boss, 6)
        await box.advance(HOUR)
        assert await statuses(box.engine) == {"completed": 12}


async def test_crashes_are_not_blamed_on_runs_that_wait_for_a_slot():
    async with Sandbox([job], resources=[gauge := Gauge()], max_steps=4) as box:
        await start_many(box, job, 30)
        for _ in range(3):  # The first may catch other runs than the rest do.
            await box.crash()
            await box.advance(1)
        assert sum("repeated crashes" in (it.waiting_on or "") for it in await box.engine.list()) == 3
        assert gauge.now == 4


async def test_a_second_worker_gets_its_share_of_a_backlog(database):
    release, began = threading.Event(), Counter()

    @kit.step
    def block() -> None:
        began[kit.resource(str)] += 1
        release.wait()

    @kit.workflow
    async def blocking() -> None:
        await block()

    async with kit.Engine(database, [blocking], resources=["first"]) as first:
        try:
            runs = await asyncio.gather(*(first.start(blocking()) for _ in range(200)))
            async with kit.Engine(database, [blocking], resources=["second"]):
                await eventually(lambda: began == {"first": 40, "second": 40})
                release.set()
                await asyncio.gather(*(run.result() for run in runs))
        finally:
            release.set()
    assert began.total() == 200


async def test_a_run_whose_replay_is_dear_outlasts_cheap_ones_in_memory():
    loads, unloaded = Counter(), asyncio.Event()

    @kit.workflow
    async def chat(work: int) -> None:
        loads[work] += 1
        sum(range(work))
        try:
            await go.receive()
        finally:
            unloaded.set()

    async with kit.Engine(":memory:", [chat]) as engine:
        runs = [await engine.start(chat(work)) for work in (5_000_000, 0)]
        await unloaded.wait()
        for run in runs:
            await run.send(go)
            await run.result()
    assert loads == {5_000_000: 1, 0: 2}


@kit.workflow(timeout=2 * MINUTE)
async def twice(label: str, again: bool = True) -> None:
    if again:
        kit.continue_as_new(twice(label, False))
    await labelled(label)


@kit.step
async def labelled(label: str) -> None:
    await kit.sleep(MINUTE)


async def test_a_continuation_does_not_time_out_for_waiting():
    async with Sandbox([twice], max_steps=1) as box:
        await start_many(box, lambda: twice(""), 60)
        await box.advance(2 * HOUR)
        assert await statuses(box.engine) == {"completed": 60}


@pytest.mark.parametrize("again", [False, True])
async def test_the_runs_of_a_key_keep_their_order_in_a_crowd(again):
    async with Sandbox([twice], queues=[kit.RunQueue("default", per_key=1)], max_steps=1) as box:
        for number in range(3):
            await asyncio.gather(
                *(box.engine.start(twice(f"{key} {number}", again), queue_key=f"{key}") for key in range(50))
            )
        await box.advance(3 * HOUR)
        order = [call["label"].split() for call in box.calls(labelled)]
    assert [number for _, number in sorted(order, key=lambda it: it[0])] == ["0", "1", "2"] * 50


async def test_a_run_that_waits_for_room_counts_once_against_a_rate():
    async with Sandbox([twice], queues=[kit.RunQueue("default", rate=(50, 9 * HOUR))], max_steps=1) as box:
        await start_many(box, lambda: twice("", False), 50)
        await box.advance(HOUR)
        assert await statuses(box.engine) == {"completed": 50}


async def test_crowded_children_that_share_a_key_outlive_their_parent():
    @kit.workflow
    async def parent() -> None:
        for _ in range(50):
            await kit.start(later(True), "abandon", queue_key="k", signal=(go,))
        await kit.sleep(1)

    async with Sandbox([parent, later], resources=[Gauge()], max_steps=1) as box:
        await box.run(parent(), queue_key="k")
        await box.advance(HOUR)
        assert await statuses(box.engine) == {"completed": 51}


async def test_a_suspect_can_be_paused_and_resumed_at_once():
    async with Sandbox([job], resources=[Gauge()]) as box:
        runs = await start_many(box, job, 3)
        for _ in range(2):
            await box.crash()
        await asyncio.gather(*(action() for run in runs for action in (run.pause, run.resume)))
        await box.advance(HOUR)
        assert await statuses(box.engine) == {"completed": 3}


async def test_idle_queues_cost_no_queries(database):
    async def queries(idle):
        queues = [kit.RunQueue(f"q{number}") for number in range(idle)]
        with counting() as counts:
            async with kit.Engine(database, [wide], queues=queues) as engine:
                await engine.run(wide(0), queue="q0")
        return counts["queries"]

    await queries(10)
    assert await queries(1000) < 2 * await queries(10)


async def test_signals_of_many_names_are_taken_in_the_order_sent():
    names = [kit.Signal(f"s{number}", int) for number in range(40)]

    @kit.workflow
    async def listener() -> list[int]:
        await go.receive()
        return [await it for it in asyncio.as_completed([signal.receive() for signal in names * 2])]

    async with Sandbox([listener]) as box:
        run = await box.start(listener())
        for number, signal in enumerate(random.Random(0).sample(names * 2, 80)):
            await run.send(signal, number)
        await run.send(go)
        assert await box.finish(run) == list(range(80))
