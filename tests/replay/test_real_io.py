"""Workflow code that waits for the world outside its run fails with the line and the fix."""

import asyncio
import concurrent.futures
import socket
import sys

import anyio
import pytest

import kit
from kit.testing import Sandbox, replay

from .common import echo, echoed, marked_line


async def reads_a_socket(_):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await asyncio.get_running_loop().sock_recv(ours, 1)  # here


async def opens_a_stream(_):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await asyncio.open_connection(sock=ours)  # here


async def runs_a_program(_):
    await asyncio.create_subprocess_exec(sys.executable, "-V")  # here


async def uses_a_thread(_):
    await asyncio.to_thread(int)  # here


async def uses_an_anyio_thread(_):
    await anyio.to_thread.run_sync(int)  # here


async def wraps_a_threads_future(_):
    await asyncio.wrap_future(concurrent.futures.Future())  # here


async def awaits_the_hosts_future(future):
    await future  # here


async def gathers_the_hosts_future(future):
    await asyncio.gather(asyncio.sleep(1), future)  # here


async def shields_the_hosts_future(future):
    await asyncio.shield(future)  # here


async def waits_for_the_hosts_future(future):
    await asyncio.wait([future])  # here


async def limits_the_hosts_future(future):
    await asyncio.wait_for(future, 3600)  # here


@pytest.mark.parametrize(
    "body",
    [
        reads_a_socket,
        opens_a_stream,
        runs_a_program,
        uses_a_thread,
        uses_an_anyio_thread,
        wraps_a_threads_future,
        awaits_the_hosts_future,
        gathers_the_hosts_future,
        shields_the_hosts_future,
        waits_for_the_hosts_future,
        limits_the_hosts_future,
    ],
)
async def test_it_is_a_usage_error(body):
    future = asyncio.get_running_loop().create_future()

    @kit.workflow
    async def flow():
        await body(future)

    async with kit.Engine(":memory:", [flow]) as engine:
        run = await engine.start(flow())
        with pytest.raises(kit.UsageError, match=r"move this into a @kit\.step") as caught:
            await run.result(timeout=10)
    assert marked_line(body) in str(caught.value)


@pytest.mark.parametrize("body", [reads_a_socket, uses_a_thread, awaits_the_hosts_future, waits_for_the_hosts_future])
@pytest.mark.parametrize("then", ["returns", "calls a step", "continues as new"])
async def test_swallowing_the_error_blocks_the_run(body, then):
    future = asyncio.get_running_loop().create_future()

    @kit.workflow
    async def flow():
        await asyncio.gather(body(future), return_exceptions=True)
        if then == "continues as new":
            kit.continue_as_new(flow())
        return then == "calls a step" and await echo("a wrong answer")

    async with Sandbox([flow]) as box:
        with pytest.raises(kit.RunBlocked, match="caught that error and went on") as caught:
            await box.run(flow())
        assert box.calls(echo) == []
    assert marked_line(body) in str(caught.value)


async def test_the_workflow_may_clean_up_after_the_error():
    @kit.workflow
    async def flow():
        try:
            async with kit.Saga() as saga:
                saga.on_failure(echo, "undone")
                await uses_a_thread(None)
        finally:
            await echo("cleaned up")

    async with Sandbox([flow]) as box:
        with pytest.raises(kit.UsageError):
            await box.run(flow())
        assert echoed(box) == ["undone", "cleaned up"]


async def test_an_event_that_the_host_sets_fails_the_run():
    shared, waiting = asyncio.Event(), asyncio.Event()

    @kit.step
    async def announce():
        waiting.set()

    async def wait():
        await shared.wait()  # here

    @kit.workflow
    async def flow():
        await asyncio.gather(wait(), announce())

    async with kit.Engine(":memory:", [flow]) as engine:
        run = await engine.start(flow())
        await waiting.wait()
        shared.set()
        with pytest.raises(kit.UsageError, match="shared with other code") as caught:
            await run.result()
    assert marked_line(wait) in str(caught.value)


async def test_the_engine_cannot_be_queried_from_workflow_code():
    @kit.workflow
    async def flow():
        await engine.list()

    async with kit.Engine(":memory:", [flow]) as engine:
        with pytest.raises(kit.UsageError, match=r"move this into a @kit\.step"):
            await engine.run(flow())


async def test_the_hosts_task_and_loop_are_left_as_they_were():
    @kit.workflow
    async def flow():
        return await echo(1)

    before = asyncio.current_task(), asyncio.get_running_loop(), sys.get_asyncgen_hooks()
    async with kit.Engine(":memory:", [flow]) as engine:
        run = await engine.start(flow())
        await run.result()
        await replay(await run.history(), [flow])
    assert (asyncio.current_task(), asyncio.get_running_loop(), sys.get_asyncgen_hooks()) == before
