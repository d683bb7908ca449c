"""Freeing a run's memory unwinds its code, and has no durable effect."""

import asyncio
import contextlib
import gc
import weakref

import anyio
import pytest

import kit
from kit.testing import Sandbox

from ..support import DAY
from .common import echo, echoed

progress = kit.Feed("progress", str)


async def release():
    progress.publish("releasing")
    kit.logger.warning("releasing")
    await echo("release")


async def in_finally():
    try:
        await asyncio.sleep(DAY)
    finally:
        await release()


async def under_wait_for():
    try:
        await asyncio.sleep(DAY)
    finally:
        await asyncio.wait_for(release(), 60)


async def after_a_pause():
    try:
        await asyncio.sleep(DAY)
    finally:
        await asyncio.sleep(1)
        await release()


async def gathered():
    try:
        await asyncio.sleep(DAY)
    finally:
        await asyncio.gather(release(), return_exceptions=True)


async def shielded():
    try:
        await anyio.sleep(DAY)
    finally:
        with anyio.CancelScope(shield=True):
            await asyncio.shield(release())


async def in_groups():
    async with asyncio.TaskGroup() as outer, anyio.create_task_group() as inner:
        outer.create_task(asyncio.sleep(DAY))
        inner.start_soon(in_finally)


async def on_an_event():
    event = asyncio.Event()
    asyncio.get_running_loop().call_later(DAY, event.set)
    try:
        await event.wait()
    finally:
        await event.wait()
        await release()


async def holding():
    try:
        yield
    finally:
        await release()


async def in_a_context_manager():
    async with contextlib.asynccontextmanager(holding)():
        await asyncio.sleep(DAY)


async def in_a_generator():
    async for _ in holding():
        await asyncio.sleep(DAY)


async def in_a_dropped_generator():
    async for _ in holding():
        break
    await asyncio.sleep(DAY)


async def catching_the_cancel():
    with contextlib.suppress(BaseException):
        await asyncio.sleep(DAY)
    await release()


async def retrying_forever():
    for call in (lambda: asyncio.sleep(DAY), release):
        while True:
            with contextlib.suppress(BaseException):
                await call()
                break


async def retrying_the_release_forever():
    try:
        await asyncio.sleep(DAY)
    finally:
        released = False
        while not released:
            with contextlib.suppress(BaseException):
                await release()
                released = True


@pytest.mark.parametrize(
    "body",
    [
        in_finally,
        under_wait_for,
        after_a_pause,
        gathered,
        shielded,
        in_groups,
        on_an_event,
        in_a_context_manager,
        in_a_generator,
        in_a_dropped_generator,
        catching_the_cancel,
        retrying_forever,
        retrying_the_release_forever,
    ],
)
async def test_clean_up_happens_once_at_the_real_end(body, caplog):
    @kit.workflow
    async def sleeper():
        await body()

    @kit.workflow
    async def collector():
        gc.collect()
        await echo("collected")

    async with Sandbox([sleeper, collector]) as box:
        run = await box.start(sleeper())
        before = await run.history()
        await box.crash()
        await box.run(collector())
        assert echoed(box) == ["collected"]
        assert await run.history() == before
        assert caplog.messages == []

        await box.finish(run)
        assert echoed(box) == ["collected", "release"]
        assert [entry.value async for entry in run.stream(progress)] == ["releasing"]
    assert caplog.messages == ["releasing"]


async def test_a_saga_does_not_compensate():
    @kit.workflow
    async def flow():
        async with kit.Saga() as saga:
            saga.on_failure(echo, "refund")
            await asyncio.sleep(DAY)

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        await box.crash()
        await box.finish(run)
        assert echoed(box) == []


async def test_what_the_workflow_held_is_freed():
    held = weakref.WeakSet()

    class Large:
        pass

    @kit.workflow
    async def flow():
        held.add(large := Large())
        await asyncio.gather(asyncio.sleep(DAY, large), asyncio.Event().wait())

    async with Sandbox([flow]) as box:
        await box.start(flow())
        assert len(held) == 1
        await box.crash()
        gc.collect()
        assert len(held) == 0
