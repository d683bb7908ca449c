import asyncio
import gc
import warnings
from typing import Annotated

import pydantic
import pytest

import kit

from ..support import HOUR
from .common import echo, go, note, notes, status, waiter


async def test_the_same_id_and_call_joins_the_run_open_or_closed(open_box):
    async with open_box([waiter]) as box:
        runs = await asyncio.gather(*(box.engine.start(waiter("a"), id="one") for _ in range(20)))
        await runs[0].send(go)
        assert await asyncio.gather(*(run.result() for run in runs)) == ["a"] * 20
        assert await box.run(waiter(label="a"), id="one") == "a"
        assert len(await box.engine.list()) == 1


async def test_the_same_id_with_another_call_is_refused(open_box):
    async with open_box([waiter, echo]) as box:
        await box.start(waiter("a"), id="one")
        with pytest.raises(kit.RunExists, match="other arguments"):
            await box.start(waiter("b"), id="one")
        with pytest.raises(kit.RunExists, match="another workflow"):
            await box.start(echo("a"), id="one", if_closed="restart")


async def test_restart_replaces_a_closed_run_with_new_keys(open_box):
    @kit.step
    async def key() -> str:
        return kit.current().idempotency_key

    @kit.workflow
    async def keyed(label: str) -> str:
        return await key()

    async with open_box([keyed]) as box:
        first = await box.run(keyed("a"), id="one")
        second = await box.run(keyed("b"), id="one", if_closed="restart")
        assert first != second == await (await box.engine.get("one")).result()


async def test_list_filters_and_pages_newest_first(open_box):
    async with open_box([waiter, echo]) as box:
        for index in range(7):
            await box.start(waiter() if index % 2 else echo("x"), id=str(index))

        async def ids(**filters):
            return "".join(info.id for info in await box.engine.list(**filters))

        assert await ids() == "6543210"
        assert await ids(limit=3, after="5") == "432"
        assert await ids(status="waiting") == await ids(workflow=waiter) == "531"
        assert await ids(status=[kit.Status.COMPLETED, "waiting"], limit=2) == "65"
        assert await ids(workflow="echo", status="waiting") == ""
        with pytest.raises(kit.UsageError, match="'waiting'"):
            await ids(status="sleeping")


async def test_info_and_history_tell_what_happened(open_box):
    @kit.workflow
    async def story(text: str) -> int:
        await note(text)
        await kit.sleep(HOUR)
        await go.receive()
        return 7

    async with open_box([story]) as box:
        began = box.now
        run = await box.start(story("hi"))
        assert "timer" in (await run.info()).waiting_on
        await box.advance(HOUR)
        assert (await run.info()).waiting_on == "signal 'go'"
        await run.send(go)
        await box.finish(run)
        info, history = await run.info(), await run.history()
    assert (info.created_at, info.started_at, info.closed_at, info.waiting_on) == (began, began, box.now, None)
    assert [(it.seq, it.kind, it.name, it.value) for it in history] == [
        (0, "created", "story", {"text": "hi"}),
        (1, "started", "story", None),
        (2, "step", "note", "hi"),
        (3, "timer", "sleep", None),
        (4, "signal", "go", None),
        (5, "completed", "story", 7),
    ]


async def test_giving_up_the_wait_leaves_the_run_alone(database):
    async with kit.Engine(database, [waiter]) as engine:
        run = await engine.start(waiter("a"))
        with pytest.raises(TimeoutError):
            await run.result(timeout=0)
        await run.send(go)
        assert await run.result() == "a"
        assert await (await engine.get(run.id)).result(timeout=0) == "a"


async def test_a_client_starts_signals_and_awaits_what_another_engine_runs(database):
    async with kit.Engine(database) as client:
        run = await client.start(waiter("a"), id="one")
        assert "no live engine" in (await run.info()).waiting_on
        async with kit.Engine(database, [waiter]):
            await run.send(go)
            assert await run.result() == "a"
        with pytest.raises(kit.RunNotFound):
            await client.get("other")


async def test_an_engine_refuses_a_workflow_it_does_not_serve(open_box):
    @kit.workflow
    async def parent() -> None:
        await waiter()

    async with open_box([parent]) as box:
        with pytest.raises(kit.UsageError, match="does not serve"):
            await box.start(echo("x"))
        with pytest.raises(kit.UsageError, match="does not serve"):
            await box.run(parent())
        assert await status(await box.start(echo("x"), queue="elsewhere")) == "pending"


async def test_misuse_says_what_to_write(sqlite_path):
    engine = kit.Engine(sqlite_path, [echo])
    with pytest.raises(kit.UsageError, match="async with"):
        await engine.start(echo("x"))
    async with engine:
        with pytest.raises(kit.UsageError, match=r"write echo\(\.\.\.\)"):
            await engine.start(echo)
        with pytest.raises(kit.UsageError, match=r"engine\.run"):
            await echo("x")
        with pytest.raises(kit.PayloadError, match="argument 'text'"):
            echo(1)
    with pytest.raises(kit.StorageError, match="closed"):
        await engine.list()


def test_a_dropped_call_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        echo("x")
        gc.collect()
    assert ["never awaited or started" in str(it.message) for it in caught] == [True]


async def test_delete_removes_only_a_closed_run(open_box):
    async with open_box([waiter]) as box:
        run = await box.start(waiter(), id="one")
        with pytest.raises(kit.UsageError, match="terminate"):
            await run.delete()
        await run.terminate()
        await run.delete()
        with pytest.raises(kit.RunNotFound):
            await run.result()
        assert await status(await box.start(waiter("new"), id="one")) == "waiting"
        assert notes(box) == []


async def test_a_waiting_run_leaves_memory_and_comes_back(sqlite_path):
    unloaded = asyncio.Event()
    host = asyncio.get_running_loop()

    @kit.workflow
    async def sleeper() -> str:
        try:
            await go.receive()
        finally:
            host.call_soon(unloaded.set)
        return await note("back")

    async with kit.Engine(sqlite_path, [sleeper]) as engine:
        run = await engine.start(sleeper())
        await unloaded.wait()
        await run.send(go)
        assert await run.result() == "back"


def test_pydantics_constraints_on_a_parameter_hold():
    @kit.workflow
    async def pay(cents: pydantic.PositiveInt, tips: list[Annotated[int, pydantic.Field(le=9)]] | None = None): ...

    pay(1, [9]).close()
    for call in (lambda: pay(-1), lambda: pay(1, [10]), lambda: pay.from_json({"cents": 0})):
        with pytest.raises(kit.PayloadError, match="constraint"):
            call()


async def test_saving_a_history_never_overwrites_the_database(sqlite_path):
    async with kit.Engine(sqlite_path, [echo]) as engine:
        run = await engine.start(echo("x"))
        with pytest.raises(kit.UsageError, match="another path"):
            (await run.history()).save(sqlite_path)
        assert await run.result() == "x"
