"""kit as a guest in someone else's process."""

import asyncio
import contextvars
import logging
import sys
import threading
import time
import traceback

import pytest
import tenacity

import kit
from kit.testing import Sandbox

from ..examples.programs import python
from ..support import HOUR, MINUTE
from .common import echo, go, note
from .test_steps import calling

tenant = contextvars.ContextVar("tenant", default=None)


def old_style(loop, coroutine, **options):
    """As written before tasks took a context."""
    return asyncio.Task(coroutine, loop=loop, name=options.get("name"))


@pytest.mark.parametrize("factory", [old_style, *([asyncio.eager_task_factory] if sys.version_info >= (3, 12) else [])])
async def test_any_task_factory_will_do(factory, database):
    @kit.step(retry=tenacity.Retrying())
    async def flaky() -> int:
        return 1 // (kit.current().attempt - 1)

    loop = asyncio.get_running_loop()
    before = loop.get_task_factory()
    loop.set_task_factory(factory)
    try:
        async with kit.Engine(database, [flow := calling(flaky)]) as engine:
            assert await engine.run(flow()) == 1
    finally:
        loop.set_task_factory(before)


async def test_no_step_sees_the_context_of_a_request_or_of_another_step():
    def look() -> str | None:
        seen = tenant.get()
        tenant.set("a step's")
        return seen

    async def look_async() -> str | None:
        return look()

    @kit.workflow
    async def flow() -> list[str | None]:
        return [await kit.step(it)() for it in (look, look_async) * 2]

    token = tenant.set("the opener's")
    async with kit.Engine(":memory:", [flow]) as engine:
        assert await engine.run(flow()) == [None] * 4
    tenant.reset(token)


async def test_failures_are_logged_with_their_exceptions_in_their_attempts_context(caplog):
    @kit.step(retry=2)
    async def sync(name: str) -> None:
        tenant.set(name)
        await kit.sleep(len(name))
        raise ValueError(name)

    @kit.workflow
    async def job(name: str) -> None:
        await sync(name)

    caplog.handler.addFilter(lambda record: vars(record).update(tenant=tenant.get()) or True)
    async with Sandbox([job]) as box:
        for name in ("slow", "b"):
            await box.start(job(name), id=name)
        await box.advance(HOUR)
    seen = [(it.levelname, it.run_id, it.tenant, str(it.exc_info[1])) for it in caplog.records]
    assert sorted(seen) == [(level, *[name] * 3) for level in ("ERROR", "WARNING") for name in ("b", "slow")]
    error = caplog.records[-1].exc_info[1]
    assert [traceback.extract_tb(it.__traceback__)[-1].name for it in (error, error.__cause__)] == ["job", "sync"]


async def cancels_itself():
    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
    await asyncio.Event().wait()


async def awaits_a_cancelled_task_after_a_groups_failure():
    async def fail():
        raise ValueError

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except* ValueError:
        pass
    (helper := asyncio.create_task(asyncio.sleep(9))).cancel()
    await helper


@pytest.mark.parametrize("body", [cancels_itself, awaits_a_cancelled_task_after_a_groups_failure])
async def test_a_step_that_cancels_itself_is_one_failed_attempt(body):
    async with Sandbox([flow := calling(step := kit.step(body))], max_commits=50) as box:
        with pytest.raises(kit.StandInError, match="CancelledError"):
            await box.run(flow())
        assert len(box.calls(step)) == 1


async def test_an_async_step_that_blocks_past_its_timeout_is_logged(caplog):
    @kit.step(timeout=0.001)
    async def blocking() -> str:
        time.sleep(0.003)
        return "late"

    async with kit.Engine(":memory:", [flow := calling(blocking)]) as engine:
        assert await engine.run(flow()) == "late"
    assert "past its timeout" in caplog.text and "plain def" in caplog.text


async def test_a_thread_that_holds_up_its_retry_is_logged_and_shown(open_box, caplog):
    entered, release = threading.Event(), threading.Event()

    @kit.step(timeout=MINUTE, retry=2)
    def download() -> None:
        entered.set()
        release.wait()

    @kit.workflow
    async def flow() -> None:
        await download()
        await go.receive()

    async with open_box([flow]) as box:
        run = await box.start(flow(), wait_for_steps=False)
        await asyncio.to_thread(entered.wait)
        await box.advance(HOUR, wait_for_steps=False)
        held = (await run.info()).waiting_on
        release.set()
        await box.settle()
        assert (await run.info()).waiting_on == "signal 'go'"
    assert "the thread of step download" in held and "cannot be stopped" in caplog.text


@pytest.mark.parametrize(
    "part",
    [
        "kit._store.reads.turns",
        "kit._replay.execution.Execution.replay",
        "kit._replay.execution.Execution.deliver",
        "kit._store.turns.Advance.touches",
        "kit._engine.worker.attempt.Attempt.__init__",
        "kit._engine.worker.verdict.Verdict.of",
    ],
)
async def test_a_fault_inside_kit_blocks_its_run_and_hangs_nothing(part, sqlite_path, monkeypatch, caplog):
    def broken(*_, **__):
        raise AttributeError("a fault")

    @kit.workflow
    async def flow() -> str:
        await go.receive()
        return await note("done")

    async with Sandbox([flow], database=sqlite_path) as box:
        await box.start(flow(), id="one")
    async with kit.Engine(sqlite_path, [flow, echo], grace=HOUR) as engine:
        run = await engine.get("one")
        with monkeypatch.context() as patches:
            patches.setattr(part, broken)
            await run.send(go)
            with pytest.raises(kit.RunBlocked, match="a fault"):
                await run.result()
        assert await engine.run(echo("others go on"))
        await run.resume()
        assert await run.result() == "done"
    assert any(it.levelno == logging.ERROR and it.exc_info for it in caplog.records)


RENAMES = {
    "a scope's poll": "backend.CancelScope._deliver_cancellation.__name__ = '_deliver'",
    "the wait for a thread": """
del backend.AsyncIOBackend.run_sync_in_worker_thread, anyio.abc.AsyncBackend.run_sync_in_worker_thread
""",
    "as_completed": """
for it in (asyncio.as_completed, getattr(asyncio.tasks, "_AsCompletedIterator", kit.Saga).__init__):
    it.__code__ = it.__code__.replace(co_qualname="renamed")
""",
}


@pytest.mark.parametrize("rename", RENAMES)
def test_a_change_inside_asyncio_or_anyio_is_an_error_on_opening(rename, tmp_path):
    program = f"""
import asyncio, anyio.abc, anyio._backends._asyncio as backend, kit
{RENAMES[rename]}
async def main():
    try:
        async with kit.Engine(":memory:", [kit.workflow(main)]): pass
    except kit.UsageError as error:
        print(error)
asyncio.run(main())
"""
    assert "Upgrade kit, or go back" in python("-c", program, cwd=tmp_path)
