"""What the engine takes from the world, and tells it. This is the one seam at which tests replace things."""

import asyncio
import contextvars
import heapq
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from ..._authoring.step_scope import step_scope
from ..._authoring.steps import Step
from ..._model.times import SECOND
from ..._model.values.copies import Given
from ..._store.seam import Database
from ..._store.transaction import Changes

_LONGEST_NAP = 1.0
"""The loop's clock misses changes of the wall clock and the machine's sleep, so look this often."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class RunningStep(Protocol):
    sleepers: int
    """How many of its tasks wait for time or for another run."""

    @property
    def step(self) -> Step: ...
    @property
    def task(self) -> asyncio.Task[None] | None: ...


class Controls(Protocol):
    """What a test can do to an open engine."""

    @property
    def is_at_rest(self) -> bool:
        """Whether it waits for nothing but time, input or steps."""

    def running_steps(self) -> Iterable[RunningStep]: ...

    def crash(self, restart: bool) -> None:
        """Lose the worker as a kill would, and with `restart` start another."""


class Alarm:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Environment:
    slice_seconds = 0.001
    """How long runs may have the loop before the host gets it back."""
    may_turn_at_once = True
    """Whether runs may take turns without `call_for_turns`."""
    keeps_replaced_histories = False
    """Whether `Changes.replaced` is to hold the histories that continuations and retries discard."""

    def __init__(self) -> None:
        self._alarms: list[tuple[int, int, Alarm]] = []
        self._context = contextvars.Context()
        self._order = itertools.count()
        self._compact_at = 256
        self._timer: asyncio.TimerHandle | None = None

    def now(self) -> int:
        """The wall clock. May be called from any thread."""
        return time.time_ns() // 1000

    def new_seed(self, run_id: str | None) -> str:
        return os.urandom(16).hex()

    def call_at(self, when: int, callback: Callable[[], object]) -> Alarm:
        """Call back once the wall clock shows `when`."""
        if len(self._alarms) >= self._compact_at:
            self._alarms = sorted(entry for entry in self._alarms if entry[2].callback is not None)
            self._compact_at = 256 + 2 * len(self._alarms)
        alarm = Alarm(callback)
        heapq.heappush(self._alarms, (when, next(self._order), alarm))
        if self._alarms[0][2] is alarm:
            self._arm()
        return alarm

    def call_later(self, delay: int, callback: Callable[[], object]) -> Cancellable:
        """Call back after `delay`, whatever the wall clock does meanwhile."""
        return asyncio.get_running_loop().call_later(delay / SECOND, callback)

    def call_for_turns(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
        """Call back when runs may next take turns."""
        loop.call_soon(callback, context=self._context)

    def call_unhurriedly(self, callback: Callable[[], object]) -> None:
        """Call back after a pause that lets work pile up and that no user is meant to notice."""
        asyncio.get_running_loop().call_later(0.025, callback)

    def database(self, configured: Callable[[], Database]) -> Database:
        return configured()

    def function_of(self, step: Step) -> tuple[Callable[..., Any], bool]:
        """The function to call for an attempt of `step`, and whether it is async."""
        return step.function, step.is_async

    def wait_for_run(self, run_id: str, changed: asyncio.Future[None]) -> Awaitable[None]:
        scope = step_scope.get()
        return changed if scope is None else scope.wait_for_run(changed)

    def opening(self, controls: Controls) -> None:
        """Called as an engine opens."""

    def attempt_begins(self, step: Step, given: Given) -> None:
        """Called in the attempt's task, just before its function."""

    def committed(self, changes: Changes) -> None:
        """Called once the engine has taken in a commit."""

    def stir(self) -> None:
        """Called whenever the engine may have run out of work."""

    def close(self) -> None:
        self._alarms.clear()
        self._arm()

    def next_alarm(self) -> int | None:
        while self._alarms and self._alarms[0][2].callback is None:
            heapq.heappop(self._alarms)
        return self._alarms[0][0] if self._alarms else None

    def ring(self) -> None:
        """Call back every alarm that is due."""
        now = self.now()
        while (when := self.next_alarm()) is not None and when <= now:
            if callback := heapq.heappop(self._alarms)[2].callback:
                callback()
        self._arm()

    def _arm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if (when := self.next_alarm()) is not None:
            nap = min((when - self.now()) / SECOND, _LONGEST_NAP)
            self._timer = asyncio.get_running_loop().call_later(nap, self.ring, context=self._context)
