import asyncio

import pytest

import kit

from ..support import HOUR
from .common import go, work

progress = kit.Feed("progress", int)
deposit = kit.Request("deposit", int, int)


async def test_a_workflow_publishes_once_however_often_it_replays(open_box):
    @kit.workflow
    async def counting() -> None:
        await go.receive()
        for n in range(3):
            progress.publish(n)
            await kit.sleep(HOUR)

    async with open_box([counting]) as box:
        run = await box.start(counting())
        assert await run.latest(progress) is None
        await run.send(go)
        await box.advance(HOUR)
        await box.crash()
        assert await run.latest(progress) == 1
        assert [it.value async for it in run.stream(progress, follow=False)] == [0, 1]
        await box.finish(run)
        assert [(it.seq, it.value, it.attempt) async for it in run.stream(progress, after=1)] == [
            (2, 1, None),
            (3, 2, None),
        ]


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_step_publishes_on_each_attempt_without_growing_the_history(open_box, in_thread):
    def publish():
        for n in range(1200):
            progress.publish(n)
        if kit.current().attempt == 1:
            raise OSError

    async def publish_async():
        publish()

    step = kit.step(retry=2)(publish if in_thread else publish_async)

    @kit.workflow
    async def streaming() -> None:
        await step()
        progress.publish(-1)

    async with open_box([streaming]) as box:
        run = await box.start(streaming())
        await box.finish(run)
        entries = [(it.attempt, it.value) async for it in run.stream(progress)]
        assert entries == [(attempt, n) for attempt in (1, 2) for n in range(1200)] + [(None, -1)]
        assert len(await run.history()) == 5


async def test_another_engine_sees_a_steps_values_while_it_runs(database):
    seen = asyncio.Queue()

    @kit.step
    async def converse() -> None:
        for n in range(3):
            progress.publish(n)
            assert await seen.get() == n

    @kit.workflow
    async def streaming() -> str:
        await converse()
        return "done"

    async with kit.Engine(database, [streaming]) as engine, kit.Engine(database) as client:
        run = await client.get((await engine.start(streaming())).id)
        async for entry in run.stream(progress):
            seen.put_nowait(entry.value)
        assert await run.result() == "done"


async def test_querying_from_workflow_code_points_to_a_step(open_box):
    handles = []

    @kit.workflow
    async def nosy() -> None:
        await go.receive()
        await handles[0].latest(progress)

    async with open_box([nosy]) as box:
        handles.append(run := await box.start(nosy(), signal=None))
        await run.send(go)
        with pytest.raises(kit.UsageError, match=r"@kit\.step"):
            await box.finish(run)


@kit.workflow
async def account() -> int:
    balance = 0
    while balance < 100:
        message = await deposit.receive()
        if message.value < 0:
            message.reject(ValueError("negative"))
        elif message.value == 0:
            await work(HOUR)
            message.reply(balance)
        elif message.value < 1000:
            balance += message.value
            message.reply(balance)
        else:
            break
    return balance


async def test_ask_gives_the_reply_or_the_rejection_once_a_key(open_box):
    async with open_box([account]) as box:
        run = await box.start(account())
        assert await run.ask(deposit, 10, idempotency_key="a") == 10
        with pytest.raises(ValueError, match="negative"):
            await run.ask(deposit, -1)
        await box.crash()
        assert await run.ask(deposit, 10, idempotency_key="a") == 10
        assert await run.ask(deposit, 90, idempotency_key="b") == 100
        assert await run.ask(deposit, 90, idempotency_key="b") == 100
        with pytest.raises(kit.RunClosed):
            await run.ask(deposit, 1)


async def test_ask_can_time_out_and_be_taken_up_again(open_box):
    async with open_box([account]) as box:
        run = await box.start(account())
        with pytest.raises(TimeoutError):
            await run.ask(deposit, 0, timeout=0, idempotency_key="slow")
        await box.advance(HOUR)
        assert await run.ask(deposit, 0, idempotency_key="slow") == 0
        with pytest.raises(kit.PayloadError):
            await run.ask(kit.Request("deposit", str, int), "ten")
        with pytest.raises(kit.RunClosed, match="did not answer"):
            await run.ask(deposit, 1000)


async def test_ask_works_across_engines(database):
    async with kit.Engine(database, [account]), kit.Engine(database) as client:
        run = await client.start(account())
        assert sorted(await asyncio.gather(*(run.ask(deposit, 1) for _ in range(20)))) == list(range(1, 21))
