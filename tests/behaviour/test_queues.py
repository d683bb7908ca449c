import asyncio
from datetime import timedelta

import pytest

import kit
from kit.testing import Sandbox

from ..support import HOUR, MINUTE
from .common import echo, go, notes, status, statuses, waiter, work


@kit.workflow
async def job(label: str) -> str:
    return await work(MINUTE, label)


def started(box):
    return "".join(call["label"] for call in box.calls(work))


async def test_concurrency_counts_executing_runs_and_priority_goes_first(open_box):
    async with open_box([job, waiter], queues=[kit.RunQueue("q", concurrency=1)]) as box:
        assert await status(await box.start(waiter(), queue="q")) == "waiting"
        began = box.now
        runs = [
            await box.start(job(label), queue="q", priority=p) for label, p in zip("abcd", (0, 0, 5, 0), strict=True)
        ]
        assert "queue 'q'" in (await runs[1].info()).waiting_on
        await box.finish(runs[-1])
        assert (started(box), box.now - began) == ("acbd", timedelta(minutes=4))


async def test_a_woken_run_needs_a_slot_too(open_box):
    @kit.workflow
    async def later() -> str:
        await go.receive()
        return await work(MINUTE, "w")

    async with open_box([job, later], queues=[kit.RunQueue("default", concurrency=1)]) as box:
        woken = await box.start(later())
        await box.start(job("a"))
        await woken.send(go)
        await box.settle()
        assert started(box) == "a"
        assert await box.finish(woken) == "w"


async def test_a_parent_and_its_child_share_a_limit_of_one(open_box):
    @kit.workflow
    async def parent(depth: int) -> str:
        call = parent(depth - 1) if depth else echo("leaf")
        return await (await kit.start(call, queue="q", queue_key="tenant")).result()

    async with open_box([parent, echo], queues=[kit.RunQueue("q", concurrency=1, per_key=1)]) as box:
        assert await box.run(parent(2), queue="q", queue_key="tenant") == "leaf"


async def test_per_key_holds_from_start_to_close_in_start_order(open_box):
    async with open_box([waiter], queues=[kit.RunQueue("q", per_key=2)]) as box:
        runs = {
            id: await box.start(waiter(), id=id, queue="q", queue_key=id[0], priority=int(id[1]))
            for id in ("a1", "a2", "a3", "a4", "a5", "b1")
        }

        async def admitted():
            await box.settle()
            return sorted(await statuses(box, status="waiting"))

        assert await admitted() == ["a1", "a2", "b1"]
        assert "key 'a'" in (await runs["a4"].info()).waiting_on
        await box.crash()
        await runs["a3"].cancel()
        assert await admitted() == ["a1", "a2", "b1"]
        await runs["a2"].send(go)
        assert await admitted() == ["a1", "a4", "b1"]
        await runs["a1"].terminate()
        assert await admitted() == ["a4", "a5", "b1"]


async def test_slots_freed_together_are_all_filled(open_box):
    async with open_box([waiter], queues=[kit.RunQueue("q", per_key=3)]) as box:
        runs = [await box.start(waiter(), queue="q", queue_key="k") for _ in range(7)]
        await asyncio.gather(*(run.terminate() for run in runs[:3]))
        await box.settle()
        assert [await status(run) for run in runs[3:]] == ["waiting"] * 3 + ["pending"]


async def test_one_keys_backlog_does_not_starve_another():
    async with Sandbox([job], queues=[kit.RunQueue("q", concurrency=1)]) as box:
        await asyncio.gather(*(box.engine.start(job("a"), queue="q", queue_key="a") for _ in range(2000)))
        await box.advance(1)
        await box.run(job("b"), queue="q", queue_key="b")
        assert started(box).index("b") <= 2


async def test_rate_counts_first_starts_in_a_sliding_window_across_a_crash(open_box):
    async with open_box([job], queues=[kit.RunQueue("q", rate=(2, HOUR))]) as box:
        began = box.now
        runs = [await box.start(job("a"), queue="q")]
        await box.advance(HOUR / 2)
        runs += [await box.start(job("a"), queue="q") for _ in range(4)]
        await box.crash()
        await box.finish(runs[-1])
        offsets = [((await run.info()).started_at - began) / timedelta(hours=1) for run in runs]
    assert offsets == [0, 0.5, 1, 1.5, 2]


async def test_a_delayed_start_does_not_hold_up_its_key(open_box):
    async with open_box([echo], queues=[kit.RunQueue("q", per_key=1)]) as box:
        late = await box.start(echo("late"), queue="q", queue_key="k", delay=HOUR)
        await box.start(echo("soon"), queue="q", queue_key="k")
        assert "start at" in (await late.info()).waiting_on
        await box.finish(late)
        assert notes(box) == ["soon", "late"]


async def test_a_named_queue_routes_runs_and_children(database):
    @kit.step
    async def where() -> str:
        return kit.resource(str)

    @kit.workflow(queue="gpu")
    async def render() -> str:
        return await where()

    @kit.workflow
    async def parent() -> list[str]:
        return [await where(), await render()]

    async with kit.Engine(database, [parent], resources=["web"]) as web:
        orphan = await web.start(render())
        assert "no live engine serves workflow 'render' on queue 'gpu'" in (await orphan.info()).waiting_on
        async with kit.Engine(database, [render], resources=["gpu"], queues=[kit.RunQueue("gpu")]):
            assert await web.run(parent()) == ["web", "gpu"]
            assert await orphan.result() == "gpu"


async def test_a_run_started_without_its_code_moves_to_its_workflows_queue(open_box):
    homed = kit.workflow(name="waiter", queue="q")(waiter.function)
    async with open_box([homed], queues=[kit.RunQueue("q", per_key=1)]) as box:
        runs = [await box.start(waiter(), queue_key="k") for _ in range(2)]
        assert [(it.queue, it.status) for it in [await run.info() for run in runs]] == [
            ("q", "waiting"),
            ("q", "pending"),
        ]


@pytest.mark.parametrize("limit", ["concurrency", "per_key"])
async def test_limits_hold_across_engines(database, limit):
    running, peaks = set(), []
    began, may_end = asyncio.Semaphore(0), asyncio.Semaphore(0)

    @kit.step
    async def busy() -> None:
        running.add(kit.current().run_id)
        peaks.append(len(running))
        began.release()
        await may_end.acquire()
        running.remove(kit.current().run_id)

    @kit.workflow(queue="q")
    async def limited() -> None:
        await busy()

    options = {"workflows": [limited], "queues": [kit.RunQueue("q", **{limit: 2})]}
    async with kit.Engine(database, **options) as one, kit.Engine(database, **options) as two:
        starts = (engine.start(limited(), queue_key="k") for engine in (one, two) for _ in range(30))
        runs = await asyncio.gather(*starts)
        await began.acquire()
        for _ in runs[1:]:  # A step ends only once another has joined it, so the queue is always at its limit.
            await began.acquire()
            assert len(await one.list("running")) == 2  # A third would show here before its step began.
            may_end.release()
        may_end.release()
        await asyncio.gather(*(run.result() for run in runs))
    assert peaks == [1] + [2] * 59


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"per_key": 1.5}, {"rate": 5}, {"rate": (1, 0)}])
def test_a_bad_limit_is_refused(options):
    with pytest.raises(kit.UsageError):
        kit.RunQueue("q", **options)


async def test_an_engine_warns_when_it_lists_a_workflow_but_not_its_queue(caplog):
    @kit.workflow(queue="billing")
    async def bill() -> None: ...

    async with kit.Engine(":memory:", [bill], queues=[kit.RunQueue("billing")]):
        assert caplog.messages == []
    async with kit.Engine(":memory:", [bill]):
        (warning,) = caplog.messages
    assert "bill " in warning and "kit.RunQueue('billing')" in warning
