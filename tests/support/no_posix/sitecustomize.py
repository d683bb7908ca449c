"""With this folder on PYTHONPATH, Python starts without the modules and calls that Windows lacks."""

import asyncio  # It picks its loop by platform, so it is imported while it can still do that.
import os
import signal
import sys
import time

for module in ("fcntl", "grp", "pwd", "pty", "resource", "termios", "tty"):
    sys.modules[module] = None

for owner, names in {
    os: "fork register_at_fork getuid geteuid getgid killpg lockf fchmod chown pread pwrite O_CLOEXEC O_NOFOLLOW",
    signal: "SIGALRM SIGHUP SIGKILL SIGQUIT SIGSTOP SIGUSR1 alarm pthread_kill pthread_sigmask setitimer",
    time: "clock_gettime clock_gettime_ns tzset",
    asyncio.SelectorEventLoop: "add_signal_handler remove_signal_handler",
}.items():
    for name in names.split():
        delattr(owner, name)

_unlink = os.unlink


def _unlink_unless_open(path, **options):
    for descriptor in os.listdir("/dev/fd"):
        if os.path.realpath(f"/dev/fd/{descriptor}") == os.path.realpath(path):
            raise PermissionError(13, "The process cannot access the file because it is in use", path)
    _unlink(path, **options)


os.unlink = os.remove = _unlink_unless_open
