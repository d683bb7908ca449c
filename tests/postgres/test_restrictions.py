"""Connections that may only read, and databases that cannot hold all text."""

import uuid

import pytest

import kit
from kit._store.postgres import database as driver

from ..support.ledger import eventually
from ..support.postgres import PASSWORD, Server
from ..support.sql import query
from ..support.workflows import collect, job, number, reaches, worker


async def url_of_new_role(url, *statements):
    role = f"role_{uuid.uuid4().hex}"
    for statement in (f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'", *statements):
        await query(url, statement.format(role=role))
    return url.replace("//kit:", f"//{role}:")


@pytest.fixture(params=["role", "setting", "replica"])
async def read_only(request, server, url, ledger):
    """A URL that may only read, and the cause. An engine serves the database, where the run "open" waits."""
    async with worker(url, ledger) as engine:
        await reaches(await engine.start(collect(1), id="open"), "waiting")
        if request.param == "role":
            yield await url_of_new_role(url, "GRANT pg_read_all_data TO {role}"), "permission denied"
        elif request.param == "setting":
            yield f"{url}&default_transaction_read_only=on", "read-only transaction"
        else:
            with Server(replica_of=server) as replica:
                yield url.replace(server.url, replica.url), "read-only transaction"


async def test_reads_work_and_writes_are_refused_with_the_cause(url, read_only, sqlite_path):
    read_only_url, cause = read_only
    async with kit.Engine(read_only_url) as reader, kit.Engine(url) as writer:
        run = await reader.get("open")
        for write in (lambda: reader.start(job()), run.cancel, lambda: run.send(number, 1)):
            with pytest.raises(kit.StorageError, match=cause):
                await write()
        (info,) = await reader.list()
        assert "no live engine" not in info.waiting_on
        assert await run.history() and await reader.schedules() == []
        await (await writer.get("open")).send(number, 2)
        assert await run.result(timeout=30) == [2]

    with pytest.raises(kit.StorageError, match=cause):
        await kit.Engine(read_only_url, [job]).__aenter__()
    async with kit.Engine(sqlite_path):
        pass
    with pytest.raises(kit.StorageError, match=cause):
        await kit.copy_database(sqlite_path, read_only_url)


async def test_a_role_that_may_not_use_the_schema_is_told_so(url):
    async with kit.Engine(url):
        pass
    with pytest.raises(kit.StorageError, match="GRANT USAGE"):
        await kit.Engine(await url_of_new_role(url)).__aenter__()


@pytest.fixture
async def latin1_url(server):
    name = f"latin1_{uuid.uuid4().hex}"
    await query(server.url, f"CREATE DATABASE {name} ENCODING 'LATIN1' TEMPLATE template0")
    return f"{server.url.removesuffix('postgres')}{name}"


async def test_kit_does_not_move_into_a_latin1_database(latin1_url):
    with pytest.raises(kit.StorageError, match=r"LATIN1.*UTF8"):
        await kit.Engine(latin1_url).__aenter__()
    assert await query(latin1_url, "SELECT 1 FROM pg_namespace WHERE nspname = 'kit'") == []


async def test_runs_that_are_in_a_latin1_database_go_on(latin1_url, ledger, monkeypatch, caplog):
    with monkeypatch.context() as patch:  # As kit 0.1.0 made it.
        patch.setattr(driver, "_WHOLE_ENCODINGS", ("LATIN1",), raising=False)
        async with kit.Engine(latin1_url) as client:
            await client.start(job(), id="café")
    async with worker(latin1_url, ledger) as engine:
        for call in (lambda: engine.get("東京"), lambda: engine.start(job(), id="東京")):
            with pytest.raises(kit.StorageError, match="LATIN1"):
                await call()
        await eventually(lambda: engine.list(status="completed"))
    assert "LATIN1" in caplog.text
