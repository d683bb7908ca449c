"""The connection that writes. Each transaction commits once or not at all, and the caller learns which."""

import asyncio
import itertools
import logging
import random
import time
from contextlib import suppress
from typing import Any, TypeVar

import asyncpg

from ..._model.errors import StorageError
from ..seam import Refused, Unavailable, Work
from .server import PASSING, Server, end_predecessor
from .sql import PostgresSql

T = TypeVar("T")
log = logging.getLogger("kit")

_CONFLICTS = (asyncpg.TransactionRollbackError, asyncpg.LockNotAvailableError, asyncpg.UniqueViolationError)
_MOST_CONFLICTS = 4
_RECEIPT_DAYS = 30
_DELETE_OLD_RECEIPTS = f"DELETE FROM kit_receipts WHERE at < now() - interval '{_RECEIPT_DAYS} days'"
# Set at each commit, since a reload can change the server's value. Any but "off" waits for the disk, or for more.
_SET_DURABILITY = {
    "full": "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
    "process": "SET LOCAL synchronous_commit = off",
}
# The server's own timeout misses a client that froze in the middle of a statement.
_END_STALLED_WRITERS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name LIKE 'kit writer %' AND usename = current_user
        AND state = 'active' AND wait_event_type = 'Client' AND state_change < now() - $1 * interval '1 ms'
        AND pid IN (SELECT pid FROM pg_locks WHERE relation IN ('kit_runs'::regclass, 'kit_engines'::regclass))"""


class Writer:
    """A numbered receipt commits with each transaction, so that a lost answer can be told from a lost commit."""

    def __init__(self, server: Server, id: int) -> None:
        self._server = server
        self._id = id
        self._name = f"kit writer {id:x}"
        self._connection: Any = None
        self._sent = self._confirmed = 0
        self._confirmed_at = 0.0
        self._why_read_only: str | None = None

    async def open(self, prepare: Work[None]) -> None:
        self._connection = await self._server.connect(self._name)
        await prepare(PostgresSql(self._connection, self._server.schema))
        try:
            await self._connection.execute(_DELETE_OLD_RECEIPTS)
        except (asyncpg.InsufficientPrivilegeError, asyncpg.ReadOnlySQLTransactionError) as refusal:
            # Decided only here. A server that turns read-only later is failing over, and is waited for.
            self._why_read_only = f"this role or server allows only reads ({refusal})"
            self._disconnect()

    async def close(self) -> None:
        try:
            if self._connection is not None:
                with suppress(*PASSING, asyncpg.PostgresError):
                    await self._connection.execute(f"DELETE FROM kit_receipts WHERE writer = {self._id}", timeout=1)
        finally:
            self._disconnect()

    async def transact(self, work: Work[T]) -> T:
        if self._why_read_only is not None:
            raise Refused(self._why_read_only)
        for attempt in itertools.count(1):
            try:
                with self._server.translating_errors():
                    return await self._attempt(work, attempt)
            except _CONFLICTS as conflict:
                if attempt < _MOST_CONFLICTS:
                    await asyncio.sleep(random.uniform(0, 0.002 * attempt))
                elif isinstance(conflict, asyncpg.UniqueViolationError):
                    raise Refused(conflict.args[0]) from None
                else:
                    await self._end_stalled_writers()
                    raise Unavailable(f"another transaction is in the way: {conflict}") from None
            except asyncpg.PostgresError as error:
                if error.as_dict().get("severity") is None:  # The driver objects to a parameter that kit gave it.
                    raise
                raise Refused(error.args[0]) from None  # Its details are left out, since they can quote a whole row.
        raise AssertionError

    async def _attempt(self, work: Work[T], attempt: int) -> T:
        # The server takes a second to notice a deadlock, and only a superuser may change that. Giving way
        # sooner breaks one too, and frees this transaction's locks while it waits behind a frozen engine.
        patience_ms = random.randint(40, 120) * attempt
        try:
            if self._connection is None:
                await self._reconnect()
            sql = PostgresSql(self._connection, self._server.schema)
            await self._connection.execute(f"BEGIN; SET LOCAL lock_timeout = {patience_ms}")
            try:
                result = await work(sql)
            except Exception as error:
                if not isinstance(error, PASSING):
                    await self._connection.execute("ROLLBACK")
                raise
        except (*PASSING, asyncio.CancelledError):
            self._disconnect()
            raise
        await self._commit(sql)
        return result

    async def _commit(self, sql: PostgresSql) -> None:
        statements = ["SET LOCAL lock_timeout = 0"]  # Commits that notify take turns on a lock.
        statements.append(_SET_DURABILITY[self._server.durability])
        if sql.wrote:
            self._sent += 1
            statements.append(
                f"INSERT INTO kit_receipts VALUES ({self._id}, {self._sent}) "
                "ON CONFLICT (writer) DO UPDATE SET commits = excluded.commits, at = now()"
            )
        if sql.announced:
            statements.append(f"""NOTIFY "{self._server.schema}", '{self._id}'""")
        try:
            await self._connection.execute("; ".join([*statements, "COMMIT"]))
        except BaseException as error:
            self._disconnect()
            if not (isinstance(error, PASSING) and sql.wrote and await self._last_receipt() == self._sent):
                raise
        if sql.wrote:
            self._confirmed, self._confirmed_at = self._sent, time.time()

    async def _last_receipt(self) -> int:
        """Waits for as long as the server is away: until then, neither answer would be safe."""
        while True:
            try:
                return await self._reconnect()
            except PASSING as error:
                log.debug("cannot tell yet whether a commit to %s went through: %r", self._server.label, error)
                self._disconnect()
                await asyncio.sleep(0.2)

    async def _reconnect(self) -> int:
        """Returns the number of the last commit that the server has."""
        self._connection = await self._server.connect(self._name)
        await end_predecessor(self._connection)
        receipt = await self._connection.fetchval("SELECT commits FROM kit_receipts WHERE writer = $1", self._id) or 0
        if receipt < self._confirmed and time.time() - self._confirmed_at < (_RECEIPT_DAYS - 1) * 86400:
            # What is in memory is ahead of the database, and writing on would leave holes in histories.
            self._disconnect()
            raise StorageError(
                f"{self._server.label} has lost commits that it had confirmed, in a failover, a restore or a "
                "crash without synchronous commits; open a new engine to go on from what it holds"
            )
        return int(receipt)

    async def _end_stalled_writers(self) -> None:
        if self._connection is not None:
            with suppress(*PASSING, asyncpg.InsufficientPrivilegeError):
                await self._connection.execute(_END_STALLED_WRITERS, self._server.longest_stall_ms)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.terminate()
