"""Locks on files beside a SQLite database.

Each file is an empty SQLite database, and its lock is a transaction that writes nothing. SQLite knows how to
lock on every platform. Its locks end with their process, and a forked child does not inherit them.

Only SQLite may open such a file once it exists: on POSIX, closing it any other way drops the process's lock.
"""

import glob
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

from .seam import Unavailable

_write_locks: set["WriteLock"] = set()
_write_locks_guard = threading.Lock()


class WriteLock:
    """The lock by which writers take turns."""

    def __init__(self, path: str, mode: int) -> None:
        self._path = path
        self._connection = _open_for_locking(path, mode)
        self._in_use = threading.Lock()
        with _write_locks_guard:
            _write_locks.add(self)

    @contextmanager
    def turn(self, patience: float) -> Iterator[None]:
        with self._in_use:
            self._acquire(patience)
            try:
                yield
            finally:
                self._connection.rollback()

    def close(self) -> None:
        with _write_locks_guard:
            _write_locks.discard(self)
        self._connection.close()

    def _acquire(self, patience: float) -> None:
        """Polls, because SQLite's own waiting naps for much longer than a commit takes."""
        pause, waited = 0.00005, 0.0
        while not _succeeds_now(self._connection, "BEGIN IMMEDIATE"):
            if waited > patience:
                raise Unavailable(f"another process holds {self._path}")
            time.sleep(pause)
            waited += pause
            pause = min(pause * 1.5, 0.001)


class LifeLock:
    """A lock that shows its process to be alive. Take the write lock to make one, or a sweep may remove it."""

    def __init__(self, path: str, mode: int) -> None:
        self._path = path
        self._connection = _open_for_locking(path, mode)
        if not _succeeds_now(self._connection, "BEGIN EXCLUSIVE"):
            self._connection.close()
            raise Unavailable(f"another process is looking at {path}")

    def close(self) -> None:
        self._connection.close()
        _remove(self._path)


def clear_if_abandoned(path: str) -> bool:
    """Whether nobody holds the `LifeLock` at `path`. If so, its file is removed."""
    try:
        with closing(_connect(path, "ro")) as connection:
            if not _succeeds_now(connection, "PRAGMA schema_version"):
                return False
    except sqlite3.OperationalError as error:
        if os.path.exists(path):
            raise OSError(f"cannot read {path}: {error}") from None
    _remove(path)
    return True


def sweep(prefix: str) -> None:
    """Remove the file of each abandoned `LifeLock` whose path is `prefix` and an engine's id."""
    for path in glob.glob(glob.escape(prefix) + "[0-9a-f]" * 16):
        with suppress(OSError):  # Another user's.
            clear_if_abandoned(path)


def _open_for_locking(path: str, mode: int) -> sqlite3.Connection:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
        with suppress(PermissionError):  # Some file systems have no modes.
            os.chmod(path, mode)  # Whatever the umask, as SQLite does for its own files.
    if not os.access(path, os.W_OK):  # SQLite would open it all the same, and then lock nothing.
        raise PermissionError(f"{path} is read-only; give it the database's owner and mode")
    connection = _connect(path, "rw")
    _succeeds_now(connection, "PRAGMA journal_mode = MEMORY")  # Or each turn would make and delete a journal file.
    return connection


def _connect(path: str, access: str) -> sqlite3.Connection:
    uri = f"file:{quote(os.fsencode(path), safe='')}?mode={access}"
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)


def _succeeds_now(connection: sqlite3.Connection, statement: str) -> bool:
    """False if another connection's lock is in the way."""
    try:
        connection.execute(statement)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _remove(path: str) -> None:
    # Windows refuses while another process has the file open to look at it. That process then removes it.
    with suppress(FileNotFoundError, PermissionError):
        os.unlink(path)


def _pause_writers() -> None:
    """A child that was forked during a write would have a copy of SQLite that for ever thinks the file locked."""
    _write_locks_guard.acquire()
    for lock in _write_locks:
        lock._in_use.acquire()


def _resume_writers() -> None:
    for lock in _write_locks:
        lock._in_use.release()
    _write_locks_guard.release()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_pause_writers, after_in_parent=_resume_writers, after_in_child=_resume_writers)
