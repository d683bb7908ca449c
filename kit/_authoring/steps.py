"""`@kit.step`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload

import anyio

from .._model import limits
from .._model.errors import UsageError
from .._model.retry import NoRetry, Retry, RetryPolicy
from .._model.signatures import Signature
from .._model.times import Duration, optional_span
from .._model.values.fingerprints import Arguments
from .._replay.calls import PendingStep
from .._replay.execution import Execution, current_execution
from .._replay.tasks import Deferred

P = ParamSpec("P")
R = TypeVar("R")
# With `Any` in place of these, mypy would give up on the result of `gather(one_step(), another())`.
_Awaited: TypeAlias = Coroutine[object, None, R]


class Step:
    """A step's function and options."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        retry: Retry = None,
        no_retry: NoRetry = (),
        timeout: Duration | None = None,
        concurrency: int | None = None,
        check_args: bool = True,
    ) -> None:
        if not callable(function):
            raise UsageError(f"@kit.step takes its options by keyword, as in @kit.step(name={function!r})")
        self.function = function
        self.name = limits.check_name("a step's name", name or getattr(function, "__name__", None))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"step {self.name} is a generator; return a list, or publish to a kit.Feed")
        limits.check_count("concurrency", concurrency)
        self.signature = Signature(function, self.name)
        self.is_async = is_async(function)
        self.retry = None if retry is None else RetryPolicy(retry, no_retry)
        self.timeout = optional_span(timeout, "a step's timeout")
        self.concurrency = concurrency
        self.check_args = check_args
        first = next(iter(self.signature.parameters), None)
        self.receiver = first if first in ("self", "cls") else None

    async def call_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_execution() is not None:  # The coroutine was made outside the workflow that awaits it.
            return await StepCall(self, args, kwargs, None)
        if self.is_async:
            return await self.function(*args, **kwargs)
        result = await anyio.to_thread.run_sync(functools.partial(self.function, *args, **kwargs))
        return await result if inspect.iscoroutine(result) else result


class StepCall(Deferred[Any]):
    __slots__ = ("_execution", "_values", "step")

    def __init__(self, step: Step, args: Any, kwargs: dict[str, Any], execution: Execution | None) -> None:
        self._values: dict[str, Any] | None = step.signature.bind(args, kwargs)
        self._execution = execution
        self.step = step
        self.used = False

    def issue(self, execution: Execution) -> PendingStep:
        self.used = True
        step, values, self._values = self.step, self._values, None
        if values is None:
            raise UsageError(f"this call of {step.name}() has already been awaited; call the step again to repeat it")
        arguments = Arguments(values, step.signature.defaults, step.receiver)
        fingerprint = arguments.fingerprint() if step.check_args else b""
        return execution.issue_step(step.name, fingerprint, step.signature.result, step, arguments)

    def __await__(self) -> Generator[Any, None, Any]:
        self.used = True
        execution = current_execution()
        if execution is None:
            raise UsageError(f"this call of {self.step.name}() belongs to a workflow, and only it can await it")
        return (execution.refuse() if execution.loop.closed else self.issue(execution).future).__await__()

    async def perform(self) -> Any:
        return await self

    def __del__(self) -> None:
        if not self.used and self._execution is not None and self._execution.live:
            warnings.warn(f"step {self.step.name}() was never awaited", RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<call of step {self.step.name}>"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def step_of(function: object) -> Step | None:
    """The definition behind a decorated function or method."""
    return getattr(function, "__kit_step__", None)


class _StepDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Callable[P, _Awaited[R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, _Awaited[R]]: ...


@overload
def step(function: Callable[P, Coroutine[Any, Any, R]], /) -> Callable[P, _Awaited[R]]: ...
@overload
def step(function: Callable[P, R], /) -> Callable[P, _Awaited[R]]: ...
@overload
def step(
    *,
    name: str | None = None,
    retry: Retry = None,
    no_retry: NoRetry = (),
    timeout: Duration | None = None,
    concurrency: int | None = None,
    check_args: bool = True,
) -> _StepDecorator: ...
def step(function: Any = None, /, **options: Any) -> Any:
    """Mark a function as one side effect, whose outcome is checkpointed. A plain `def` runs in a thread."""
    if function is None:
        return functools.partial(step, **options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(step(function.__func__, **options))
    definition = Step(function, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        if execution := current_execution():
            return StepCall(definition, args, kwargs, execution)
        coroutine: Any = definition.call_directly(args, kwargs)
        coroutine.__qualname__ = definition.name  # For the "never awaited" warning.
        return coroutine  # type: ignore[no-any-return]

    vars(call)["__kit_step__"] = definition
    return call
