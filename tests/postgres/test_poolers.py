"""Behind PgBouncer, kit works in session mode and refuses the other modes."""

import asyncio
import os
from contextlib import AsyncExitStack

import asyncpg
import pytest

import kit

from ..conftest import missing
from ..support.postgres import PGBOUNCER, pgbouncer
from ..support.sql import query
from ..support.workflows import collect, job, number, serve, steps_of, worker
from .common import writers_settings


@pytest.fixture(autouse=True)
def pgbouncer_is_installed():
    if PGBOUNCER is None:
        missing("PgBouncer is not installed")


@pytest.fixture
def pooled_url(server, url):
    with pgbouncer(server) as pooler:
        yield url.replace(server.url, pooler)


async def test_engines_share_work_and_notice_a_death(pooled_url, ledger, spawn):
    first = spawn(serve, pooled_url, lease=3600)
    async with kit.Engine(pooled_url) as client:
        await client.start(job("go"), id="held")
    await ledger.shows("step", "held", "middle", first.pid)
    async with worker(pooled_url, ledger) as second:
        await second.run(collect(0))
        assert steps_of(ledger, "held") == ["first", "middle"]
        first.kill()
        ledger.note("go")
        assert await (await second.get("held")).result(timeout=30) == [first.pid, os.getpid(), os.getpid()]


@pytest.mark.parametrize("ignored", ["", "search_path,default_transaction_isolation,jit,enable_seqscan,options"])
async def test_the_schema_and_the_settings_hold(server, url, ignored):
    ignored += ",idle_in_transaction_session_timeout" if ignored else ""
    with pgbouncer(server, ignore_startup_parameters=ignored) as pooler:
        pooled_url = url.replace(server.url, pooler)
        async with kit.Engine(f"{pooled_url}&options=-cwork_mem%3D7MB") as production:
            assert await writers_settings(production, url, "work_mem", "jit") == ["7MB", "off"]
        async with kit.Engine(f"{pooled_url}_staging") as staging:  # On the sessions that production has left.
            assert await staging.list() == []
    assert await query(url, "SELECT count(*) FROM kit_runs") == [(1,)]


async def test_an_engine_outlives_the_poolers_connections_to_the_server(url, pooled_url, ledger):
    async with worker(pooled_url, ledger) as engine:
        run = await engine.start(collect(2), signal=(number, 1))
        await query(url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'kit%'")
        await run.send(number, 2)
        assert await run.result(timeout=30) == [1, 2]


@pytest.mark.parametrize("other_clients", [0, 4])
@pytest.mark.parametrize("round_robin", [0, 1])
@pytest.mark.parametrize("mode", ["transaction", "statement"])
async def test_a_pooler_that_shares_sessions_is_refused(server, url, mode, round_robin, other_clients):
    async def keep_busy(connection):
        while not finished.is_set():
            await connection.execute("SELECT pg_sleep(random() / 1000)")

    finished = asyncio.Event()
    with pgbouncer(server, pool_mode=mode, server_round_robin=round_robin) as pooler:
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            for _ in range(other_clients):
                connection = await asyncpg.connect(pooler)
                stack.push_async_callback(connection.close)
                tasks.create_task(keep_busy(connection))
            for _ in range(20):
                with pytest.raises(kit.StorageError, match="session mode"):
                    await kit.Engine(url.replace(server.url, pooler), [job]).__aenter__()
            finished.set()
        application = await asyncpg.connect(pooler, statement_cache_size=0)
        assert await application.fetchval("SHOW search_path") == '"$user", public'
        assert await application.fetchval("SELECT count(*) FROM pg_prepared_statements") == 0
        await application.close()
