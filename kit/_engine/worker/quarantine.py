"""Runs that were executing in repeated crashes go one at a time, so that the next crash shows the culprit."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from ..._model.times import SECOND
from ..._store.rows import SUSPECT_AFTER
from ..base.environment import Cancellable, Environment

T = TypeVar("T")
_TRIAL = 30 * SECOND
"""A suspect that has lasted this long no longer holds up the next. It doubles with each further crash, so
that an innocent run with a long step gets to finish it."""


class Quarantine(Generic[T]):
    def __init__(self, environment: Environment, put_on_trial: Callable[[T], None]) -> None:
        self._environment = environment
        self._put_on_trial = put_on_trial
        self._waiting: dict[T, int] = {}
        self._trial: tuple[T, Cancellable] | None = None

    def add(self, suspect: T, crashes: int) -> None:
        if self._trial is not None and self._trial[0] is suspect:  # Its turn came while it was committing.
            self._put_on_trial(suspect)
        else:
            self._waiting[suspect] = crashes
            self._try_next()

    def discharge(self, suspect: T) -> None:
        self._waiting.pop(suspect, None)
        if self._trial is not None and self._trial[0] is suspect:
            self._trial[1].cancel()
            self._trial = None
            self._try_next()

    def stop(self) -> None:
        self._waiting.clear()

    def _try_next(self) -> None:
        if self._trial is None and self._waiting:
            suspect = next(iter(self._waiting))
            length = _TRIAL << min(self._waiting.pop(suspect) - SUSPECT_AFTER, 16)
            self._trial = suspect, self._environment.call_later(length, partial(self.discharge, suspect))
            self._put_on_trial(suspect)
