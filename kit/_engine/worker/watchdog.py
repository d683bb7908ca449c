"""Gets the host's loop back from workflow code that never yields."""

import ctypes
import logging
import sys
import threading
import traceback

from ..._replay import stacks
from ..._replay.execution import Execution
from ..._replay.unwinding import Unloaded

log = logging.getLogger("kit")
SECONDS = 10
_DEBUGGERS = ("bdb.py", "pydevd")


class Watchdog:
    """Counts its own ticks instead of reading a clock, so that a suspended process is not taken to spin."""

    def __init__(self) -> None:
        self._visits = 0
        self._execution: Execution | None = None
        self._host = threading.get_ident()
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_watch, name="kit watchdog", daemon=True).start()

    def watch(self, execution: Execution | None) -> None:
        """Start timing `execution`, or with None stop timing."""
        self._visits += 1
        self._execution = execution

    def stop(self) -> None:
        self._stopped.set()

    def _keep_watch(self) -> None:
        seen = ticks = 0
        while not self._stopped.wait(1):
            execution = self._execution
            ticks = ticks + 1 if execution is not None and self._visits == seen else 0
            seen = self._visits
            if execution is not None and ticks >= SECONDS:
                self._interrupt(execution, seen)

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
