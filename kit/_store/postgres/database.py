"""A PostgreSQL database: a connection that writes, a pool that reads, and a connection that listens."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import asyncpg

from ..._model.errors import StorageError, UsageError
from .. import schema
from ..seam import Durability, Sql, Work
from .presence import Presence
from .server import MALFORMED, Server
from .sql import PostgresSql
from .writer import Writer

T = TypeVar("T")
_READERS = 4
_DEAD_AFTER = 0.25


class Postgres:
    def __init__(self, url: str, durability: Durability, lease: int, create: bool = True) -> None:
        id = secrets.randbits(62)
        self._server = Server(url, durability, lease)
        self.label = self._server.label
        self._create = create
        self._writer = Writer(self._server, id)
        self._presence = Presence(self._server, id)
        self._readers: Any = None

    async def open(self, on_change: Callable[[], None]) -> None:
        try:
            await self._writer.open(self._migrate)
            await self._presence.open(on_change)
            self._readers = await asyncpg.create_pool(
                min_size=0, max_size=_READERS, connect=lambda *_, **__: self._server.connect("kit"), reset=_no_reset
            )
            return
        except (ValueError, IndexError, OverflowError):
            problem = MALFORMED
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            problem = f"cannot open {self.label}: {str(error) or 'the server did not answer'}"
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
        with self._server.translating_errors():
            async with self._readers.acquire() as connection:
                sql = PostgresSql(connection, self._server.schema)
                if not snapshot:
                    return await work(sql)
                async with connection.transaction(isolation="repeatable_read", readonly=True):
                    return await work(sql)

    async def hold(self, engine: int) -> None:
        await self._presence.hold(engine)

    async def release(self, engine: int) -> None:
        await self._presence.release(engine)

    async def dead(self, engines: list[int]) -> list[int]:
        """A dropped connection looks like a death, so an engine gets a moment to come back."""
        suspects = await self._unlocked([engine for engine in engines if engine not in self._presence.held])
        if suspects:
            await asyncio.sleep(_DEAD_AFTER)
            suspects = await self._unlocked(suspects)
        return suspects if self._presence.settled else []

    async def backup(self, path: str) -> None:
        raise UsageError(f"back up PostgreSQL with its own tools: pg_dump --schema={self._server.schema}")

    async def _unlocked(self, engines: list[int]) -> list[int]:
        query = "SELECT id FROM unnest(?::bigint[]) AS id WHERE pg_try_advisory_xact_lock_shared(id)"
        return [id for (id,) in await self.read(lambda sql: sql.fetch(query, engines))] if engines else []

    async def _migrate(self, sql: Sql) -> None:
        version = await schema.stored_format(sql, self.label)
        if not version and not self._create:
            raise StorageError(f"{self.label} holds no kit data; check the URL")
        if version != schema.FORMAT:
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
