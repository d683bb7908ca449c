"""A write that does not fit holds up no write that does."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import kit
from kit._engine.base.committer import Job
from kit._store import lifecycle, sqlite_sql

from ..support.sql import is_postgres, query
from .costs import counting

LARGE = bytes(300_000)
parcel = kit.Signal("parcel", bytes)


@kit.step
async def make(size: int) -> bytes:
    return bytes(size)


@kit.workflow
async def carry(load: bytes) -> int:
    return len(load)


@kit.workflow
async def produce(size: int) -> int:
    return len(await make(size))


async def before_each_checkpoint(url, statement):
    await query(
        url, f"CREATE FUNCTION vet() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {statement}; RETURN NEW; END$$"
    )
    await query(url, "CREATE TRIGGER vet BEFORE INSERT ON kit_journal FOR EACH ROW EXECUTE FUNCTION vet()")


@asynccontextmanager
async def sqlite_set_to(change, undo):
    """Applies `change` to kit's connections, since SQLite's limits belong to the connection."""
    run, settings = sqlite_sql.Connection.run, [change]

    def limited(connection, *arguments):
        settings[-1](connection)
        return run(connection, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite_sql.Connection, "run", limited)
        yield lambda: settings.append(undo)


@asynccontextmanager
async def nearly_full(database):
    """Gives `await free()`."""
    if is_postgres(database):
        await before_each_checkpoint(database, "IF length(NEW.turn) > 200000 THEN RAISE disk_full; END IF")
        yield lambda: query(database, "DROP FUNCTION vet CASCADE")
        return
    pages = (await query(database, "PRAGMA page_count"))[0][0] + 40

    def allow(most):
        return lambda connection: connection.execute(f"PRAGMA max_page_count = {most}").fetchall()

    async with sqlite_set_to(allow(pages), allow(10**6)) as undo:
        yield lambda: asyncio.to_thread(undo)


async def test_on_a_nearly_full_disk_small_writes_go_on_and_large_ones_wait(database):
    async with asyncio.timeout(30), kit.Engine(database, [carry, produce]) as engine, nearly_full(database) as free:
        large = [asyncio.create_task(engine.run(carry(LARGE))) for _ in range(3)]
        doomed, patient = [await engine.start(produce(len(LARGE))) for _ in range(2)]
        assert await engine.run(carry(b"x")) == 1
        await doomed.terminate()
        assert not any(task.done() for task in large)
        await free()
        assert await asyncio.gather(*large, patient.result()) == [len(LARGE)] * 4
        assert (await doomed.info()).status == "terminated"


async def test_a_caller_that_waits_for_room_is_told_when_the_engine_closes(database):
    async with asyncio.timeout(30), AsyncExitStack() as outlasting, kit.Engine(database) as engine:
        await outlasting.enter_async_context(nearly_full(database))
        large = asyncio.create_task(engine.start(carry(LARGE)))
        await asyncio.create_task(engine.start(carry(b"x")))
    with pytest.raises(kit.StorageError, match="closed"):
        await large


async def test_a_batch_or_a_write_passes_the_statement_timeout(postgres_url):
    url = f"{postgres_url}&options=-c%20statement_timeout%3D500"
    async with asyncio.timeout(30), kit.Engine(url) as engine:
        await before_each_checkpoint(postgres_url, "PERFORM pg_sleep(0.05 + length(NEW.turn) / 100000)")
        hopeless = asyncio.create_task(engine.start(carry(LARGE)))
        runs = await asyncio.gather(*(engine.start(carry(b"x")) for _ in range(12)))
        await runs[0].terminate()
        assert not hopeless.done()
        hopeless.cancel()
        assert len(await engine.list()) == 12


async def test_a_value_that_sqlite_finds_too_big(sqlite_path):
    def limit(connection):
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 200_000)

    async with kit.Engine(sqlite_path, [carry, produce]) as engine, sqlite_set_to(limit, None):
        stuck = await engine.start(produce(len(LARGE)))
        large, small = await asyncio.gather(engine.run(carry(LARGE)), engine.run(carry(b"x")), return_exceptions=True)
        assert (str(large), small) == (f"{sqlite_path} refused the write: string or blob too big", 1)
        await stuck.terminate()


async def test_large_starts_and_sends_do_not_share_a_transaction(database):
    load = bytes(5_000_000)
    async with kit.Engine(database, durability="process") as engine:
        with counting() as counts:
            runs = await asyncio.gather(*(engine.start(carry(load)) for _ in range(4)))
            await asyncio.gather(*(run.send(parcel, load) for run in runs))
    assert counts["bytes at once"] < 2 * len(load)


async def faulty(*_, **__):
    raise ZeroDivisionError("a bug")


async def test_a_fault_in_a_callers_write_reaches_that_caller_alone(database, monkeypatch):
    monkeypatch.setattr(lifecycle, "cancel", faulty)
    async with kit.Engine(database) as engine:
        run = await engine.start(carry(b""))
        error, _ = await asyncio.gather(run.cancel(), run.terminate(), return_exceptions=True)
        assert isinstance(error, kit.StorageError) and isinstance(error.__cause__, ZeroDivisionError)
        assert (await run.info()).status == "terminated"


async def test_a_fault_in_a_workers_job_is_handed_over_or_fails_the_engine(database):
    faults = asyncio.Queue()
    with pytest.raises(kit.StorageError, match="has failed: a bug"):
        async with asyncio.timeout(30), kit.Engine(database, [carry]) as engine:
            committer = engine._open("a test").committer
            committer.submit(Job(faulty, done=print, on_fault=faults.put_nowait))
            assert isinstance(await faults.get(), ZeroDivisionError)
            assert await engine.run(carry(b"x")) == 1
            committer.submit(Job(faulty, done=print))
            await asyncio.Event().wait()
