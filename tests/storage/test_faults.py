"""A fault that may pass pauses work. One that will not is told to everyone at once."""

import asyncio
import logging
import os
import resource
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest

import kit
from kit._engine.base import committer

from ..support.ledger import eventually
from ..support.sql import is_postgres, outside_connection, query
from ..support.workflows import collect, job, number, reaches, steps_of, worker


@pytest.fixture(autouse=True)
def warn_at_the_first_retry(monkeypatch):
    monkeypatch.setattr(committer, "_FIRST_PAUSE", 0.25)


@asynccontextmanager
async def write_lock_held(database):
    async with outside_connection(database) as execute:
        if is_postgres(database):
            await execute("BEGIN")
        await execute("LOCK TABLE kit_runs IN EXCLUSIVE MODE" if is_postgres(database) else "BEGIN IMMEDIATE")
        yield


@asynccontextmanager
async def journal_refuses_rows(database, condition="raise_exception"):
    trigger = "CREATE TRIGGER refuse BEFORE INSERT ON kit_journal FOR EACH ROW"
    async with outside_connection(database) as execute:
        if is_postgres(database):
            await execute(f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {condition}; END'")
            await execute(f"{trigger} EXECUTE FUNCTION fail()")
        else:
            await execute(f"{trigger} BEGIN SELECT RAISE(FAIL, 'refused'); END")
        yield
        await execute("DROP FUNCTION fail CASCADE" if is_postgres(database) else "DROP TRIGGER refuse")


@asynccontextmanager
async def files_cannot_grow(_):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Past the ledger's end, short of the log's.
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@asynccontextmanager
async def run_that_meets(fault, database, ledger):
    """Enters the block once kit has said that it is retrying, and afterwards checks that the run is unharmed."""
    warned = asyncio.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "trying again" in record.getMessage() and warned.set()
    logging.getLogger("kit").addHandler(handler)
    try:
        async with worker(database, ledger) as engine:
            run = await engine.start(job("go"), id="held")
            await ledger.shows("step", "held", "middle")
            async with fault:
                ledger.note("go")
                await warned.wait()
                assert (await run.info()).status == "running"
                assert steps_of(ledger, "held") == ["first", "middle"]  # Nothing starts ahead of its commit.
                yield engine
            assert await run.result() == [os.getpid()] * 3
            assert not any(checkpoint.error for checkpoint in await run.history())
            assert steps_of(ledger, "held") == ["first", "middle", "last"]
    finally:
        logging.getLogger("kit").removeHandler(handler)


async def runs_and_callers_wait(fault, database, ledger):
    async with run_that_meets(fault, database, ledger) as engine:
        start = asyncio.create_task(engine.start(collect(0), id="patient"))
        await asyncio.wait([start], timeout=0.3)
        assert not start.done()
        assert [info.id for info in await engine.list()] == ["held"]
    assert (await start).id == "patient"
    assert await query(database, "SELECT count(*) FROM kit_runs") == [(2,)]


async def test_another_connection_holds_the_write_lock(database, ledger):
    await runs_and_callers_wait(write_lock_held(database), database, ledger)


async def test_no_connection_can_write_during_a_checkpoint(sqlite_path, ledger, monkeypatch):
    """A write beside a checkpoint is what SQLite's WAL-reset bug needs."""
    connect, refusals = sqlite3.connect, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(sqlite_path, timeout=0)) as outsider:
                try:
                    refusals.append(outsider.execute("BEGIN IMMEDIATE") and None)
                except sqlite3.OperationalError as error:
                    refusals.append(str(error))

    def traced(*args, **options):
        (connection := connect(*args, **options)).set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    async with worker(sqlite_path, ledger, carry) as engine:
        for _ in range(20):
            await engine.run(carry(bytes(1_000_000)))
            assert os.path.getsize(f"{sqlite_path}-wal") < 8_000_000
    assert len(refusals) >= 3 and set(refusals) == {"database is locked"}


async def fill_the_disk(database, ledger):
    await runs_and_callers_wait(files_cannot_grow(database), database, ledger)


async def test_the_disk_fills_and_is_freed(sqlite_path, spawn):
    await spawn(fill_the_disk, sqlite_path).succeeds()  # The limit is the whole process's.
    assert await query(sqlite_path, "PRAGMA integrity_check") == [("ok",)]


async def test_the_servers_disk_fills_and_is_freed(postgres_url, ledger):
    await runs_and_callers_wait(journal_refuses_rows(postgres_url, "disk_full"), postgres_url, ledger)


async def test_a_statement_fails_in_the_middle_of_a_transaction(database, ledger):
    async with run_that_meets(journal_refuses_rows(database), database, ledger) as engine:
        with pytest.raises(kit.StorageError, match="refused the write"):
            await engine.start(job(), id="refused")
        assert [info.id for info in await engine.list()] == ["held"]


async def test_a_fatal_fault_reaches_callers_and_the_host(database, ledger, caplog):
    with pytest.raises(kit.StorageError, match=r"has failed.*kit_inbox"):
        async with worker(database, ledger) as engine:
            run = await engine.start(collect(1), id="waits")
            await reaches(run, "waiting")
            waiter = asyncio.create_task(run.result())
            await query(database, "ALTER TABLE kit_inbox RENAME TO mislaid")
            sender = asyncio.create_task(run.send(number, 1))
            await asyncio.Event().wait()  # An idle host, which calls nothing.
    for caller in (waiter, sender):
        with pytest.raises(kit.StorageError, match="kit_inbox"):
            await caller
    with pytest.raises(kit.StorageError, match="has failed"):
        await engine.list()
    assert [record.levelname for record in caplog.records] == ["CRITICAL"]
    await query(database, "ALTER TABLE mislaid RENAME TO kit_inbox")
    async with worker(database, ledger) as engine:
        assert await engine.run(collect(1), id="waits", signal=(number, 2)) == [2]


@kit.workflow
async def carry(load: bytes) -> int:
    return len(load)


async def test_the_log_shrinks_once_an_outside_reader_leaves(sqlite_path, ledger):
    def log_size():
        return os.path.getsize(f"{sqlite_path}-wal")

    async def write_and_check():
        await engine.run(carry(bytes(1000)))
        return log_size() <= 8_000_000

    async with worker(sqlite_path, ledger, carry) as engine:
        async with outside_connection(sqlite_path) as execute:
            await execute("BEGIN")
            await execute("SELECT count(*) FROM kit_runs")
            for _ in range(20):
                await engine.run(carry(bytes(1_000_000)))
            assert log_size() > 20_000_000
        await eventually(write_and_check, seconds=10)
