import asyncio
import itertools
import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
import tenacity

import kit

from ..support import HOUR, MINUTE


def calling(step, *args):
    @kit.workflow
    async def caller():
        return await step(*args)

    return caller


def flaky(seen, failures=99, error=ConnectionError, **options):
    @kit.step(**options)
    async def call() -> int:
        seen.append((kit.current().attempt, kit.current().idempotency_key, kit.now()))
        if len(seen) <= failures:
            raise error(len(seen))
        return len(seen)

    return calling(call)


async def test_a_step_is_not_retried_by_default(open_box):
    workflow = flaky(seen := [])
    async with open_box([workflow]) as box:
        with pytest.raises(ConnectionError):
            await box.run(workflow())
    assert len(seen) == 1


async def test_attempts_and_backoff_survive_crashes_and_keep_one_key(open_box):
    policy = tenacity.Retrying(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(HOUR))
    workflow = flaky(seen := [], retry=policy)
    async with open_box([workflow]) as box:
        began, run = box.now, await box.start(workflow())
        for _ in range(2):
            await box.advance(HOUR / 2)
            await box.crash()
        with pytest.raises(ConnectionError, match="3"):
            await box.finish(run)
        assert [it.kind for it in await run.history()][2:] == ["attempt", "attempt", "step", "failed"]
    assert [(attempt, at - began) for attempt, _, at in seen] == [(n + 1, timedelta(hours=n)) for n in range(3)]
    assert len({key for _, key, _ in seen}) == 1


async def test_a_number_of_attempts_backs_off_from_a_second_to_a_cap(open_box):
    workflow = flaky(seen := [], failures=44, retry=50)
    async with open_box([workflow]) as box:
        assert await box.run(workflow()) == 45
    gaps = [int((later[2] - earlier[2]).total_seconds()) for earlier, later in itertools.pairwise(seen)]
    assert gaps[:4] == [1, 2, 4, 8]
    assert max(gaps) == 60


async def test_stop_after_delay_counts_stored_time(open_box):
    policy = tenacity.AsyncRetrying(stop=tenacity.stop_after_delay(HOUR), wait=tenacity.wait_fixed(25 * MINUTE))
    workflow = flaky(seen := [], retry=policy)
    async with open_box([workflow]) as box:
        run = await box.start(workflow())
        await box.advance(30 * MINUTE)
        await box.crash()
        with pytest.raises(ConnectionError):
            await box.finish(run)
    assert len(seen) == 4


@pytest.mark.parametrize("error", [KeyError, kit.PayloadError, kit.UsageError])
async def test_some_errors_end_the_attempts(open_box, error):
    workflow = flaky(seen := [], error=error, retry=5, no_retry=[LookupError])
    async with open_box([workflow]) as box:
        with pytest.raises(error):
            await box.run(workflow())
    assert len(seen) == 1


async def test_a_policy_can_reject_a_result(open_box):
    workflow = flaky([], failures=0, retry=tenacity.Retrying(retry=tenacity.retry_if_result(lambda n: n < 3)))
    async with open_box([workflow]) as box:
        assert await box.run(workflow()) == 3


async def test_a_timeout_bounds_each_attempt(open_box):
    @kit.step(timeout=MINUTE, retry=2)
    async def slow() -> None:
        await kit.sleep(HOUR)

    async with open_box([workflow := calling(slow)]) as box:
        began = box.now
        with pytest.raises(kit.StepTimeout, match="slow took over 60 seconds"):
            await box.run(workflow())
        assert int((box.now - began).total_seconds()) == 121


async def test_the_retry_of_a_timed_out_thread_waits_for_the_thread(open_box):
    entered, release, order = threading.Event(), threading.Event(), []

    @kit.step(timeout=MINUTE, retry=2)
    def slow() -> int:
        order.append(f"begin {kit.current().attempt}")
        entered.set()
        release.wait()
        order.append("end")
        return kit.current().attempt

    async with open_box([workflow := calling(slow)]) as box:
        run = await box.start(workflow(), wait_for_steps=False)
        await asyncio.to_thread(entered.wait)
        await box.advance(HOUR, wait_for_steps=False)
        assert "StepTimeout" in (await run.history())[-1].error
        release.set()
        assert await box.finish(run) == 2
    assert order == ["begin 1", "end", "begin 2", "end"]


async def test_concurrency_bounds_simultaneous_executions(open_box):
    @kit.step(concurrency=3)
    async def limited() -> None:
        await kit.sleep(MINUTE)

    async with open_box([workflow := calling(limited)]) as box:
        began = box.now
        runs = [await box.start(workflow()) for _ in range(7)]
        await box.finish(runs[-1])
        assert box.now - began == timedelta(minutes=3)


async def test_methods_resources_and_threads(open_box):
    class Bank:
        def __init__(self):
            self.charges = []

        @kit.step
        def charge(self, amount: int) -> bool:
            self.charges.append((amount, kit.resource(str)))
            return threading.current_thread() is threading.main_thread()

    bank = Bank()
    async with open_box([workflow := calling(bank.charge, 5)], resources=["euro"]) as box:
        assert await box.run(workflow()) is False
    assert bank.charges == [(5, "euro")]


async def test_outside_a_workflow_and_inside_a_step_a_step_is_just_called(open_box):
    @kit.step
    def inner(n: int) -> int:
        return n + 1

    @kit.step
    async def outer() -> int:
        return await inner(1)

    assert await outer() == 2
    async with open_box([workflow := calling(outer)]) as box:
        run = await box.start(workflow())
        assert [it.name for it in await run.history() if it.kind == "step"] == ["outer"]


async def test_each_attempt_gets_its_own_copy_of_the_arguments_as_they_were(open_box):
    @kit.step(retry=2)
    async def spoil(items: list[int]) -> list[int]:
        items.append(0)
        if kit.current().attempt == 1:
            raise OSError
        return items

    @kit.workflow
    async def owner() -> list[list[int]]:
        items = [1]
        task = asyncio.create_task(spoil(items))
        await asyncio.sleep(0)
        items.append(2)
        return [await task, items]

    async with open_box([owner]) as box:
        assert await box.run(owner()) == [[1, 0], [1, 2]]


async def test_a_step_in_flight_at_a_crash_runs_again_with_its_key_and_attempt(open_box):
    seen = []

    @kit.step(retry=2)
    async def slow() -> None:
        seen.append((kit.current().attempt, kit.current().idempotency_key))
        await kit.sleep(HOUR)

    @kit.workflow
    async def twice() -> None:
        await slow()
        await slow()

    async with open_box([twice]) as box:
        run = await box.start(twice())
        await box.crash()
        await box.finish(run)
    assert seen[0] == seen[1] != seen[2]
    assert {attempt for attempt, _ in seen} == {1}


async def test_a_step_that_lets_a_stray_cancellation_out_fails(open_box):
    @kit.step
    async def stray() -> None:
        raise asyncio.CancelledError

    async with open_box([workflow := calling(stray)]) as box:
        with pytest.raises(kit.StandInError, match="CancelledError"):
            await box.run(workflow())


async def test_sys_exit_in_a_thread_fails_the_step_and_not_the_host(open_box):
    @kit.step
    def script() -> None:
        raise SystemExit(3)

    async with open_box([workflow := calling(script)]) as box:
        with pytest.raises(RuntimeError, match=r"script called sys.exit\(3\)"):
            await box.run(workflow())


async def test_a_returned_call_that_was_not_awaited_says_so(open_box):
    @kit.step
    async def one() -> int:
        return 1

    @kit.workflow
    async def forgetful() -> int:
        (call := one()).close()
        return call

    async with open_box([forgetful]) as box:
        with pytest.raises(kit.PayloadError, match="put `await`"):
            await box.run(forgetful())


async def test_a_plain_steps_result_is_checked_in_its_thread_once_and_outside_its_timeout(open_box):
    made_in, checking, release = [], threading.Event(), threading.Event()

    @dataclass
    class Report:
        def __post_init__(self):
            made_in.append(threading.current_thread())
            if len(made_in) == 2:
                checking.set()
                assert release.wait(10)

    @kit.step(timeout=MINUTE)
    def fetch() -> Report:
        return Report()

    @kit.workflow
    async def report() -> str:
        return type(await fetch()).__name__

    async with open_box([report]) as box:
        run = await box.start(report(), wait_for_steps=False)
        await asyncio.to_thread(checking.wait)
        await box.advance(HOUR, wait_for_steps=False)
        release.set()
        assert await box.finish(run) == "Report"
        assert len(made_in) == 2 and threading.current_thread() not in made_in


async def test_a_workflow_gets_a_copy_of_a_steps_result(open_box):
    shared = [[1]]

    @kit.step
    async def fetch() -> list[list[int]]:
        return shared

    @kit.workflow
    async def grow() -> list[list[int]]:
        (await fetch())[0].append(2)
        return await fetch()

    async with open_box([grow]) as box:
        assert await box.run(grow()) == shared == [[1]]
