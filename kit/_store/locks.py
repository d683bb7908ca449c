"""Locks on files beside a SQLite database. The operating system releases them when their process dies.

The database file itself is never opened here: closing it would drop SQLite's own locks.
"""

import fcntl
import glob
import os
import time
from contextlib import suppress

from .seam import Unavailable

_open_locks: set["FileLock"] = set()


class FileLock:
    def __init__(self, path: str, mode: int) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, mode)
        _open_locks.add(self)

    def acquire(self, patience: float) -> None:
        """Polls, because a blocking call could wait for ever on a frozen process."""
        pause, waited = 0.00005, 0.0
        while not _try_lock(self._descriptor, fcntl.LOCK_EX):
            if waited > patience:
                raise Unavailable(f"another process holds {self.path}")
            time.sleep(pause)
            waited += pause
            pause = min(pause * 1.5, 0.001)

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self in _open_locks:
            _open_locks.remove(self)
            os.close(self._descriptor)


def _try_lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def clear_if_abandoned(path: str) -> bool:
    """Whether nobody holds the lock at `path`. If so, its file is removed."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if not _try_lock(file.fileno(), fcntl.LOCK_SH):
            return False
        os.unlink(path)
    return True


def hold_new(path: str, mode: int) -> FileLock:
    """Create a lock file and hold it. Another process may clear it in between, hence the loop."""
    while True:
        lock = FileLock(path, mode)
        if _try_lock(lock._descriptor, fcntl.LOCK_EX) and os.path.exists(path):
            return lock
        lock.close()


def clear_all_abandoned(prefix: str) -> None:
    for path in glob.glob(glob.escape(prefix) + "[0-9a-f]" * 16):
        with suppress(PermissionError):  # Another user's.
            clear_if_abandoned(path)


def _close_inherited_locks() -> None:
    # A forked child shares its parent's locks, and would keep them after the parent had died.
    for lock in list(_open_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
