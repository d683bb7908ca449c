"""Gets the host's loop back from workflow code that never yields."""

import ctypes
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..._replay import stacks
from ..._replay.execution import Execution
from ..._replay.unwinding import Unloaded

log = logging.getLogger("kit")
SECONDS = 10
_SHORTEST_NAP = 0.001
_DEBUGGERS = ("bdb.py", "pydevd")


class Watchdog:
    """Charges a run for the time that it computes or sleeps, and not for time that passes while other threads have
    the GIL or the process is suspended.
    """

    def __init__(self) -> None:
        self._visits = 0
        self._execution: Execution | None = None
        self._host = threading.get_ident()
        self._hosts_cpu_time = _cpu_clock(self._host)
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_watch, name="kit watchdog", daemon=True).start()

    def watch(self, execution: Execution | None) -> None:
        """Start timing `execution`, or with None stop timing."""
        self._visits += 1
        self._execution = execution

    def stop(self) -> None:
        self._stopped.set()

    def _keep_watch(self) -> None:
        while not self._stopped.wait(1):
            visit, execution = self._visits, self._execution
            if execution is not None:
                with suppress(OSError):  # The host's thread may end, and its clock goes with it.
                    self._follow(execution, visit)

    def _follow(self, execution: Execution, visit: int) -> None:
        charged = 0.0
        while self._goes_on(visit):
            charged += self._charge_for_a_second(visit)
            if charged >= SECONDS and self._goes_on(visit):
                self._interrupt(execution, visit)

    def _goes_on(self, visit: int) -> bool:
        return self._visits == visit and not self._stopped.is_set()

    def _charge_for_a_second(self, visit: int) -> float:
        """Watch the host for a second, and return how much of it was the run's own doing."""
        if self._hosts_cpu_time is None:
            return self._time_on_offer(visit)
        before = self._hosts_cpu_time()
        offered = self._time_on_offer(visit)
        used = self._hosts_cpu_time() - before
        # A thread that waits for the GIL wakes often to ask for it, so one that used no time at all was asleep.
        return max(used, offered) if used else 1.0

    def _time_on_offer(self, visit: int) -> float:
        """About how much of the next second the host could use, whether it computes or sleeps.

        This thread queues for the GIL after each nap as the host does, so the two get about as many turns.
        """
        nap, turns, until = max(sys.getswitchinterval(), _SHORTEST_NAP), 0, time.monotonic() + 1
        while time.monotonic() < until and self._goes_on(visit):
            time.sleep(nap)
            turns += 1
        return turns * nap

    def _interrupt(self, execution: Execution, visit: int) -> None:
        stack = list(traceback.walk_stack(sys._current_frames()[self._host]))
        if any(name in frame.f_code.co_filename for frame, _ in stack for name in _DEBUGGERS):
            return
        reason = (
            f"the workflow held the event loop for {SECONDS} seconds, at {stacks.users_line(stack)}. "
            "Move that work into a @kit.step, then resume the run."
        )
        log.error("run %r: %s", execution.run_id, reason, extra={"run_id": execution.run_id})
        if self._visits == visit and execution.loop.is_running():
            execution.block(reason)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._host), ctypes.py_object(Unloaded))


def _cpu_clock(thread: int) -> Callable[[], float] | None:
    """None where one thread cannot read the clock of another, as on macOS and Windows."""
    if not (hasattr(time, "pthread_getcpuclockid") and hasattr(time, "clock_gettime")):
        return None
    return partial(time.clock_gettime, time.pthread_getcpuclockid(thread))
