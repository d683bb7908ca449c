"""A SQLite database on aiosqlite: one connection writes, and another reads."""

import asyncio
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import aiosqlite
import anyio

from .._model.errors import StorageError, UsageError
from . import locks, schema
from .locations import MEMORY, why_not_a_path
from .seam import Durability, Exhausted, Refused, Sql, Unavailable, Work
from .sqlite_sql import WRITE, Connection, Trip

T = TypeVar("T")

OPTIONS: dict[str, Any] = {
    "factory": Connection,
    "isolation_level": None,
    "check_same_thread": False,
    "cached_statements": 512,
    "timeout": 0.25,
}
_OLDEST_SQLITE = (3, 35)
_LOG_BYTES = 4_000_000
"""The log is cut back to this size when it starts over, so a larger one is due for a checkpoint."""
_LOG_LOOK_INTERVAL = 0.005
_OPEN_PATIENCE = 30
_WATCH_INTERVAL = 0.03
_PASSING = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
# SQLite reports a quota, or a limit on the size of files, as an I/O error.
_EXHAUSTED = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM}
_LASTING = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY}


class Sqlite:
    def __init__(self, path: str, durability: Durability, create: bool = True) -> None:
        self.label = path
        self._path = path if path == MEMORY else os.path.realpath(os.path.expanduser(path))
        self._log_path = f"{self._path}-wal"
        self._log_seen_at = 0.0
        self._durability = durability
        self._create = create
        self._mode = 0o600
        self._writer: aiosqlite.Connection | None = None
        self._reader: aiosqlite.Connection | None = None
        self._held: dict[int, locks.LifeLock | None] = {}
        self._writer_in_use = locks.lock_that_fork_waits_for()
        self._closing = threading.Event()

    async def open(self, on_change: Callable[[], None]) -> None:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StorageError(f"kit needs SQLite 3.35 or newer, and this Python has {sqlite3.sqlite_version}")
        try:
            self._prepare_files()
            self._writer = await _connect(self._path)
            await self._initialise_when_free()
            if self._path != MEMORY:
                self._reader = await _connect(self._path)
                connection, version = await self._call(self._writer, lambda it: (it, _data_version(it)))
                watch = partial(self._watch, connection, version, asyncio.get_running_loop(), on_change)
                threading.Thread(target=watch, name="kit watcher", daemon=True).start()
        except (OSError, sqlite3.Error, Unavailable) as error:
            raise StorageError(f"cannot open {self.label}: {error}") from None

    async def close(self) -> None:
        self._closing.set()
        reader, writer, self._reader, self._writer = self._reader, self._writer, None, None
        try:
            if reader is not None:
                await reader.close()
            if writer is not None:
                await self._call(writer, self._close_writer)
                await writer.close()
        finally:
            for engine in list(self._held):
                await self.release(engine)

    async def transact(self, work: Work[T]) -> T:
        try:
            return await self._call(self._writer, partial(self._transact, work))
        except sqlite3.Error as error:
            if not hasattr(error, "sqlite_errorcode"):  # Python's driver objects to how kit called it.
                raise
            raise Refused(str(error)) from None

    async def read(self, work: Work[T], snapshot: bool = False) -> T:
        return await self._call(self._reader or self._writer, lambda it: it.run(work, "BEGIN" if snapshot else None))

    async def hold(self, engine: int) -> None:
        self._held.setdefault(engine, None)
        if self._path != MEMORY:
            try:
                await self._call(self._writer, partial(self._transact, partial(self._make_life_lock, engine)))
            except OSError as error:
                raise StorageError(f"cannot open {self.label}: {error}") from None

    async def release(self, engine: int) -> None:
        if lock := self._held.pop(engine, None):
            lock.close()

    async def dead(self, engines: list[int]) -> list[int]:
        others = [engine for engine in engines if engine not in self._held]
        try:
            return [it for it in others if self._path == MEMORY or locks.clear_if_abandoned(self._lock_of(it))]
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(str(error)) from error

    async def backup(self, path: str) -> None:
        if reason := why_not_a_path(path):
            raise UsageError(f"cannot back up to this: {reason}. Give the path of a new file")
        try:
            if self._path == MEMORY:
                await self._call(self._writer, partial(_copy_to, path))
            else:
                await anyio.to_thread.run_sync(self._copy_file_to, path, limiter=anyio.CapacityLimiter(1))
        except FileExistsError:
            raise UsageError(f"{path} exists; back up to a new path") from None
        except (OSError, sqlite3.Error, Unavailable) as error:
            raise StorageError(f"cannot back up to {path}: {error}") from None

    async def _make_life_lock(self, engine: int, _: Sql) -> None:
        if earlier := self._held.get(engine):
            earlier.close()
        locks.sweep(f"{self._path}-engine-")  # Left by engines that were killed while they were not registered.
        self._held[engine] = locks.LifeLock(self._lock_of(engine), self._mode)

    def _copy_file_to(self, path: str) -> None:
        with closing(sqlite3.connect(self._path)) as source:
            _copy_to(path, source)

    async def _call(self, connection: aiosqlite.Connection | None, function: Callable[[Connection], T]) -> T:
        if connection is None:
            raise StorageError(f"{self.label} is closed")
        try:
            return await connection.execute_fetchall("", Trip(function))  # type: ignore[return-value]
        except sqlite3.Error as error:
            raise self._classified(error) from None

    def _classified(self, error: sqlite3.Error) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _EXHAUSTED:
            return Exhausted(str(error))
        if code in _PASSING:
            return Unavailable(str(error))
        lasting = code in _LASTING or str(error).startswith("no such table")
        return StorageError(f"cannot use {self.label}: {error}") if lasting else error

    def _transact(self, work: Work[T], connection: Connection) -> T:
        with self._writer_in_use:
            result = connection.run(work, WRITE)
            if self._path != MEMORY and (now := time.monotonic()) - self._log_seen_at > _LOG_LOOK_INTERVAL:
                self._log_seen_at = now
                with suppress(OSError, sqlite3.Error):  # The work has committed, and a later commit tries again.
                    if os.stat(self._log_path).st_size > _LOG_BYTES:
                        connection.run(self._checkpoint, WRITE)
            return result

    async def _checkpoint(self, _: Sql) -> None:
        """This runs in a write transaction, in place of SQLite's automatic checkpoints, which hold no such lock.

        Before 3.51.3, SQLite can lose commits when one connection writes while another checkpoints
        (sqlite.org/wal.html, "The WAL-Reset Bug").
        """
        with closing(sqlite3.connect(self._path, timeout=0)) as other:
            self._set_durability(other)
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _set_durability(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._durability == 'full' else 'NORMAL'}")
        connection.execute(f"PRAGMA fullfsync = {int(self._durability == 'full')}")

    def _prepare_files(self) -> None:
        if self._path == MEMORY:
            return
        folder = os.path.dirname(self._path)
        if not os.path.isdir(folder):
            raise OSError(f"the folder {folder} does not exist; create it first")
        if not os.path.exists(self._path) and not self._create:
            raise OSError("there is no such file; check the path")
        if not os.access(folder, os.W_OK):
            raise OSError(f"the folder {folder} is read-only")
        with suppress(FileExistsError):
            _create_private(self._path)
        if os.path.isdir(self._path) or not os.access(self._path, os.W_OK):
            raise OSError("it is a folder" if os.path.isdir(self._path) else "the file is read-only")
        self._mode = stat.S_IMODE(os.stat(self._path).st_mode) & 0o666

    async def _initialise_when_free(self) -> None:
        deadline = time.monotonic() + _OPEN_PATIENCE
        while True:
            try:
                return await self._call(self._writer, self._initialise)
            except Unavailable:  # Switching to WAL does not wait for other connections, whatever the timeout.
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.01)

    def _initialise(self, connection: Connection) -> None:
        version = connection.run(partial(schema.stored_format, label=self.label), "BEGIN")
        if not version and not self._create:
            raise StorageError(f"{self.label} holds no kit data; check the path")
        self._set_durability(connection)
        connection.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
        connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}").fetchall()
        connection.execute("PRAGMA cache_size = -16000")
        is_ready = connection.execute("PRAGMA journal_mode").fetchall() in ([("wal",)], [("memory",)])
        if not is_ready and connection.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise StorageError(f"{self.label} cannot use a write-ahead log; put it on a local disk")
        connection.execute("PRAGMA busy_timeout = 0").fetchall()  # `Connection.run` does the waiting.
        if version != schema.FORMAT:
            self._transact(partial(schema.migrate, label=self.label), connection)

    def _close_writer(self, connection: Connection) -> None:
        with self._writer_in_use:
            connection.close()

    def _watch(
        self, connection: Connection, seen: int, loop: asyncio.AbstractEventLoop, on_change: Callable[[], None]
    ) -> None:
        """On the writing connection, `data_version` moves only for other connections' commits."""
        while not self._closing.wait(_WATCH_INTERVAL):
            with self._writer_in_use, suppress(sqlite3.Error, RuntimeError):  # Busy, or the loop has closed.
                if (version := _data_version(connection)) != seen:
                    seen = version
                    loop.call_soon_threadsafe(on_change)

    def _lock_of(self, engine: int) -> str:
        return f"{self._path}-engine-{engine:016x}"


async def _connect(path: str) -> aiosqlite.Connection:
    # A thread is a daemon if the one that makes it is. aiosqlite's would otherwise keep the process alive
    # when an engine is never closed.
    made: list[aiosqlite.Connection] = []
    maker = threading.Thread(target=lambda: made.append(aiosqlite.connect(path, **OPTIONS)), daemon=True)
    maker.start()
    maker.join()
    return await made[0]


def _data_version(connection: Connection) -> int:
    return int(connection.execute("PRAGMA data_version").fetchall()[0][0])


def _create_private(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _copy_to(path: str, source: sqlite3.Connection) -> None:
    _create_private(path)
    try:
        with closing(sqlite3.connect(path)) as target:
            source.backup(target)
    except BaseException:
        os.unlink(path)
        raise
