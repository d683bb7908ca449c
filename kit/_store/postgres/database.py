"""A PostgreSQL database: a connection that writes, a pool that reads, and a connection that listens."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import asyncpg

from ..._model.errors import StorageError, UsageError
from .. import schema
from ..seam import Durability, Sql, Unavailable, Work
from .presence import Presence
from .server import Server
from .sql import PostgresSql
from .url import MALFORMED
from .writer import Writer

T = TypeVar("T")
log = logging.getLogger("kit")
_READERS = 4
_DEAD_AFTER = 0.25
_WHOLE_ENCODINGS = ("UTF8", "SQL_ASCII")
"""Those that can hold any text. The second stores the bytes that it is given."""
_SURVEY = """SELECT pg_is_in_recovery(), current_setting('server_encoding'),
    (SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace WHERE nspname = ?)"""


class Postgres:
    def __init__(self, url: str, durability: Durability, lease: int, create: bool = True) -> None:
        id = secrets.randbits(62)
        self._server = Server(url, durability, lease)
        self.label = self._server.label
        self._create = create
        self._writer = Writer(self._server, id)
        self._presence = Presence(self._server, id)
        self._readers: Any = None
        self._is_replica = False

    async def open(self, on_change: Callable[[], None]) -> None:
        try:
            await self._writer.open(self._prepare)
            await self._presence.open(on_change, listens=not self._is_replica)
            self._readers = await asyncpg.create_pool(
                min_size=0, max_size=_READERS, connect=lambda *_, **__: self._server.connect("kit"), reset=_no_reset
            )
            return
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            problem = f"cannot open {self.label}: {str(error) or 'the server did not answer'}"
        except (ValueError, IndexError, OverflowError):
            problem = MALFORMED
        raise StorageError(problem)  # Not from the original, whose text or frames may hold the password.

    async def close(self) -> None:
        if self._readers is not None:
            self._readers.terminate()
        try:
            await self._writer.close()
        finally:
            await self._presence.close()
        await asyncio.sleep(0)  # The sockets close in the loop's next pass.

    async def transact(self, work: Work[T]) -> T:
        return await self._writer.transact(work)

    async def read(self, work: Work[T], snapshot: bool = False) -> T:
        try:
            with self._server.translating_errors():
                return await self._read(work, snapshot)
        except asyncpg.TransactionRollbackError as conflict:  # A replica cancels a query that holds up its replay.
            raise Unavailable(str(conflict)) from None
        except asyncpg.PostgresError as error:
            raise StorageError(f"{self.label} refused the read: {error}") from None

    async def hold(self, engine: int) -> None:
        await self._presence.hold(engine)

    async def release(self, engine: int) -> None:
        await self._presence.release(engine)

    async def dead(self, engines: list[int]) -> list[int]:
        """A dropped connection looks like a death, so an engine gets a moment to come back."""
        if self._is_replica:  # It cannot see the locks that are held on its primary.
            return []
        suspects = await self._unlocked([engine for engine in engines if engine not in self._presence.held])
        if suspects:
            await asyncio.sleep(_DEAD_AFTER)
            suspects = await self._unlocked(suspects)
        return suspects if self._presence.settled else []

    async def backup(self, path: str) -> None:
        raise UsageError(f"back up PostgreSQL with its own tools: pg_dump --schema={self._server.schema}")

    async def _read(self, work: Work[T], snapshot: bool) -> T:
        async with self._readers.acquire() as connection:
            sql = PostgresSql(connection, self._server.schema)
            if not snapshot:
                return await work(sql)
            async with connection.transaction(isolation="repeatable_read", readonly=True):
                return await work(sql)

    async def _unlocked(self, engines: list[int]) -> list[int]:
        query = "SELECT id FROM unnest(?::bigint[]) AS id WHERE pg_try_advisory_xact_lock_shared(id)"
        return [id for (id,) in await self.read(lambda sql: sql.fetch(query, engines))] if engines else []

    async def _prepare(self, sql: Sql) -> None:
        ((self._is_replica, encoding, may_use_schema),) = await sql.fetch(_SURVEY, self._server.schema)
        if may_use_schema is False:
            raise StorageError(f"this role may not use {self.label}; GRANT USAGE ON SCHEMA {self._server.schema} to it")
        version = await schema.stored_format(sql, self.label)
        if not version and not self._create:
            raise StorageError(f"{self.label} holds no kit data; check the URL")
        if encoding not in _WHOLE_ENCODINGS:
            problem = f"{self.label} is in {encoding}, which cannot hold every id; use a database with ENCODING 'UTF8'"
            if not version:
                raise StorageError(problem)
            log.warning("%s", problem)  # Refusing would strand the runs that it holds.
        if version != schema.FORMAT:
            await self._migrate(sql)

    async def _migrate(self, sql: Sql) -> None:
        # Locked before the transaction begins, which then sees all that the last migrator has created.
        await sql.fetch("SELECT pg_advisory_lock(hashtext(?), 0)", self._server.schema)
        await sql.fetch("BEGIN")
        if not await sql.fetch("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._server.schema):
            await sql.fetch(f'CREATE SCHEMA "{self._server.schema}"')
        await schema.migrate(sql, self.label)
        await sql.fetch("COMMIT")
        await sql.fetch("SELECT pg_advisory_unlock(hashtext(?), 0)", self._server.schema)


async def _no_reset(_connection: object) -> None:
    """Readers change no session state, so the pool need not spend a round trip on it."""
