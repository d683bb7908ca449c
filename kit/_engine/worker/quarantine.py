"""Runs that were executing in repeated crashes go one at a time, so that the next crash shows the culprit."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..._model.times import SECOND
from ..base.environment import Cancellable, Environment

T = TypeVar("T")
_TRIAL = 30 * SECOND
"""A suspect that has lasted this long no longer holds up the next. It doubles with each further crash, so
that an innocent run with a long step gets to finish it."""


class Quarantine(Generic[T]):
    def __init__(self, environment: Environment, wake: Callable[[T], None]) -> None:
        self._environment = environment
        self._wake = wake
        self._waiting: dict[T, None] = {}
        self._on_trial: T | None = None
        self._timer: Cancellable | None = None

    def admits(self, suspect: T, further_crashes: int) -> bool:
        if self._on_trial is None:
            self._on_trial = suspect
            self._waiting.pop(suspect, None)
            self._timer = self._environment.call_later(
                _TRIAL << min(further_crashes, 16), lambda: self.discharge(suspect)
            )
        elif self._on_trial is not suspect:
            self._waiting[suspect] = None
        return self._on_trial is suspect

    def discharge(self, suspect: T) -> None:
        self._waiting.pop(suspect, None)
        if self._on_trial is suspect and self._timer is not None:
            self._timer.cancel()
            self._on_trial = None
        if self._on_trial is None and self._waiting:
            self._wake(next(iter(self._waiting)))
