"""SIGTERM, for a host that does not handle it: the engines stop in good order, and then the process dies of it.

Otherwise every deploy would lose the steps in flight, and count as a crash against their runs.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_stops: dict[Callable[[], object], float] = {}
_terminating = threading.Event()


@contextmanager
def delaying_sigterm(stop: Callable[[], object], seconds: float) -> Iterator[None]:
    """SIGTERM calls `stop`, and takes effect once every such block has been left, or after `seconds`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    _stops[stop] = seconds
    try:
        yield
    finally:
        _stops.pop(stop, None)
        if not _stops:
            _stand_down()
            if _terminating.is_set():
                _die()


def _on_sigterm(*_: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return  # The host's own handler has called the one that it replaced, so the host decides.
    _stand_down()  # A second signal kills at once.
    if not _stops:
        _die()
    _terminating.set()
    deadline = threading.Timer(min(max(_stops.values()), threading.TIMEOUT_MAX), _die)  # The loop may be stuck.
    deadline.daemon = True
    deadline.start()
    for stop in _stops:
        with suppress(RuntimeError):  # Its loop has closed.
            stop()


def _stand_down() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _die() -> None:
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # The first process of a container is immune to the default action.


def _forget_parents_engines() -> None:
    _stops.clear()
    _terminating.clear()
    _stand_down()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_forget_parents_engines)
