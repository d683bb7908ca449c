"""The files of a SQLite database, and its backups."""

import asyncio
import os
import stat

import pytest

import kit

from ..support.ledger import eventually
from ..support.sql import query
from ..support.workflows import collect, job, number, serve, worker


def modes(folder):
    return {path.name.rstrip("0123456789abcdef"): stat.S_IMODE(path.stat().st_mode) for path in folder.glob("x.sql*")}


@pytest.fixture(params=[0, 0o022])
def any_umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


@pytest.mark.parametrize("given", [None, 0o660])
async def test_new_files_are_private_unless_the_database_is_shared(tmp_path, ledger, any_umask, given):
    if given:
        (tmp_path / "x.sql").touch()
        (tmp_path / "x.sql").chmod(given)
    async with worker(str(tmp_path / "x.sql"), ledger) as engine:
        await engine.run(job())
        names = [f"x.sql{suffix}" for suffix in ("", "-wal", "-shm", "-engine-")]
        assert modes(tmp_path) == dict.fromkeys(names, given or 0o600)
    assert set(modes(tmp_path)) == {"x.sql"}


async def test_dead_engines_leave_no_lock_files(sqlite_path, tmp_path, ledger, spawn):
    process = spawn(serve, sqlite_path)
    await ledger.shows("serving")
    process.kill()
    await query(sqlite_path, "DELETE FROM kit_engines")  # As when it had lost its lease.
    assert list(tmp_path.glob("*-engine-*"))
    async with worker(sqlite_path, ledger):
        pass
    assert not list(tmp_path.glob("*-engine-*"))


async def test_an_engine_whose_lock_file_is_deleted_makes_another(sqlite_path, tmp_path, ledger):
    async with worker(sqlite_path, ledger):
        (lock_file,) = tmp_path.glob("*-engine-*")
        lock_file.unlink()
        async with worker(sqlite_path, ledger):  # It takes the first for dead.
            await eventually(lock_file.exists, seconds=10)


async def test_a_backup_of_a_busy_database_is_consistent_and_resumes(sqlite_path, tmp_path, ledger, any_umask):
    copy, acknowledged = str(tmp_path / "x.sql"), []

    async def keep_busy():
        while True:
            acknowledged.append((await engine.start(job())).id)

    async with worker(sqlite_path, ledger) as engine:
        await engine.start(collect(2), id="open", signal=(number, 1))
        writer = asyncio.create_task(keep_busy())
        await ledger.shows("step", times=200)
        promised = list(acknowledged)
        await engine.backup(copy)
        writer.cancel()
    assert modes(tmp_path) == {"x.sql": 0o600}
    assert await query(copy, "PRAGMA integrity_check") == [("ok",)]
    async with worker(copy, ledger) as restored:
        for id in promised:
            assert await (await restored.get(id)).result() == [os.getpid()] * 3
        assert await restored.run(collect(2), id="open", signal=(number, 2)) == [1, 2]


async def test_a_backup_of_memory(tmp_path):
    async with kit.Engine(":memory:") as engine:
        await engine.start(job(), id="kept")
        await engine.backup(tmp_path / "copy.db")
    async with kit.Engine(tmp_path / "copy.db") as restored:
        assert [info.id for info in await restored.list()] == ["kept"]


async def test_a_backup_overwrites_nothing(sqlite_path, tmp_path):
    (tmp_path / "taken").write_text("precious")
    async with kit.Engine(sqlite_path) as engine:
        for path in (tmp_path / "taken", sqlite_path):
            with pytest.raises(kit.UsageError, match="exists"):
                await engine.backup(path)
        with pytest.raises(kit.StorageError, match="cannot back up"):
            await engine.backup(tmp_path / "missing" / "copy.db")
    assert (tmp_path / "taken").read_text() == "precious"
