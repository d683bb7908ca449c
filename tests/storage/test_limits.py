"""Anything ordinary is accepted. What is past a limit is refused clearly, and loses nothing."""

import random

import pytest

import kit
from kit._model import limits

from ..support.workflows import collect, number, reaches, worker

IDS = [
    *["a", "A", " ", "a ", "0", "00", "1e3", "null", "-1", "..", "a/b\\c", "%", "_", "?", "$1", "{a,b}", '["a"]'],
    *["'; DROP TABLE kit_runs; --", '"quoted"', "line\nbreak\ttab", "\x1b[31m", "\x7f", "\ufeff", "\uffff"],
    *["\u00e9", "e\u0301", "订单", "🐝", "\u202eright to left"],
    "🐝" * (limits.NAME_BYTES // 4),
    random.Random(0).randbytes(limits.NAME_BYTES // 2).hex(),  # Too random for an index to compress.
]


async def test_any_ordinary_string_is_an_id_and_a_key(database, ledger):
    async with worker(database, ledger) as engine:
        for id in IDS:
            await engine.start(collect(2), id=id, queue_key=id)
        for index, id in enumerate(IDS):
            run = await engine.get(id)
            await run.send(number, index, idempotency_key=id)
            await run.send(number, -1, idempotency_key=id)
            await run.send(number, 0)
            assert await run.result() == [index, 0]
        assert [(info.id, info.queue_key) for info in await engine.list()] == [(id, id) for id in reversed(IDS)]


@pytest.mark.parametrize(
    ("id", "problem"),
    [("", "non-empty"), (7, "string"), ("a\0b", "NUL"), ("\ud800", "surrogate"), ("é" * 501, "1,002 bytes")],
    ids=["empty", "number", "nul", "surrogate", "long"],
)
async def test_an_id_that_cannot_be_stored_is_refused(sqlite_path, id, problem):
    async with kit.Engine(sqlite_path) as engine:
        with pytest.raises(kit.UsageError, match=problem):
            await engine.start(collect(0), id=id)
        assert await engine.list() == []


async def test_a_full_inbox_refuses_signals_until_the_run_catches_up(database, ledger, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SIGNALS", 3)
    async with kit.Engine(database) as client:
        run = await client.start(collect(4), id="slow")
        for n in range(3):
            await run.send(number, n)
        with pytest.raises(kit.InboxFull, match="3 unread signals"):
            await run.send(number, 3, idempotency_key="last")
        async with worker(database, ledger):
            await ledger.shows("step", "slow", "got 2")
            await run.send(number, 3, idempotency_key="last")  # The refusal did not use the key up.
            assert await run.result() == [0, 1, 2, 3]


async def test_a_history_at_its_limit_blocks_and_goes_on_under_a_higher_one(database, ledger):
    async with worker(database, ledger, history_limit=11) as engine:
        run = await engine.start(collect(10), id="long")
        for n in range(10):
            await run.send(number, n)
        with pytest.raises(kit.RunBlocked, match=r"11 checkpoints.*continue_as_new"):
            await run.result()
        await reaches(run, "blocked")
    async with worker(database, ledger) as engine:
        assert await (await engine.get("long")).result() == list(range(10))
    assert ledger.count("step") == 10


@kit.step
async def reverse(document: bytes) -> bytes:
    return document[::-1]


@kit.workflow
async def convert(document: bytes) -> bytes:
    return await reverse(document)


async def test_a_document_of_twenty_megabytes_is_ordinary(database, ledger):
    document = random.Random(0).randbytes(20_000_000)
    async with worker(database, ledger, convert) as engine:
        await engine.run(convert(document), id="big")
    async with kit.Engine(database) as client:
        matches = await (await client.get("big", convert)).result() == document[::-1]
    assert matches


def test_a_value_past_the_limit_is_refused_at_the_call():
    with pytest.raises(kit.PayloadError, match="limit"):
        convert(bytes(limits.PAYLOAD_BYTES + 1))
