"""What piles up in the database does not make each later run cost more."""

import asyncio
from collections import Counter

import pytest

import kit
from kit._operator import admin
from kit._store import sqlite_sql
from kit.testing import Sandbox

from ..support import HOUR
from .costs import counting

go = kit.Signal("go")


@kit.step
async def break_down() -> None:
    raise ValueError("at the bottom")


@kit.workflow
async def nest(depth: int, in_groups: bool) -> None:
    if not depth:
        await break_down()
    elif in_groups:
        async with asyncio.TaskGroup() as group:
            group.create_task(nest(depth - 1, in_groups))
    else:
        await nest(depth - 1, in_groups)


@pytest.mark.parametrize("in_groups", [False, True])
async def test_a_failure_costs_the_same_at_each_level_and_keeps_its_origin(in_groups):
    async def bytes_for(depth):
        async with Sandbox([nest]) as box:
            with counting() as counts, pytest.raises(ExceptionGroup if in_groups else ValueError) as caught:
                await box.run(nest(depth, in_groups))
        assert 'raise ValueError("at the bottom")' in str(caught.value.__cause__)
        assert "middle of this chain are left out" in str(caught.value.__cause__)
        return counts["bytes"]

    assert await bytes_for(200) < 2.3 * await bytes_for(100)


async def test_a_short_chain_is_kept_whole():
    async with Sandbox([nest]) as box:
        with pytest.raises(ValueError, match="bottom") as caught:
            await box.run(nest(6, False))
    assert str(caught.value.__cause__).count("in nest") == 7


@kit.workflow
async def leaf(number: int) -> None: ...


@kit.workflow
async def parent(children: int, continues: bool = False) -> None:
    await kit.fan_out([leaf(n) for n in range(children)])
    await go.receive()
    if continues:
        kit.continue_as_new(parent(0))


async def test_kept_children_do_not_slow_retention(monkeypatch):
    counts, execute = Counter(), sqlite_sql._execute

    def counted(connection, *statement):
        connection.set_progress_handler(lambda: counts.update(instructions=10), 10)
        return execute(connection, *statement)

    async def instructions_with(children):
        async with Sandbox([leaf, parent], retention=HOUR) as box:
            await box.start(parent(children))
            await box.advance(2 * HOUR)
            counts.clear()
            for n in range(5):
                await box.run(leaf(n))
                await box.advance(2 * HOUR)
            return counts["instructions"]

    monkeypatch.setattr(sqlite_sql, "_execute", counted)
    assert await instructions_with(1000) < 1.2 * await instructions_with(100)


@pytest.mark.parametrize("continues", [False, True])
async def test_kept_children_go_once_their_parent_lets_go(open_box, continues):
    async with open_box([leaf, parent], retention=HOUR) as box:
        run = await box.start(parent(250, continues), id="parent")
        await box.advance(2 * HOUR)
        assert len(await box.engine.list(limit=1000)) == 251
        await run.send(go)
        await box.run(leaf(0))
        await box.advance(2 * HOUR)
        assert [info.id for info in await box.engine.list()] == (["parent"] if continues else [])


async def test_pruning_by_hand_gets_past_kept_children(open_box):
    async with open_box([leaf, parent]) as box:
        run = await box.start(parent(150))
        await box.advance(HOUR)
        await box.run(leaf(0))
        assert await admin.prune(box.engine, 0) == 1
        await run.terminate()
        assert await admin.prune(box.engine, 0) == 151
