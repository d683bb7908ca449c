"""Opening a database: the first time, in a race, in another format, and when it is no database at all."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

import kit
from kit._store import schema

from ..support.ledger import eventually
from ..support.sql import is_postgres, outside_connection, query
from ..support.workflows import job, worker

PROCESSES = 8


def nth(database, round):
    return f"{database}_{round}"  # Another file, or another schema.


async def open_each_in_step(database, ledger, rounds):
    for round in range(rounds):
        ledger.note("at", round)
        await ledger.shows("at", round, times=PROCESSES)
        async with kit.Engine(nth(database, round)) as engine:
            await engine.start(job(), id=str(os.getpid()))


async def test_eight_processes_open_one_new_database_at_once(database, spawn):
    rounds = 3 if is_postgres(database) else 50
    for process in [spawn(open_each_in_step, database, rounds=rounds) for _ in range(PROCESSES)]:
        await process.succeeds()
    for round in range(rounds):
        found = await query(nth(database, round), "SELECT version, (SELECT count(*) FROM kit_runs) FROM kit_format")
        assert found == [(schema.FORMAT, PROCESSES)]
        if is_postgres(database):
            await query(database, f"DROP SCHEMA {nth(database, round).rpartition('=')[2]} CASCADE")


async def open_with_the_next_format(database, ledger, fail=False):
    async def migration(sql):
        ledger.note("migrating")
        await sql.fetch("ALTER TABLE kit_runs ADD COLUMN novelty bigint")
        if fail:
            os._exit(3)

    schema.MIGRATIONS[schema.FORMAT] = migration
    schema.FORMAT += 1
    ledger.note("ready")
    await ledger.shows("go")
    async with worker(database, ledger, grace=5) as engine:
        await (await engine.get("old")).result()


async def test_a_migration_runs_once_under_a_race(database, ledger, spawn):
    async with kit.Engine(database) as client:
        await client.start(job(), id="old")
    racers = [spawn(open_with_the_next_format, database) for _ in range(4)]
    await ledger.shows("ready", times=4)
    ledger.note("go")
    for racer in racers:
        await racer.succeeds()
    assert ledger.count("migrating") == 1
    assert await query(database, "SELECT version FROM kit_format") == [(schema.FORMAT + 1,)]
    with pytest.raises(kit.StorageError, match=r"newer than this kit's.*upgrade"):
        await kit.Engine(database).__aenter__()


async def test_a_migration_that_dies_halfway_leaves_the_old_format(database, ledger, spawn):
    async with kit.Engine(database) as client:
        await client.start(job(), id="old")
    ledger.note("go")
    assert await spawn(open_with_the_next_format, database, fail=True).exit_code() == 3
    assert await query(database, "SELECT version FROM kit_format") == [(schema.FORMAT,)]
    await spawn(open_with_the_next_format, database).succeeds()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def refused(path, cause, folder):
    before = contents(folder)
    with pytest.raises(kit.StorageError, match=cause) as caught:
        await kit.Engine(path, [job]).__aenter__()
    assert str(path) in str(caught.value)
    assert contents(folder) == before


async def test_a_file_that_is_not_a_database(tmp_path):
    (tmp_path / "notes.txt").write_text("These are somebody's only notes.\n" * 50)
    await refused(tmp_path / "notes.txt", "not a database", tmp_path)


async def test_a_newer_format(sqlite_path, tmp_path):
    async with kit.Engine(sqlite_path):
        pass
    await query(sqlite_path, "UPDATE kit_format SET version = 99")
    await refused(sqlite_path, "format 99, newer", tmp_path)


async def test_a_missing_folder(tmp_path):
    await refused(tmp_path / "missing" / "app.db", "does not exist", tmp_path)


async def test_a_folder(tmp_path):
    (tmp_path / "data").mkdir()
    await refused(tmp_path / "data", "is a folder", tmp_path)


async def open_read_only_places(database, _):
    async with kit.Engine(database):
        pass
    folder = Path(database).parent
    os.chmod(database, 0o444)
    await refused(database, "the file is read-only", folder)
    folder.chmod(0o555)
    try:
        await refused(folder / "new.db", "the folder .* is read-only", folder)
    finally:
        folder.chmod(0o755)


async def as_an_ordinary_user(_, ledger):
    async with kit.Engine(":memory:"):  # Imports all that is needed while the code is surely readable.
        pass
    if os.geteuid() == 0:  # To root nothing is read-only.
        os.setuid(65534)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        await open_read_only_places(f"{folder}/app.db", ledger)


async def test_a_read_only_file_or_folder(sqlite_path, spawn):
    await spawn(as_an_ordinary_user, sqlite_path).succeeds()


async def use_after_fork(database, ledger):
    async with worker(database, ledger) as engine:
        if (child := os.fork()) == 0:
            try:
                await engine.list()
            except kit.UsageError as error:
                ledger.note("refused", str(error))
            finally:
                os._exit(0)
        await asyncio.to_thread(os.waitpid, child, 0)
        await engine.run(job())


async def test_an_engine_refuses_to_be_used_after_fork(database, ledger, spawn):
    await spawn(use_after_fork, database).succeeds()
    assert "opened before fork()" in ledger.entries("refused")[0][0]


def is_being_written(path):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


async def start_one(database):
    async with kit.Engine(database) as engine:
        await engine.start(job(), id="child's")


async def fork_during_a_write(database, ledger):
    async with kit.Engine(database) as engine:
        writing = asyncio.create_task(engine.start(job()))
        await eventually(lambda: is_being_written(database))
        multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(start_one(database)), daemon=True
        ).start()
        ledger.note("forked")
        await writing
        await eventually(lambda: query(database, "SELECT 1 FROM kit_runs WHERE id = ?", "child's"), seconds=10)


async def test_a_child_that_is_forked_during_a_write_can_write(sqlite_path, ledger, spawn):
    async with kit.Engine(sqlite_path), outside_connection(sqlite_path) as execute:
        await execute("BEGIN IMMEDIATE")  # Draws the parent's write out.
        parent = spawn(fork_during_a_write, sqlite_path)
        await ledger.shows("forked")
    await parent.succeeds()


async def fork_a_survivor(database, ledger):
    # A child inherits the connections to a server, so there only the lease shows that its parent is dead.
    async with worker(database, ledger, lease=1 if is_postgres(database) else 3600) as engine:
        await engine.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        if os.fork() == 0:
            ledger.note("forked", os.getpid())
            time.sleep(120)
            os._exit(0)
        await asyncio.Event().wait()


async def test_a_forked_child_does_not_keep_its_dead_parents_runs(database, ledger, spawn):
    parent = spawn(fork_a_survivor, database)
    ((child,),) = await eventually(lambda: ledger.entries("forked"))
    try:
        parent.kill()
        ledger.note("go")
        async with worker(database, ledger) as engine:
            assert await (await engine.get("held")).result(timeout=20) == [parent.pid, os.getpid(), os.getpid()]
    finally:
        os.kill(child, signal.SIGKILL)


async def test_the_applications_own_tables_are_left_alone(sqlite_path, ledger):
    with closing(sqlite3.connect(sqlite_path)) as connection:
        connection.executescript("CREATE TABLE runs (km); INSERT INTO runs VALUES (42); PRAGMA user_version = 7")
    async with worker(sqlite_path, ledger) as engine:
        await engine.run(job())
    assert await query(sqlite_path, "SELECT km, user_version FROM runs, pragma_user_version") == [(42, 7)]
