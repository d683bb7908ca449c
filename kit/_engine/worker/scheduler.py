"""Shares the host's loop: visits the runs that have work in turn for a moment, then gives the loop back."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from ..base.committer import Committer
from ..base.environment import Environment
from .run_machine import RunMachine
from .watchdog import Watchdog


class Scheduler:
    def __init__(
        self,
        tell: Callable[..., None],
        after_slice: Callable[[], None],
        abort: Callable[[], None],
        committer: Committer,
        environment: Environment,
    ) -> None:
        self.ready: deque[RunMachine] = deque()
        self._members: set[RunMachine] = set()
        self.seconds_spent: dict[RunMachine, float] = defaultdict(float)
        """In each run's code, which is about what a replay of it would take."""
        self._tell = tell
        self._abort = abort
        self._after_slice = after_slice
        self._committer = committer
        self._environment = environment
        self._loop = asyncio.get_running_loop()
        self._watchdog = Watchdog()
        self._slice_is_due = False
        self._busy_slices = 0

    def add(self, run: RunMachine) -> None:
        if run not in self._members:
            self._members.add(run)
            self.ready.append(run)
        if not self._slice_is_due:
            self._slice_is_due = True
            self._environment.call_for_turns(self._loop, self._run_slice)

    def visit_at_once(self, wake: Callable[..., None], *args: Any) -> None:
        """Call `wake`, and begin a slice for the runs that it adds. That saves a trip round the loop."""
        if self._slice_is_due or not self._environment.may_turn_at_once:
            wake(*args)
            return
        self._slice_is_due = True
        wake(*args)
        self._run_slice()

    def forget(self, run: RunMachine) -> None:
        self.seconds_spent.pop(run, None)

    def stop(self) -> None:
        self._watchdog.stop()

    def _run_slice(self) -> None:
        ready, spent, clock = self.ready, self.seconds_spent, time.perf_counter()
        deadline = clock + self._environment.slice_seconds
        try:
            while ready and clock < deadline:
                run, began = ready.popleft(), clock
                self._members.remove(run)
                self._watchdog.watch(run.execution)
                self._tell(run, run.visit, self._environment.now())
                clock = time.perf_counter()
                if run.state != "gone":
                    spent[run] += clock - began
        except (KeyboardInterrupt, SystemExit):
            self._abort()  # A turn was cut short, so nothing in memory can be trusted.
            raise
        finally:
            self._watchdog.watch(None)
            self._slice_is_due = bool(ready)
        if ready:
            self._share_the_gil()
            self._environment.call_for_turns(self._loop, self._run_slice)
        self._after_slice()
        self._environment.stir()

    def _share_the_gil(self) -> None:
        """A loop that never idles frees the GIL too briefly for SQLite's thread to wake and take it."""
        self._busy_slices += 1
        if self._busy_slices % 4 == 0 and self._committer.awaits_database:
            time.sleep(0.000001)
