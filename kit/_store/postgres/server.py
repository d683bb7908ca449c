"""Connecting to the server, and what its errors mean."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import asyncpg

from ..._model.errors import StorageError
from ..seam import Durability, Exhausted, Unavailable
from . import poolers
from .url import Url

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
_EXHAUSTED = (asyncpg.DiskFullError, asyncpg.OutOfMemoryError, asyncpg.QueryCanceledError)
"""These are among the passing faults. The last is how `statement_timeout` ends a statement."""
_LASTING = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.UndefinedTableError,
    asyncpg.DataCorruptedError,
    asyncpg.IndexCorruptedError,
)
_END_NAMESAKES = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"""
_SET_ALL = "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS setting (name, value)"


class Server:
    def __init__(self, url: str, durability: Durability, lease: int) -> None:
        self._url = Url(url)
        self.schema, self.label = self._url.schema, self._url.label
        self.durability = durability
        self.longest_stall_ms = min(max(lease // 1000, 1000), 2**31 - 1)
        """A frozen engine must not keep its row locks for longer than its runs."""
        self._settings = {
            "search_path": f'"{self.schema}"',
            "default_transaction_isolation": "read committed",
            "jit": "off",
            # Every query has an index made for it, whatever the statistics of a young table suggest.
            "enable_seqscan": "off",
            "idle_in_transaction_session_timeout": str(self.longest_stall_ms),
        }
        self._known_to_keep_sessions = False

    async def connect(self, name: str) -> Any:
        # Set by a query, since a pooler refuses or drops what is sent on connecting. kit's own come last, and win.
        name = f"{name} {self._url.application}".rstrip()
        settings = [*self._url.settings.items(), *self._settings.items(), ("application_name", name)]
        connection = await self._dial()
        try:
            if not self._known_to_keep_sessions:
                await self._require_own_session(connection)
            await connection.execute(_SET_ALL, *zip(*settings, strict=True), timeout=self._url.connect_timeout)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def _dial(self) -> Any:
        url = self._url
        url.check_files()
        return await asyncpg.connect(
            url.dsn,
            ssl=url.tls,
            timeout=url.connect_timeout,  # type: ignore[arg-type]
            command_timeout=120,
            server_settings=url.startup,
        )

    async def _require_own_session(self, connection: Any) -> None:
        if not await poolers.keeps_its_session(connection, self._dial, self._url.connect_timeout):
            raise StorageError(
                f"cannot open {self.label}: it is a pooler in transaction or statement mode, and kit's locks "
                "need a session of their own; connect to the server directly, or to a pooler in session mode"
            )
        self._known_to_keep_sessions = True

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except _EXHAUSTED as error:
            raise Exhausted(str(error)) from None
        except PASSING as error:
            raise Unavailable(str(error) or type(error).__name__) from None
        except _LASTING as error:
            raise StorageError(f"cannot use {self.label}: {error}") from None


async def end_predecessor(connection: Any) -> None:
    """A connection that the client has given up may live on in the server, with its transaction and locks."""
    while await connection.fetchval(_END_NAMESAKES):
        await asyncio.sleep(0.01)
