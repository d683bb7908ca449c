import asyncio

import pytest

import kit

from ..support import DAY, HOUR, MINUTE
from .common import go, note, number, status, waiter, work


@kit.workflow
async def gate() -> str:
    try:
        return f"got {await number.receive(timeout=HOUR)}"
    except kit.ReceiveTimeout:
        return "timed out"


@kit.workflow
async def collect(count: int) -> list[int]:
    await work(MINUTE)
    return [await number.receive() for _ in range(count)]


async def test_signals_arrive_once_and_in_order_whenever_they_are_sent(open_box, database):
    async with open_box([collect]) as box:
        run = await box.start(collect(3), id="one", delay=MINUTE)
        await run.send(number, 1)
        await box.advance(MINUTE + 1)
        assert await status(run) == "running"
        await run.send(number, 2)
    async with kit.Engine(database) as client:
        await (await client.get("one")).send(number, 3)
    async with open_box([collect], now=box.now) as box:
        assert await box.finish(await box.engine.get("one")) == [1, 2, 3]


@pytest.mark.parametrize("how", ["timeout", "wait_for", "asyncio.timeout"])
async def test_expired_waits_consume_nothing(open_box, how):
    maybe = kit.Signal("maybe", int | None)

    async def receive():
        if how == "timeout":
            return await maybe.receive(timeout=HOUR)
        if how == "wait_for":
            return await asyncio.wait_for(maybe.receive(), HOUR)
        async with asyncio.timeout(HOUR):
            return await maybe.receive()

    @kit.workflow
    async def patient() -> tuple[int, int | None]:
        for timeouts in range(9):
            try:
                return timeouts, await receive()
            except TimeoutError:
                continue
        raise AssertionError

    async with open_box([patient]) as box:
        run = await box.start(patient())
        await box.advance(3 * HOUR)
        await run.send(maybe, None)
        assert await box.finish(run) == (3, None)


@pytest.mark.parametrize(("sent_after", "result"), [(59, "got 1"), (60, "got 1"), (61, "timed out")])
async def test_after_downtime_the_earlier_of_signal_and_deadline_wins(open_box, sent_after, result):
    async with open_box([gate]) as box:
        await box.start(gate(), id="one")
    async with open_box([], now=box.now) as client:
        await client.advance(sent_after * MINUTE)
        await (await client.engine.get("one")).send(number, 1)
        await client.advance(DAY)
    async with open_box([gate], now=client.now) as box:
        run = await box.engine.get("one")
        assert await box.finish(run) == result
        assert [it.unread for it in await run.history() if it.kind == "signal"] == [result == "timed out"]


async def test_a_woken_receiver_that_is_cancelled_passes_the_value_on(open_box):
    @kit.workflow
    async def fickle() -> int:
        first, second = asyncio.create_task(number.receive()), asyncio.create_task(number.receive())
        await asyncio.sleep(0)
        first._fut_waiter.remove_done_callback(wakeup := first._fut_waiter._callbacks[0][0])
        first._fut_waiter.add_done_callback(lambda _: first.cancel())
        first._fut_waiter.add_done_callback(wakeup)
        return await second

    async with open_box([fickle]) as box:
        run = await box.start(fickle())
        await run.send(number, 4)
        assert await box.finish(run) == 4


async def test_a_zero_timeout_drains_what_has_arrived(open_box):
    @kit.workflow
    async def drain() -> list[int]:
        await go.receive()
        values = []
        try:
            while True:
                values.append(await number.receive(timeout=0))
        except kit.ReceiveTimeout:
            return values

    async with open_box([drain]) as box:
        run = await box.start(drain())
        for value in range(3):
            await run.send(number, value)
        await run.send(go)
        assert await box.finish(run) == [0, 1, 2]


async def test_a_repeated_key_is_dropped_even_after_the_close(open_box):
    async with open_box([collect]) as box:
        run = await box.start(collect(2), signal=(number, 1, "a"))
        await run.send(number, 9, idempotency_key="a")
        await run.send(number, 2, idempotency_key="b")
        assert await box.finish(run) == [1, 2]
        await run.send(number, 9, idempotency_key="b")
        with pytest.raises(kit.RunClosed):
            await run.send(number, 9)
        with pytest.raises(kit.RunClosed):
            await run.send(go, idempotency_key="b")


async def test_signal_with_start_reaches_a_new_or_an_existing_run(open_box):
    async with open_box([collect]) as box:
        for value in (1, 2):
            run = await box.start(collect(2), id="one", signal=(number, value))
        assert await box.finish(run) == [1, 2]


async def test_a_burst_survives_continuations_and_a_crash(open_box):
    @kit.workflow
    async def relay(seen: list[int]) -> list[int]:
        seen = [*seen, await number.receive()]
        await work(1)
        if len(seen) < 200:
            kit.continue_as_new(relay(seen))
        return seen

    async with open_box([relay]) as box:
        run = await box.start(relay([]))
        await asyncio.gather(*(run.send(number, value, idempotency_key=str(value)) for value in range(200)))
        await box.advance(100.5)
        await box.crash()
        await run.send(number, 0, idempotency_key="0")
        assert await box.finish(run) == list(range(200))
        assert len(await run.history()) == 5


async def test_a_signal_of_another_type_is_set_aside(open_box):
    async with open_box([gate]) as box:
        run = await box.start(gate())
        await run.send(kit.Signal("number", str), "seven")
        await run.send(number, 7)
        assert await box.finish(run) == "got 7"
        (aside,) = [it for it in await run.history() if it.kind == "set_aside"]
    assert aside.value == "seven"
    assert "Expected `int`" in aside.error


async def test_a_workflow_signals_another_exactly_once(open_box):
    @kit.workflow
    async def sender(target: str) -> str:
        await kit.send(target, number, 1)
        await work(MINUTE)
        await kit.send(target, number, 2)
        try:
            await kit.send("nobody", go)
        except kit.RunNotFound:
            return await note("not found")
        return "found"

    async with open_box([sender, collect, waiter]) as box:
        target = await box.start(collect(2))
        run = await box.start(sender(target.id))
        await box.crash()
        assert await box.finish(run) == "not found"
        assert await box.finish(target) == [1, 2]
