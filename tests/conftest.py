import asyncio
import functools
import os
import uuid

import pytest

from kit.testing import Sandbox

from .support import postgres, sql


def missing(what):
    """Skip for want of a program, except in CI, which installs them all."""
    if os.environ.get("KIT_TEST_REQUIRE_ALL"):
        pytest.fail(what)
    pytest.skip(what)


@pytest.fixture
def anyio_backend():
    if not os.environ.get("KIT_TEST_EAGER_TASKS"):
        return "asyncio"

    def eager_loop():
        loop = asyncio.new_event_loop()
        loop.set_task_factory(asyncio.eager_task_factory)
        return loop

    return "asyncio", {"loop_factory": eager_loop}


@pytest.fixture(scope="session")
def postgres_server_url():
    if url := os.environ.get("KIT_TEST_POSTGRES_URL"):
        yield url
    elif postgres.binaries() is None:
        missing("PostgreSQL is not installed, and KIT_TEST_POSTGRES_URL is not set")
    else:
        with postgres.Server() as server:
            yield server.url


@pytest.fixture
def postgres_url(postgres_server_url):
    """A schema of this test's own."""
    schema = f"test_{uuid.uuid4().hex}"
    yield f"{postgres_server_url}{'&' if '?' in postgres_server_url else '?'}schema={schema}"
    if os.environ.get("KIT_TEST_POSTGRES_URL"):
        asyncio.run(sql.query(postgres_server_url, f"DROP SCHEMA IF EXISTS {schema} CASCADE"))


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "app.db")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """An empty database of each kind."""
    return request.getfixturevalue("sqlite_path" if request.param == "sqlite" else "postgres_url")


@pytest.fixture
def open_box(database):
    """`Sandbox`, on each kind of database."""
    return functools.partial(Sandbox, database=database)
