"""Retry policies: tenacity's strategies, evaluated on stored times so that a restart resets nothing."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeAlias

import tenacity

from . import limits
from .errors import PayloadError, UsageError
from .times import NEVER, SECOND, span

Retry: TypeAlias = int | tenacity.BaseRetrying | None
NoRetry: TypeAlias = type[BaseException] | Iterable[type[BaseException]]

_BACKOFF = tenacity.wait_exponential(max=60) + tenacity.wait_random(0, 0.25)


class RetryPolicy:
    def __init__(self, retry: Retry, no_retry: NoRetry = ()) -> None:
        if isinstance(retry, int):
            limits.check_count("retry", retry)
            retry = tenacity.Retrying(stop=tenacity.stop_after_attempt(retry), wait=_BACKOFF)
        if retry is not None:
            _check_strategies(retry)
        self._retrying = retry
        listed: Any = [no_retry] if isinstance(no_retry, type) else no_retry
        self._final: tuple[type[BaseException], ...] = (PayloadError, UsageError, *listed)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self._final):
            raise UsageError(f"no_retry must list exception classes, not {no_retry!r}")

    def next_attempt_at(self, error: BaseException, attempt: int, first_began: int, now: int) -> int | None:
        """When to try again after `attempt` raised `error`, or None to give up."""
        if not isinstance(error, Exception) or isinstance(error, self._final):
            return None
        return self._decide(error, None, attempt, first_began, now)

    def rejects_until(self, result: Any, attempt: int, first_began: int, now: int) -> int | None:
        """The same for an attempt that returned, which `retry_if_result` may not accept."""
        return self._decide(None, result, attempt, first_began, now)

    def _decide(self, error: Exception | None, result: Any, attempt: int, first_began: int, now: int) -> int | None:
        if (retrying := self._retrying) is None:
            return None
        state = tenacity.RetryCallState(retrying, None, (), {})
        state.attempt_number = attempt
        if error is None:
            state.set_result(result)
        else:
            state.set_exception((type(error), error, error.__traceback__))
        state.start_time, state.outcome_timestamp = first_began / SECOND, now / SECOND
        if not (isinstance(error, tenacity.TryAgain) or retrying.retry(state)):
            return None
        state.upcoming_sleep = retrying.wait(state)
        if retrying.stop(state):
            return None
        return min(now + max(0, span(state.upcoming_sleep, "a retry's wait")), NEVER)


def _check_strategies(retry: object) -> None:
    if not isinstance(retry, tenacity.BaseRetrying):
        raise UsageError(f"retry must be a number of attempts or a tenacity.Retrying, not {retry!r}")
    for strategy in (retry.retry, retry.wait, retry.stop):
        if inspect.iscoroutinefunction(strategy) or inspect.iscoroutinefunction(type(strategy).__call__):
            raise UsageError(f"the retry strategy {strategy!r} is async; use a plain function")
