import uuid

import pytest

from ..conftest import missing
from ..support import postgres
from ..support.fixtures import ledger, spawn

__all__ = ["ledger", "spawn"]


@pytest.fixture(scope="package")
def server():
    """A server that these tests may crash, which the one from KIT_TEST_POSTGRES_URL is not."""
    if postgres.binaries() is None:
        missing("PostgreSQL is not installed, and these tests need a server of their own")
    with postgres.Server() as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}?schema=test_{uuid.uuid4().hex}"
