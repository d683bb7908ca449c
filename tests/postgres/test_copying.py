"""Moving up from SQLite."""

import shutil

import pytest

import kit
from kit._store import copying

from ..fixtures import format_1
from ..support.workflows import job, worker


async def everything_in(database):
    async with kit.Engine(database) as client:
        infos = await client.list()
        return infos, [list(await (await client.get(info.id)).history()) for info in infos], await client.schedules()


async def test_open_runs_resume_in_the_copy(sqlite_path, postgres_url, monkeypatch):
    monkeypatch.setattr(copying, "_PAGE_ROWS", 7)
    shutil.copyfile(format_1.PATH, sqlite_path)
    before = await everything_in(sqlite_path)
    assert await kit.copy_database(sqlite_path, postgres_url) == len(before[0])
    assert await everything_in(postgres_url) == await everything_in(sqlite_path) == before
    await format_1.resume_and_check(postgres_url)


async def test_a_source_in_use_is_refused(sqlite_path, postgres_url, ledger):
    async with worker(sqlite_path, ledger) as engine:
        await engine.run(job())
        with pytest.raises(kit.UsageError, match="is in use"):
            await kit.copy_database(sqlite_path, postgres_url)
    assert await kit.copy_database(sqlite_path, postgres_url) == 1


async def test_a_client_that_writes_during_the_copy_undoes_it(sqlite_path, postgres_url, monkeypatch):
    from kit._store.postgres.sql import PostgresSql

    write = PostgresSql.write

    async def write_as_a_client_does(sql, changes):
        await write(sql, changes)
        await client.start(job(), id="late")

    async with kit.Engine(sqlite_path) as client:
        await client.start(job())
        monkeypatch.setattr(PostgresSql, "write", write_as_a_client_does)
        with pytest.raises(kit.UsageError, match="is in use"):
            await kit.copy_database(sqlite_path, postgres_url)
    assert await everything_in(postgres_url) == ([], [], [])


async def test_a_target_that_holds_runs_is_refused(sqlite_path, postgres_url):
    for database in (sqlite_path, postgres_url):
        async with kit.Engine(database) as client:
            await client.start(job())
    before = await everything_in(postgres_url)
    with pytest.raises(kit.UsageError, match="already holds runs"):
        await kit.copy_database(sqlite_path, postgres_url)
    assert await everything_in(postgres_url) == before


async def test_a_mistyped_source_or_swapped_arguments(sqlite_path, postgres_url, tmp_path):
    with pytest.raises(kit.StorageError, match="no such file"):
        await kit.copy_database(sqlite_path, postgres_url)
    with pytest.raises(kit.UsageError, match="the source must be"):
        await kit.copy_database(postgres_url, sqlite_path)
    assert list(tmp_path.iterdir()) == []
