"""Retry policies. tenacity makes each decision, on stored counts and times so that a restart resets nothing."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import msgspec
import tenacity

from . import limits
from .errors import PayloadError, UsageError
from .signatures import is_async, signature_of
from .times import SECOND, span
from .values.fingerprints import Arguments

Retry: TypeAlias = int | tenacity.BaseRetrying | None
NoRetry: TypeAlias = type[BaseException] | Iterable[type[BaseException]]

_BACKOFF = tenacity.wait_exponential(max=60) + tenacity.wait_random(0, 0.25)
_CALLBACKS = ("stop", "wait", "retry", "before", "after", "before_sleep", "retry_error_callback")
_TRUE_SLEEPERS = ("tenacity", "time", "asyncio", "anyio", "trio", "kit")
_JUDGE_RESULTS = (tenacity.retry_if_result, tenacity.retry_if_not_result)


class Tries(msgspec.Struct, frozen=True):
    """The failed attempts of one call so far."""

    count: int = 0
    first_began: int = 0
    waited: int = 0
    last_wait: int = 0

    def and_one(self, began: int, wait: int) -> "Tries":
        return Tries(self.count + 1, self.first_began or began, self.waited + wait, wait)


class Again(msgspec.Struct, frozen=True):
    """The verdict that another attempt is due after `wait`."""

    wait: int


class RetryPolicy:
    def __init__(self, retry: int | tenacity.BaseRetrying, final: tuple[type[BaseException], ...] = ()) -> None:
        if isinstance(retry, int):
            limits.check_count("retry", retry)
            retry = tenacity.Retrying(stop=tenacity.stop_after_attempt(retry), wait=_BACKOFF)
        _check(retry)
        self.retrying = retry
        self._final: tuple[type[BaseException], ...] = (PayloadError, UsageError, *final)

    @classmethod
    def of_step(cls, retry: Retry, no_retry: NoRetry) -> "RetryPolicy | None":
        final: Any = tuple(no_retry) if isinstance(no_retry, Iterable) else (no_retry,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in final):
            raise UsageError(f"no_retry must list exception classes, not {no_retry!r}")
        return None if retry is None else cls(retry, final)

    @classmethod
    def of_workflow(cls, retry: Retry) -> "RetryPolicy | None":
        if retry is None:
            return None
        policy = cls(retry)
        retrying = policy.retrying
        if (
            retrying.retry_error_callback
            or retrying.before is not tenacity.before_nothing
            or any(isinstance(it, _JUDGE_RESULTS) for it in _parts_of(retrying.retry))
        ):
            raise UsageError(
                "a workflow's retry is consulted only when the run fails, so it cannot have before=, "
                "retry_error_callback= or a test of the result; do that in the workflow, or in a step's retry"
            )
        return policy

    def is_final(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup) and error.subgroup(self._final) is not None:
            return True
        return isinstance(error, self._final)


class Trial(tenacity.RetryCallState):
    """One attempt under a policy, as tenacity and the policy's callbacks see it."""

    def __init__(self, policy: RetryPolicy, tries: Tries, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        given = policy.retrying
        retrying = tenacity.Retrying(
            **{name: getattr(given, name) for name in _CALLBACKS},
            retry_error_cls=given.retry_error_cls,
            # Only an exception that is the step's own can be stored whole, and be caught as itself.
            reraise=given.reraise or given.retry_error_cls is tenacity.RetryError,
        )
        super().__init__(retrying, function, args, kwargs)
        self.attempt_number = tries.count + 1
        self.idle_for, self.upcoming_sleep = tries.waited / SECOND, tries.last_wait / SECOND
        retrying.begin()
        retrying.statistics.update(attempt_number=self.attempt_number, idle_for=self.idle_for)
        self._policy = policy
        self._enabled = getattr(given, "enabled", True)  # Early tenacity 9 has no such option.
        self._elapsed: float | None = None

    @property
    def seconds_since_start(self) -> float | None:
        return self._elapsed

    def begin(self) -> None:
        if self._enabled:
            self.retry_object.iter(self)

    def judge(self, value: Any, error: BaseException | None, elapsed: int) -> Any:
        """`Again`, or the call's result. Raises what the call should raise."""
        if error is not None and (not self._enabled or self._policy.is_final(error)):
            raise error
        if not self._enabled:
            return value
        if error is None:
            self.set_result(value)
        else:
            self.set_exception((type(error), error, error.__traceback__))
        self._elapsed = elapsed / SECOND
        self.start_time = self.retry_object.statistics["start_time"] = time.monotonic() - self._elapsed
        before = self._arguments()
        verdict = self.retry_object.iter(self)
        if type(verdict) is not tenacity.DoSleep:
            return verdict
        if before != self._arguments():
            raise UsageError(
                "a retry callback changed the arguments, which the next attempt would not see; "
                "make the step look at kit.current().attempt instead"
            ) from error
        return Again(max(0, span(float(verdict), "a retry's wait")))

    def _arguments(self) -> bytes | None:
        """A fingerprint of them, if the policy has a callback between attempts."""
        retrying = self.retry_object
        if retrying.before_sleep is None and retrying.after is tenacity.after_nothing:
            return None
        is_method = self.fn is not None and next(iter(signature_of(self.fn).parameters), None) == "self"
        return Arguments({"*": self.args[is_method:], **self.kwargs}, {}).fingerprint()


def _check(retry: object) -> None:
    if not isinstance(retry, tenacity.BaseRetrying):
        raise UsageError(f"retry must be a number of attempts or a tenacity.Retrying, not {retry!r}")
    for name in _CALLBACKS:
        if any(map(is_async, _parts_of(getattr(retry, name)))):
            raise UsageError(f"the retry policy's {name}= is async; use a plain function")
    if str(getattr(retry.sleep, "__module__", "")).partition(".")[0] not in _TRUE_SLEEPERS:
        raise UsageError("kit waits durably between attempts, so it cannot call the policy's sleep=; use wait=")
    for name in ("iter", "__call__"):
        if not getattr(type(retry), name).__module__.startswith("tenacity"):
            raise UsageError(f"kit makes the attempts itself, so it cannot use {type(retry).__name__}.{name}()")


def _parts_of(strategy: object) -> Iterator[object]:
    """It, and the strategies and predicates that tenacity's combinators keep inside it."""
    yield strategy
    if type(strategy).__module__.startswith("tenacity"):
        for held in vars(strategy).values():
            for part in held if isinstance(held, tuple | list) else [held]:
                if callable(part) and not isinstance(part, type) and getattr(part, "__self__", None) is not strategy:
                    yield from _parts_of(part)
