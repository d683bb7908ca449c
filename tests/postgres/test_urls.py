"""A wrong URL gives a prompt, clear error, and nothing ever shows the password."""

import asyncio
import logging
import socket
import sys
import traceback

import pytest

import kit

from ..support.postgres import PASSWORD
from ..support.sql import query
from ..support.workflows import job, worker
from .proxy import proxy_for


@pytest.fixture(autouse=True)
def no_log_shows_the_password(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not any(PASSWORD in logging.Formatter().format(record) for record in caplog.get_records("call"))


def assert_discreet(error):
    assert PASSWORD not in "".join(traceback.format_exception(error))
    while error is not None:
        assert PASSWORD not in repr(error)
        error = error.__cause__ or error.__context__


async def refusal(url):
    with pytest.raises(kit.Error) as caught:
        async with kit.Engine(url):
            pass
    assert_discreet(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        (PASSWORD, f"{PASSWORD}-not", "password authentication failed"),
        ("//kit:", "//nobody:", "password authentication failed"),
        ("/postgres?", "/missing?", 'database "missing" does not exist'),
        ("?schema=", "?schema=No-", "schema= must be"),
        ("?schema=", "?sslmode=maybe&schema=", "malformed"),
        ("?schema=", "?misspelt=1&schema=", "misspelt"),
        ("postgresql://", "postgresql+asyncpg://", "postgresql:// URL"),
        ("postgresql://", "postgresql:/", "postgresql:// URL"),
        ("/postgres?", "x/postgres?", "malformed"),
        *[(PASSWORD, f"1{special}{PASSWORD}", "percent-encode") for special in "/?#@["],
    ],
)
async def test_a_wrong_url(url, right, wrong, cause):
    assert cause in await refusal(url.replace(right, wrong))


async def test_a_port_where_nothing_listens(server, url):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        message = await refusal(url.replace(f":{server.port}/", f":{port}/"))
    assert f"cannot open postgresql://127.0.0.1:{port}/postgres" in message


async def test_a_missing_extra(url, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("kit._store.postgres.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    assert "needs asyncpg" in (message := await refusal(url)) and "[postgres]" in message


async def test_reprs_do_not_show_the_password(server, url, ledger):
    for form in (url, url.replace(f":{PASSWORD}@", "@") + f"&password={PASSWORD}"):
        async with worker(form, ledger) as engine:
            run = await engine.start(job())
            assert PASSWORD not in repr([engine, run, await run.info(), asyncio.all_tasks()])
            assert repr(engine) == f"<engine on postgresql://127.0.0.1:{server.port}/postgres?{url.partition('?')[2]}>"


@pytest.mark.parametrize(
    ("servers", "durability", "used"),
    [("off", "full", "on"), ("remote_apply", "full", "remote_apply"), ("on", "process", "off")],
)
async def test_commits_are_as_durable_as_asked_whatever_the_servers_default(url, servers, durability, used):
    async with kit.Engine(url, durability=durability) as engine:
        # A receipt is the last thing that a transaction writes.
        await query(
            url, "ALTER TABLE kit_receipts ADD COLUMN made_with text DEFAULT current_setting('synchronous_commit')"
        )
        try:
            await set_default(url, servers)
            await engine.start(job())
            assert await query(url, "SELECT made_with FROM kit_receipts") == [(used,)]
        finally:
            await set_default(url, "on")


async def set_default(url, synchronous_commit):
    await query(url, f"ALTER SYSTEM SET synchronous_commit = {synchronous_commit}")
    await query(url, "SELECT pg_reload_conf()")
    while await query(url, "SHOW synchronous_commit") != [(synchronous_commit,)]:
        pass


async def test_a_role_that_is_locked_out_stops_its_engine(server, url, ledger, caplog):
    await query(url, f"CREATE ROLE visitor LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
    with pytest.raises(kit.StorageError, match="password authentication failed") as caught:
        async with proxy_for(url) as proxy, worker(proxy.url.replace("//kit:", "//visitor:"), ledger) as engine:
            await engine.run(job())
            await query(url, "ALTER ROLE visitor PASSWORD 'changed'")
            proxy.drop_clients()
            await asyncio.Event().wait()
    assert_discreet(caught.value)
    assert "has failed" in caplog.text


async def test_an_ordinary_role_needs_only_a_schema_of_its_own(server, ledger):
    await query(server.url, f"CREATE ROLE tenant LOGIN PASSWORD '{PASSWORD}'")
    url = server.url.replace("//kit:", "//tenant:") + "?schema=let"
    assert "permission denied" in await refusal(url)
    await query(server.url, "CREATE SCHEMA let AUTHORIZATION tenant")
    async with worker(url, ledger) as engine:
        await engine.run(job())
    assert await query(server.url, "SELECT DISTINCT schemaname FROM pg_tables WHERE tableowner = 'tenant'") == [
        ("let",)
    ]


async def test_two_schemas_do_not_meet(url, ledger):
    async with worker(url, ledger) as one, kit.Engine(f"{url}_other") as other:
        await other.start(job(), id="same")
        await one.run(job(), id="same")
        assert [info.status for info in await other.list()] == ["pending"]
        with pytest.raises(kit.UsageError, match="pg_dump"):
            await one.backup("unused")
