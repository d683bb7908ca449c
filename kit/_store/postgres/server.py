"""Reaching the server that a URL names, without ever showing its password, and what its errors mean."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode

import asyncpg

from ..._model.errors import StorageError, UsageError
from ..seam import Durability, Unavailable

MALFORMED = (
    "the PostgreSQL URL is malformed; write postgresql://user:password@host:port/database, "
    "and percent-encode special characters"
)
PASSING = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.PostgresSystemError,
    asyncpg.InvalidTransactionStateError,
)
_LASTING = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.UndefinedTableError,
    asyncpg.DataCorruptedError,
    asyncpg.IndexCorruptedError,
)
# An "@" anywhere else means an unescaped password, pieces of which would be taken for the host or database.
_URL = re.compile(r"\w+://(?:[^@/?#]*@)?(?P<where>[^@?#]*)(?:\?(?P<query>[^@#]*))?")
_END_BY_NAME = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE application_name = $1 AND pid <> pg_backend_pid()"""
_SCHEMA = "kit"


class Server:
    def __init__(self, url: str, durability: Durability, lease: int) -> None:
        if (parts := _URL.fullmatch(url)) is None:
            raise UsageError(MALFORMED)
        options = dict(parse_qsl(parts["query"]))
        self.schema = options.pop("schema", _SCHEMA)
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self.schema):
            raise UsageError("the URL's schema= must be a short name of lower-case letters, digits and underscores")
        self.label = f"postgresql://{parts['where']}" + ("" if self.schema == _SCHEMA else f"?schema={self.schema}")
        self.durability = durability
        self.longest_stall_ms = min(max(lease // 1000, 1000), 2**31 - 1)
        """A frozen engine must not keep its row locks for longer than its runs."""
        self._url = f"{url.partition('?')[0]}?{urlencode(options)}"
        self._settings = {
            "search_path": f'"{self.schema}"',
            "default_transaction_isolation": "read committed",
            "jit": "off",
            # Every query has an index made for it, whatever the statistics of a young table suggest.
            "enable_seqscan": "off",
            "idle_in_transaction_session_timeout": str(self.longest_stall_ms),
        }

    async def connect(self, name: str) -> Any:
        settings = self._settings | {"application_name": name}
        return await asyncpg.connect(self._url, timeout=5, command_timeout=120, server_settings=settings)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except PASSING as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        except _LASTING as error:
            raise StorageError(f"cannot use {self.label}: {error}") from None


async def end_predecessor(connection: Any, name: str) -> None:
    """A connection that the client has given up may live on in the server, with its transaction and locks."""
    while await connection.fetchval(_END_BY_NAME, name):
        await asyncio.sleep(0.01)
