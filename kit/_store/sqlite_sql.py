"""The `Sql` seam on one sqlite3 connection. Everything here is synchronous."""

import itertools
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeVar

import msgspec

from .seam import Bulk, Rows, Work

T = TypeVar("T")
WRITE = "BEGIN IMMEDIATE"
_LOCK_PATIENCE = 0.25
_ROWS_PER_STATEMENT = 128
_REWRITES = {
    r"= ANY\(\?\)": "IN (SELECT value FROM json_each(?))",
    r"unnest\(\?::text\[\]\) AS value": "json_each(?)",
    r"FOR (UPDATE|KEY SHARE)( SKIP LOCKED)?": "",
}
_to_json = msgspec.json.Encoder().encode


class Trip:
    """Passed as the parameters of `execute`, to run a function on aiosqlite's thread in one trip."""

    def __init__(self, function: Callable[["Connection"], Any]) -> None:
        self.function = function
        self.connection: Connection

    def fetchall(self) -> Any:
        return self.function(self.connection)


class Connection(sqlite3.Connection):
    dialect: Literal["sqlite", "postgres"] = "sqlite"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._memo: dict[str, Any] = {}
        self._memo_version: Rows = ()

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        if type(parameters) is Trip:
            parameters.connection = self
            return parameters
        return super().execute(sql, parameters)

    def run(self, work: Work[T], begin: str | None) -> T:
        """Run `work`, inside a transaction if there is a statement to `begin` one."""
        coroutine, committed = work(self), False
        try:
            if begin is not None:
                self._begin(begin)
            coroutine.send(None)
        except StopIteration as finished:
            if begin is not None:
                _execute(self, "COMMIT")
            committed = True
            return finished.value  # type: ignore[no-any-return]
        finally:
            coroutine.close()
            if not committed:
                self._memo.clear()
            if self.in_transaction:
                _execute(self, "ROLLBACK")
        raise AssertionError("store work may await nothing but its Sql")

    def _begin(self, statement: str) -> None:
        """Polls for the write lock, because SQLite's own waiting naps for much longer than a commit takes."""
        pause, waited = 0.00005, 0.0
        while True:
            try:
                _execute(self, statement)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or waited > _LOCK_PATIENCE:
                    raise
            time.sleep(pause)
            pause, waited = min(pause * 1.5, 0.001), waited + pause

    async def fetch(self, query: str, *parameters: Any) -> Rows:
        if list in map(type, parameters):
            parameters = tuple(_to_json(it).decode() if type(it) is list else it for it in parameters)
        return _execute(self, _rewritten(query), parameters).fetchall()

    async def write(self, changes: dict[Bulk, list[Sequence[Any]]]) -> None:
        # sqlite3 gives up the GIL for each statement, and a busy host is slow to hand it back. So rows go
        # many to a statement, in sizes that are powers of two so that few statements need preparing.
        for bulk, rows in changes.items():
            done = 0
            while left := len(rows) - done:
                size = min(1 << left.bit_length() - 1, _ROWS_PER_STATEMENT)
                values = rows[done] if size == 1 else list(itertools.chain.from_iterable(rows[done : done + size]))
                _execute(self, _statement(bulk, size), values)
                done += size

    async def unused_pks(self, wanted: int) -> Iterator[int]:
        return itertools.count((_execute(self, "SELECT max(pk) FROM kit_runs").fetchall()[0][0] or 0) + 1)

    async def lock(self, name: str) -> None:
        """A write transaction already has the whole database."""

    async def shared_time(self) -> int:
        return time.time_ns() // 1000

    def memo(self) -> dict[str, Any]:
        if (version := _execute(self, "PRAGMA data_version").fetchall()) != self._memo_version:
            self._memo, self._memo_version = {}, version
        return self._memo

    def announce(self) -> None:
        """Other connections see every commit in `PRAGMA data_version`."""


_execute = sqlite3.Connection.execute


@lru_cache(maxsize=512)
def _rewritten(query: str) -> str:
    for pattern, replacement in _REWRITES.items():
        query = re.sub(pattern, replacement, query)
    return query


@lru_cache(maxsize=512)
def _statement(bulk: Bulk, size: int) -> str:
    values = ", ".join([f"({', '.join('?' * len(bulk.columns))})"] * size)
    if bulk.delete:
        return f"DELETE FROM {bulk.table} WHERE ({bulk.names}) IN (SELECT * FROM (VALUES {values}))"
    # Any error ends the whole transaction anyway. Saying so spares SQLite a journal for each statement.
    return f"INSERT OR ROLLBACK INTO {bulk.table} ({bulk.names}) VALUES {values} {bulk.on_conflict}"
