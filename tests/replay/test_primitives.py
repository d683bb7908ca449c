"""Stock asyncio and anyio, each with a crash just before and just after every commit."""

import asyncio
import contextvars
import gc
import warnings

import anyio
import pytest

import kit
from kit.testing import Sandbox

from ..support import DAY, HOUR
from .common import after, echo, echoed, fail, go, outcome, run_once


async def nap(seconds, value):
    await asyncio.sleep(seconds)
    return await echo(value)


@pytest.mark.parametrize("sleep", [asyncio.sleep, anyio.sleep, kit.sleep])
async def test_sleep(sleep):
    async def flow():
        began = kit.now()
        await sleep(DAY)
        return (kit.now() - began).total_seconds()

    assert await outcome(flow) == DAY


async def test_gather_keeps_input_order_and_exceptions():
    async def flow():
        slow, error, quick = await asyncio.gather(nap(9, "slow"), fail(), echo("quick"), return_exceptions=True)
        return [slow, repr(error), quick]

    assert await outcome(flow) == ["slow", "ValueError('failed on purpose')", "quick"]


@pytest.mark.parametrize(
    ("options", "finished"),
    [
        ({}, "abc"),
        ({"timeout": 15}, "a"),
        ({"return_when": asyncio.FIRST_COMPLETED}, "a"),
        ({"return_when": asyncio.FIRST_EXCEPTION}, "ab"),
    ],
)
async def test_wait(options, finished):
    async def broken():
        await asyncio.sleep(20)
        await fail()

    async def flow():
        work = {"c": nap(30, "c"), "b": broken(), "a": nap(10, "a")}
        done, _ = await asyncio.wait([asyncio.create_task(it, name=name) for name, it in work.items()], **options)
        for task in done:
            task.exception()
        return "".join(sorted(task.get_name() for task in done))

    assert await outcome(flow) == finished


async def wait_for(seconds, awaitable):
    return await asyncio.wait_for(awaitable, seconds)


async def timeout(seconds, awaitable):
    async with asyncio.timeout(seconds):
        return await awaitable


async def timeout_at(seconds, awaitable):
    async with asyncio.timeout_at(asyncio.get_running_loop().time() + seconds):
        return await awaitable


async def fail_after(seconds, awaitable):
    with anyio.fail_after(seconds):
        return await awaitable


async def move_on_after(seconds, awaitable):
    with anyio.move_on_after(seconds):
        return await awaitable
    raise TimeoutError


@pytest.mark.parametrize("limited", [wait_for, timeout, timeout_at, fail_after, move_on_after])
@pytest.mark.parametrize("slow", [lambda: after(DAY), lambda: asyncio.sleep(DAY), go.receive])
async def test_timeouts(limited, slow):
    async def flow():
        began, first = kit.now(), await limited(HOUR, echo("in time"))
        try:
            await limited(HOUR, slow())
        except TimeoutError:
            return [first, await echo((kit.now() - began).total_seconds())]

    assert await outcome(flow) == ["in time", HOUR]


async def test_a_timeout_can_be_moved():
    async def flow():
        async with asyncio.timeout(10) as limit:
            limit.reschedule(limit.when() + 100)
            return await nap(50, "extended")

    assert await outcome(flow) == "extended"


@pytest.mark.parametrize("collect", [list, tuple, lambda calls: dict(enumerate(calls)).values()])
async def test_as_completed_starts_bare_coroutines_in_the_order_given(collect):
    async def flow():
        started = []

        async def branch(index):
            started.append(index)
            return await nap(50 - index, index)

        finished = [await it for it in asyncio.as_completed(collect(branch(index) for index in range(5)))]
        return [started, finished]

    assert await outcome(flow) == [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]]


@pytest.mark.parametrize("collect", [iter, set])
async def test_as_completed_takes_step_calls_in_any_collection(collect):
    async def flow():
        return sorted([await it for it in asyncio.as_completed(collect(map(echo, range(6))))])

    assert await outcome(flow) == list(range(6))


@pytest.mark.parametrize("collect", [iter, set])
async def test_as_completed_refuses_bare_coroutines_whose_order_is_lost(collect, caplog):
    caplog.set_level("CRITICAL", "kit")  # A captured record would keep the coroutines until after the test.

    async def flow():
        return [await it for it in asyncio.as_completed(collect(map(nap, range(3), range(3))))]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coroutine 'nap' was never awaited")
        with pytest.raises(kit.UsageError, match=r"test_primitives.py:\d+.*pass it a list"):
            await run_once(flow)
        gc.collect()


@pytest.mark.parametrize("wrap", [asyncio.ensure_future, asyncio.shield, asyncio.gather])
async def test_the_sets_that_wait_returns_keep_their_order(wrap):
    async def flow():
        futures = {wrap(echo(index)): index for index in range(20)}
        done, _ = await asyncio.wait(futures)
        order = [futures[future] for future in done]
        return await echo(order)  # Any other order on replay would block the run.

    assert sorted(await run_once(flow)) == list(range(20))


async def test_shield():
    async def flow():
        task = asyncio.create_task(nap(HOUR, "survived"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(task), 1)
        return await task

    assert await outcome(flow) == "survived"


async def cleaning_up(log, name):
    try:
        await asyncio.sleep(DAY)
    finally:
        with anyio.CancelScope(shield=True):
            log.append(await nap(5, name))


async def test_a_cancelled_task_may_clean_up_with_steps():
    async def flow():
        log = []
        task = asyncio.create_task(cleaning_up(log, "cleaned"))
        await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])
        return [*log, task.cancelled()]

    assert await outcome(flow) == ["cleaned", True]


async def test_task_group_cancels_the_others_on_failure():
    async def flow():
        log = []
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(cleaning_up(log, "cleaned"))
                group.create_task(fail())
        except* ValueError as errors:
            log.append(str(errors.exceptions[0]))
        return log

    assert await outcome(flow) == ["cleaned", "failed on purpose"]


async def test_anyio_cancels_nested_groups_in_one_order():
    async def nested(log, name):
        async with anyio.create_task_group() as group:
            group.start_soon(cleaning_up, log, name)

    async def flow():
        log = []
        async with anyio.create_task_group() as group:
            for name in "abcd":
                group.start_soon(nested, log, name)
            await anyio.sleep(1)
            group.cancel_scope.cancel()
        return await echo(log)

    assert sorted(await run_once(flow)) == list("abcd")


@pytest.mark.parametrize(
    ("guard", "starts"),
    [
        (asyncio.Lock, [0, 10, 20]),
        (anyio.Lock, [0, 10, 20]),
        (lambda: asyncio.Semaphore(2), [0, 0, 10]),
        (lambda: anyio.CapacityLimiter(2), [0, 0, 10]),
    ],
)
async def test_locks_and_semaphores(guard, starts):
    async def flow():
        held, began = guard(), kit.now()

        async def branch():
            async with held:
                return await nap(10, (kit.now() - began).total_seconds())

        return await asyncio.gather(branch(), branch(), branch())

    assert await outcome(flow) == starts


async def test_event_condition_and_queue():
    async def flow():
        ready, changed, queue, taken = asyncio.Event(), asyncio.Condition(), asyncio.Queue(1), []

        async def produce():
            await ready.wait()
            for index in range(3):
                await queue.put(await echo(index))

        async def consume():
            while True:
                taken.append(await nap(1, await queue.get() * 10))
                async with changed:
                    changed.notify_all()

        tasks = [asyncio.create_task(produce()), asyncio.create_task(consume())]
        asyncio.get_running_loop().call_later(HOUR, ready.set)
        async with changed:
            await changed.wait_for(lambda: len(taken) == 3)
        return [*taken, tasks[1].done()]

    assert await outcome(flow) == [0, 10, 20, False]


async def test_timers_with_one_deadline_fire_in_the_order_made():
    async def flow():
        woken = []

        async def sleeper(index):
            await asyncio.sleep(5)
            woken.append(index)

        await asyncio.gather(*map(sleeper, range(12)))
        return woken

    assert await outcome(flow) == list(range(12))


async def test_the_starters_context_variables_do_not_reach_the_workflow():
    tenant = contextvars.ContextVar("tenant", default="unset")
    tenant.set("the starter's")

    async def flow():
        before = tenant.get()
        tenant.set("the workflow's")
        await echo(1)
        return [before, tenant.get()]

    assert await outcome(flow) == ["unset", "the workflow's"]


async def test_a_step_call_runs_at_most_once():
    @kit.workflow
    async def flow():
        charge = echo("charge")
        await charge
        await charge

    async with Sandbox([flow]) as box:
        with pytest.raises(kit.UsageError, match="already been awaited"):
            await box.run(flow())
        assert echoed(box) == ["charge"]


async def compensating():
    async with kit.Saga() as saga:
        saga.on_failure(echo, "undone last")
        saga.on_failure(after, HOUR)
        await fail()


async def in_a_busy_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(cleaning_up([], "undone last"))
        await slow_to_stop()


@kit.step
async def slow_to_stop():
    try:
        await kit.sleep(DAY)
    finally:
        await kit.sleep(1)


@pytest.mark.parametrize(
    "leftover", [compensating, in_a_busy_group, lambda: wait_for(DAY * 2, cleaning_up([], "undone last"))]
)
async def test_the_end_of_the_workflow_does_not_cut_a_leftover_tasks_clean_up_short(leftover):
    @kit.workflow
    async def flow():
        task = asyncio.create_task(leftover())
        await asyncio.sleep(60)
        return task.done()

    async with Sandbox([flow]) as box:
        assert await box.run(flow()) is False
        assert echoed(box) == ["undone last"]


async def test_a_task_group_that_absorbs_an_anyio_scopes_cancels_is_not_a_spin():
    async def flow():
        log = []
        with anyio.move_on_after(1):
            async with asyncio.TaskGroup() as group:
                group.create_task(cleaning_up(log, "cleaned"))
        return log

    assert await outcome(flow) == ["cleaned"]
