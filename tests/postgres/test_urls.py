"""A wrong URL gives a prompt, clear error, and nothing ever shows the password."""

import asyncio
import logging
import socket
import sys
import traceback
from urllib.parse import quote

import pytest
import sqlalchemy

import kit

from ..support.postgres import PASSWORD, Server
from ..support.sql import query
from ..support.workflows import job, worker
from .common import writers_settings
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
        ("?schema=", "?sslmode=maybe&schema=", "sslmode= must be"),
        ("?schema=", "?connect_timeout=soon&schema=", "connect_timeout= must be"),
        ("?schema=", "?ssl=true&sslmode=disable&schema=", "ssl= and sslmode= disagree"),
        ("?schema=", "?sslrootcert=system&sslmode=require&schema=", "needs sslmode=verify-full"),
        ("?schema=", "?target_session_attrs=best&schema=", "target_session_attrs"),
        ("?schema=", "?options=-c%20misspelt%3D1&schema=", "misspelt"),
        ("?schema=", f"&password={PASSWORD}?schema=", "malformed"),
        ("@127.0.0.1", "", "malformed"),
        ("?schema=", "?misspelt=1&schema=", "misspelt"),
        ("postgresql://", "jdbc:postgresql://", "postgresql:// URL"),
        ("postgresql://", "postgresql:/", "postgresql:// URL"),
        ("/postgres?", "x/postgres?", "malformed"),
        *[(PASSWORD, f"1{special}{PASSWORD}", "percent-encode") for special in "/?#@["],
    ],
)
async def test_a_wrong_url(url, right, wrong, cause):
    assert cause in await refusal(url.replace(right, wrong))


@pytest.mark.parametrize(
    "form",
    [
        *(f"postgresql+{driver}://{{}}" for driver in ("asyncpg", "psycopg", "psycopg2", "pg8000")),
        "postgres://{}",
        " 'postgresql://{}'\n",
        '"postgresql://{}"',
        "postgresql://{}&channel_binding=prefer&gssencmode=disable&connect_timeout=10&sslsni=1",
        "postgresql://{}&keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3&connect_timeout=0",
        "postgresql://{}&pgbouncer=true&connection_limit=1&pool_timeout=20&supa=base-pooler.x",
        "postgresql://{}&prepared_statement_cache_size=0&ssl=false&client_encoding=latin1",
        "postgresql://{}&options=-csearch_path%3Dpublic&search_path=public",
    ],
)
async def test_a_url_as_people_paste_it(url, form):
    async with kit.Engine(form.format(url.partition("://")[2])) as engine:
        await engine.start(job(), id="東京")
    assert await query(url, "SELECT id FROM kit_runs") == [("東京",)]


async def test_a_sqlalchemy_url_object(url):
    async with kit.Engine(sqlalchemy.make_url(url).set(drivername="postgresql+asyncpg")) as engine:
        await engine.start(job(), id="here")
    assert await query(url, "SELECT id FROM kit_runs") == [("here",)]


async def test_the_urls_settings_reach_the_server(url):
    options = quote(r"-c work_mem=7MB --app.greeting=good\ day -capp.short=yes")
    async with kit.Engine(f"{url}&options={options}&statement_timeout=9000&application_name=billing") as engine:
        *settings, name = await writers_settings(
            engine, url, "work_mem", "app.greeting", "app.short", "statement_timeout", "application_name"
        )
    assert settings == ["7MB", "good day", "yes", "9s"] and name.endswith(" billing")


async def test_options_that_are_no_settings_are_sent_on_connecting(url):
    """Some hosts' proxies route by them. PostgreSQL itself refuses them, which shows that they arrived."""
    assert "endpoint=ep-1" in await refusal(f"{url}&options=endpoint%3Dep-1")


@pytest.mark.parametrize(
    "setting",
    ["channel_binding=require", "gssencmode=require", "require_auth=gss", "sslaccept=strict", "sslcrldir=crls"],
)
def test_a_security_setting_that_cannot_be_honoured_is_refused_by_name(url, setting):
    with pytest.raises(kit.UsageError, match=f"cannot honour the URL's {setting.partition('=')[0]}="):
        kit.Engine(f"{url}&{setting}")


@pytest.mark.parametrize("setting", ["sslmode=require", "ssl=true", "ssl=require", "sslrootcert=system"])
async def test_tls_that_is_asked_for_is_never_dropped(url, setting):
    assert "rejected SSL" in await refusal(f"{url}&{setting}")


async def test_tls_and_the_systems_certificates(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with Server(tls=True) as server:
        for setting in ("ssl=true", "sslmode=no-verify", f"ssl=verify-full&sslrootcert={server.certificate}"):
            async with kit.Engine(f"{server.url}?{setting}"):
                assert await query(server.url, "SELECT bool_and(ssl) FROM pg_stat_ssl") == [(True,)]
        assert "root certificate file" in await refusal(f"{server.url}?sslmode=verify-full")
        assert "missing.pem" in await refusal(f"{server.url}?sslmode=verify-full&sslrootcert=missing.pem")
        url = f"{server.url}?sslrootcert=system"
        assert "certificate verify failed" in await refusal(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        async with kit.Engine(url) as engine:
            await engine.start(job())
        assert "mismatch" in await refusal(url.replace("127.0.0.1", "localhost"))


async def test_connect_timeout_limits_the_wait_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with asyncio.timeout(4):
            message = await refusal(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/app?connect_timeout=0.1")
    assert "did not answer" in message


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
