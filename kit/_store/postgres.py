"""A PostgreSQL database on asyncpg: a connection that writes, a pool that reads, and a session that listens."""

import asyncio
import itertools
import logging
import random
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qsl, urlencode

import asyncpg

from .._model.errors import StorageError, UsageError
from . import schema
from .seam import Bulk, Durability, Rows, Unavailable, Work

T = TypeVar("T")
log = logging.getLogger("kit")

_SLOW_POLL = 2.0
_DEAD_AFTER = 0.25
_QUIET_AFTER_RECONNECTING = 5.0
_CONFLICTS = (asyncpg.TransactionRollbackError, asyncpg.UniqueViolationError)
_FAULTS = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.PostgresSystemError,
    asyncpg.InvalidTransactionStateError,
    asyncpg.LockNotAvailableError,
)


class _Sql:
    dialect: Literal["sqlite", "postgres"] = "postgres"

    def __init__(self, connection: Any, schema_name: str) -> None:
        self.connection = connection
        self.announced = self.wrote = False
        self._schema = schema_name
        self._locked: set[str] = set()

    async def fetch(self, query: str, *parameters: Any) -> Rows:
        self.wrote = self.wrote or not query.lstrip().startswith("SELECT")
        return await self.connection.fetch(_numbered(query), *parameters)  # type: ignore[no-any-return]

    async def write(self, changes: dict[Bulk, list[Sequence[Any]]]) -> None:
        columns = [column for rows in changes.values() for column in zip(*rows, strict=True)]
        await self.fetch(_statement(tuple(changes)), *columns)

    async def unused_pks(self, wanted: int) -> Iterator[int]:
        found = await self.fetch("SELECT nextval('kit_run_pks') FROM generate_series(1, ?)", wanted)
        return iter(sorted(pk for (pk,) in found))

    async def lock(self, name: str) -> None:
        if name not in self._locked:
            self._locked.add(name)
            await self.fetch("SELECT pg_advisory_xact_lock(hashtext(?), hashtext(?))", self._schema, name)

    async def steady_time(self) -> int:
        return int((await self.fetch("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"))[0][0])

    def announce(self) -> None:
        self.announced = True


class Postgres:
    def __init__(self, url: str, durability: Durability, lease: int, create: bool = True) -> None:
        address, _, query = url.partition("?")
        options = dict(parse_qsl(query))
        self._schema = options.pop("schema", "kit")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self._schema):
            raise UsageError("the URL's schema= must be a short name of lower-case letters, digits and underscores")
        self._url = f"{address}?{urlencode(options)}" if options else address
        # A "?" in an unescaped password makes everything before it suspect.
        where = "..." if "@" in query else address.partition("://")[2].rpartition("@")[2]
        self.label = f"postgresql://{where}"
        self._create = create
        self._settings = {
            "search_path": f'"{self._schema}"',
            "application_name": "kit",
            "default_transaction_isolation": "read committed",
            "jit": "off",
            # Every query has an index made for it, whatever the statistics of a young table suggest.
            "enable_seqscan": "off",
            # A frozen engine must not keep its row locks for longer than its runs.
            "idle_in_transaction_session_timeout": str(min(max(lease // 1000, 1000), 2**31 - 1)),
            **({"synchronous_commit": "off"} if durability == "process" else {}),
        }
        self._id = secrets.randbits(62)
        self._commits = 0
        self._writer: Any = None
        self._session: Any = None
        self._readers: Any = None
        self._listener: asyncio.Task[None] | None = None
        self._held: set[int] = set()
        self._session_in_use = asyncio.Lock()
        self._reconnected_at = -_QUIET_AFTER_RECONNECTING

    async def open(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        try:
            self._writer = await self._connect()
            await self._initialise(_Sql(self._writer, self._schema))
            await self._open_session()
            self._readers = await asyncpg.create_pool(
                min_size=0, max_size=4, connect=lambda *_, **__: self._connect(), reset=_no_reset
            )
        except (ValueError, IndexError):  # Its text could hold a piece of the password.
            raise StorageError(
                "the PostgreSQL URL is malformed; write postgresql://user:password@host:port/database, "
                "and percent-encode special characters"
            ) from None
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise StorageError(f"cannot open {self.label}: {error or 'the server did not answer'}") from None
        self._listener = asyncio.create_task(self._listen())

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        try:
            if self._writer is not None:
                with suppress(*_FAULTS, asyncpg.PostgresError):
                    await self._writer.execute(f"DELETE FROM kit_receipts WHERE writer = {self._id}", timeout=1)
        finally:
            for connection in filter(None, (self._readers, self._session, self._writer)):
                connection.terminate()
        await asyncio.sleep(0)  # The sockets close in the loop's next pass.

    async def transact(self, work: Work[T]) -> T:
        for conflicts in itertools.count(1):
            try:
                return await self._transact(work)
            except _CONFLICTS:
                if conflicts == 20:
                    raise
                await asyncio.sleep(random.uniform(0, 0.002 * conflicts))
        raise AssertionError

    async def _transact(self, work: Work[T]) -> T:
        try:
            sql = _Sql(await self._writing_connection(), self._schema)
            try:
                await sql.connection.execute("BEGIN")
                result = await work(sql)
            except Exception:
                await sql.connection.execute("ROLLBACK")
                raise
        except (*_FAULTS, asyncio.CancelledError) as error:
            self._drop_writer()
            raise error if isinstance(error, asyncio.CancelledError) else Unavailable(_text(error)) from None
        await self._commit(sql)
        return result

    async def _commit(self, sql: _Sql) -> None:
        """A receipt commits with the work, so that a lost acknowledgement can be told from a lost commit."""
        self._commits += 1
        receipt = f"""INSERT INTO kit_receipts VALUES ({self._id}, {self._commits})
            ON CONFLICT (writer) DO UPDATE SET commits = excluded.commits, at = now();"""
        notice = f"""NOTIFY "{self._schema}", '{self._id}';"""
        try:
            await sql.connection.execute(f"{receipt if sql.wrote else ''}{notice if sql.announced else ''}COMMIT")
        except BaseException as error:
            self._drop_writer()
            if not isinstance(error, _FAULTS):
                raise
            if not (sql.wrote and await self._was_committed()):
                raise Unavailable(_text(error)) from None

    async def _was_committed(self) -> bool:
        while True:
            try:
                connection = await self._writing_connection()
                return bool(await connection.fetchval(_LAST_RECEIPT, self._id) == self._commits)
            except _FAULTS as error:
                log.debug("cannot tell yet whether a commit to %s went through: %s", self.label, _text(error))
                self._drop_writer()
                await asyncio.sleep(0.2)

    async def _writing_connection(self) -> Any:
        if self._writer is None:
            self._writer = await self._reconnect()
            # The old connection's transaction may live on in the server. It must end before the next begins.
            while await self._writer.fetchval(_END_OLD_WRITER, self._name):
                await asyncio.sleep(0.01)
            await self._writer.execute(f"SET application_name = '{self._name}'")
        return self._writer

    @property
    def _name(self) -> str:
        return f"kit writer {self._id:x}"

    def _drop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.terminate()

    async def read(self, work: Work[T], snapshot: bool = False) -> T:
        try:
            async with self._readers.acquire() as connection:
                if not snapshot:
                    return await work(_Sql(connection, self._schema))
                async with connection.transaction(isolation="repeatable_read", readonly=True):
                    return await work(_Sql(connection, self._schema))
        except _FAULTS as error:
            raise Unavailable(_text(error)) from None

    async def hold(self, engine: int) -> None:
        self._held.add(engine)
        await self._in_session("SELECT pg_advisory_lock($1)", engine)

    async def release(self, engine: int) -> None:
        self._held.discard(engine)
        await self._in_session("SELECT pg_advisory_unlock($1)", engine)

    async def _in_session(self, query: str, engine: int) -> None:
        async with self._session_in_use:
            with suppress(*_FAULTS):  # The next session takes the locks that are then held.
                await self._session.execute(query, engine)

    async def dead(self, engines: list[int]) -> list[int]:
        """A dropped connection looks like a death, so an engine gets a moment to come back."""
        suspects = await self._unlocked([engine for engine in engines if engine not in self._held])
        if suspects:
            await asyncio.sleep(_DEAD_AFTER)
            suspects = await self._unlocked(suspects)
        settled = time.monotonic() - self._reconnected_at > _QUIET_AFTER_RECONNECTING
        return suspects if settled and not self._session.is_closed() else []

    async def _unlocked(self, engines: list[int]) -> list[int]:
        query = "SELECT id FROM unnest(?::bigint[]) AS id WHERE pg_try_advisory_xact_lock_shared(id)"
        return [id for (id,) in await self.read(lambda sql: sql.fetch(query, engines))] if engines else []

    async def backup(self, path: str) -> None:
        raise UsageError(f"back up PostgreSQL with its own tools: pg_dump --schema={self._schema}")

    async def _connect(self) -> Any:
        return await asyncpg.connect(self._url, timeout=5, command_timeout=120, server_settings=self._settings)

    async def _reconnect(self) -> Any:
        try:
            return await self._connect()
        except (asyncpg.InvalidAuthorizationSpecificationError, asyncpg.InvalidCatalogNameError) as error:
            raise StorageError(f"cannot use {self.label}: {error}") from None

    async def _initialise(self, sql: _Sql) -> None:
        version = await schema.stored_format(sql, self.label)
        if not version and not self._create:
            raise StorageError(f"{self.label} holds no kit data; check the URL")
        if version != schema.FORMAT:
            async with sql.connection.transaction():
                await sql.lock("migration")
                if not await sql.fetch("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
                    await sql.fetch(f'CREATE SCHEMA "{self._schema}"')
                await schema.migrate(sql, self.label)
        await sql.connection.execute(
            f"SET application_name = '{self._name}'; DELETE FROM kit_receipts WHERE at < now() - interval '30 days'"
        )

    async def _open_session(self) -> None:
        async with self._session_in_use:
            self._session = await self._connect()
            self._session_lost = lost = asyncio.Event()
            self._session.add_termination_listener(lambda _: lost.set())
            await self._session.add_listener(self._schema, self._notified)
            for engine in self._held:
                await self._session.execute("SELECT pg_advisory_lock($1)", engine)

    def _notified(self, _connection: object, _pid: int, _channel: str, writer: str) -> None:
        if writer != str(self._id):
            self._on_change()

    async def _listen(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._session_lost.wait(), _SLOW_POLL)
            try:
                if self._session.is_closed():
                    self._reconnected_at = time.monotonic()
                    await self._open_session()
                async with self._session_in_use:
                    await self._session.execute("SELECT 1", timeout=10)
            except (*_FAULTS, asyncpg.PostgresError):
                self._session.terminate()
                await asyncio.sleep(0.1)
            else:
                self._on_change()


_LAST_RECEIPT = "SELECT commits FROM kit_receipts WHERE writer = $1"
_END_OLD_WRITER = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = $1"


async def _no_reset(_connection: object) -> None:
    """Readers change no session state, so the pool need not spend a round trip on it."""


def _text(error: BaseException) -> str:
    return str(error) or type(error).__name__


@lru_cache(maxsize=512)
def _numbered(query: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query)


@lru_cache(maxsize=512)
def _statement(bulks: tuple[Bulk, ...]) -> str:
    """All of a flush as one statement, and so one round trip."""
    parts = []
    for bulk in bulks:
        rows = f"SELECT * FROM unnest({', '.join(f'?::{kind}[]' for _, kind in bulk.columns)})"
        if bulk.delete:
            parts.append(f"DELETE FROM {bulk.table} WHERE ({bulk.names}) IN ({rows})")
        else:
            parts.append(f"INSERT INTO {bulk.table} ({bulk.names}) {rows} {bulk.on_conflict}")
    return "WITH " + ", ".join(f"part{index} AS ({part})" for index, part in enumerate(parts)) + " SELECT"
