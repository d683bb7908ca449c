"""Locks that show processes to be alive, on files beside a SQLite database; and a lock that `fork` waits for.

Each file is an empty SQLite database, and its lock is a transaction that writes nothing. SQLite knows how to
lock on every platform. Its locks end with their process, and a forked child does not inherit them.

Only SQLite may open such a file once it exists: on POSIX, closing it any other way drops the process's lock.
"""

import glob
import os
import sqlite3
import threading
from _thread import LockType
from contextlib import closing, suppress
from urllib.parse import quote
from weakref import WeakSet

from .seam import Unavailable

_fork_waits_for: WeakSet[LockType] = WeakSet()
_forking = threading.Lock()
_held_for_fork: list[LockType] = []


def lock_that_fork_waits_for() -> LockType:
    """A child that was forked during a write would have a copy of SQLite that for ever thinks the file locked."""
    with _forking:
        _fork_waits_for.add(lock := threading.Lock())
    return lock


class LifeLock:
    """A lock that shows its process to be alive. Make one in a write transaction, or a sweep may remove it."""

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
    _forking.acquire()
    _held_for_fork[:] = _fork_waits_for
    for lock in _held_for_fork:
        lock.acquire()


def _resume_writers() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _forking.release()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_pause_writers, after_in_parent=_resume_writers, after_in_child=_resume_writers)
