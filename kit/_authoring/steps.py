"""`@kit.step`."""

import functools
import inspect
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from operator import attrgetter
from types import CoroutineType, FunctionType, MethodType
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload

import anyio

from .._model import limits
from .._model.errors import UsageError
from .._model.retry import NoRetry, Retry, RetryPolicy
from .._model.signatures import Signature, is_async, is_decorated
from .._model.times import Duration, optional_span
from .._model.values.copies import Given
from .._model.values.fingerprints import Arguments
from .._replay.calls import PendingStep
from .._replay.execution import Execution, current_execution
from .._replay.tasks import Deferred
from .step_scope import inner_call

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
        self.name = limits.check_name("a step's name", name or _name_of(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"step {self.name} is a generator; return a list, or publish to a kit.Feed")
        limits.check_count("concurrency", concurrency)
        self.signature = Signature(function, self.name)
        self.is_async = is_async(function)
        self.retry = RetryPolicy.of_step(retry, no_retry)
        self.timeout = optional_span(timeout, "a step's timeout")
        self.concurrency = concurrency
        self.check_args = check_args
        first = next(iter(self.signature.parameters), None)
        self.by_name = self._by_name_or_position if is_decorated(function) else self.signature.bind
        """Gives the arguments of a call for its fingerprint. The function always gets them as they were given."""
        self.receiver = first if first in ("self", "cls") else None
        self.bound_to = (function.__self__,) if type(function) is MethodType else ()
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]
        self.identity = getattr(function, "__module__", None), getattr(function, "__qualname__", None), self.name
        """The same for each of the steps that one `def` makes, if it is in a function that is called again."""

    def _by_name_or_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        with suppress(TypeError):
            return self.signature.bind(args, kwargs)
        if self.receiver and args:
            return {self.receiver: args[0], "*": args[1:], **kwargs}
        return {"*": args, **kwargs}

    async def call_directly(self, given: Given) -> Any:
        if current_execution() is not None:  # The coroutine was made outside the workflow that awaits it.
            return await StepCall(self, given, None)
        with inner_call(self.name, given):
            if self.is_async:
                return await given.call(self.function)
            result = await anyio.to_thread.run_sync(given.call, self.function)
            return await result if inspect.isawaitable(result) else result


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class StepCall(Deferred[Any]):
    __slots__ = ("_execution", "_given", "_named", "step")

    def __init__(self, step: Step, given: Given, execution: Execution | None) -> None:
        self._named = step.by_name(given.args, given.kwargs)
        self._given: Given | None = given
        self._execution = execution
        self.step = step
        self.used = False

    def issue(self, execution: Execution) -> PendingStep:
        self.used = True
        step, given = self.step, self._given
        if given is None:
            raise UsageError(f"this call of {step.name}() has already been awaited; call the step again to repeat it")
        named, self._given = self._named, None
        del self._named
        fingerprint = Arguments(named, step.signature.defaults, step.receiver).fingerprint() if step.check_args else b""
        return execution.issue_step(step.name, fingerprint, step.signature.result, step, given)

    def __await__(self) -> Generator[Any, None, Any]:
        if self._coroutine is not None and self._given is not None:  # It was inspected, which made its coroutine.
            return self._coroutine.__await__()
        return self._future().__await__()

    async def perform(self) -> Any:
        return await self._future()

    def _future(self) -> Awaitable[Any]:
        self.used = True
        execution = current_execution()
        if execution is None:
            raise UsageError(f"this call of {self.step.name}() belongs to a workflow, and only it can await it")
        return execution.refuse() if execution.loop.closed else self.issue(execution).future

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return CoroutineType  # Libraries ask `inspect.iscoroutine` whether to await what a function returned.

    # What `inspect` reads of a coroutine. A `__getattr__` would slow every other attribute.
    cr_await, cr_code, cr_frame, cr_running, cr_suspended = (
        property(attrgetter(f"_inspected.cr_{name}")) for name in ("await", "code", "frame", "running", "suspended")
    )
    _inspected = property(Deferred.coroutine)
    __name__ = property(attrgetter("step.name"))

    def __del__(self) -> None:
        if not self.used and self._execution is not None and self._execution.live:
            warnings.warn(f"step {self.step.name}() was never awaited", RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<call of step {self.step.name}>"


async def _any_async_def(*args: Any, **kwargs: Any) -> None: ...


class StepFunction:
    """What `@kit.step` returns. To `inspect`, and so to other decorators, it is an `async def`.

    It cannot be one, because a call in a workflow has to return a `StepCall`, which replays as no coroutine would.
    """

    __code__ = _any_async_def.__code__
    __defaults__ = __kwdefaults__ = None

    __slots__ = ("__dict__", "__weakref__", "_as_method", "_called_as")  # `functools.wraps` does not copy slots.

    def __init__(self, step: Step, is_method: bool = False) -> None:
        self.__name__ = self.__qualname__ = step.name
        functools.update_wrapper(self, step.function)
        self.__kit_step__ = step  # `functools.wraps` copies this to any decorator above, where mocks can find it.
        self._called_as = step, is_method
        self._as_method: StepFunction | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        step, is_method = self._called_as
        given = Given(
            args, kwargs, args[:1] + step.bound_to if is_method or step.receiver else step.bound_to, is_method
        )
        if execution := current_execution():
            return StepCall(step, given, execution)
        coroutine: Any = step.call_directly(given)
        coroutine.__qualname__ = self.__qualname__  # For the "never awaited" warning.
        return coroutine  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._as_method is None:
            self._as_method = StepFunction(self.__kit_step__, is_method=True)
            self._as_method.__dict__ = self.__dict__
        return MethodType(self._as_method, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return FunctionType  # pydantic's `validate_call` and `mock.patch(autospec=True)` ask `inspect.isfunction`.

    def __getattr__(self, name: str) -> Any:
        """The function's own attributes, such as `__globals__` or the `cache_clear` of `functools.cache`."""
        return getattr(self.__kit_step__.function, name)

    def __reduce__(self) -> str:
        return self.__qualname__  # Like any function, it is pickled by name and never copied.

    def __repr__(self) -> str:
        return f"<step {self.__qualname__}>"


def step_of(function: object) -> Step | None:
    """The definition behind a decorated function or method."""
    found = getattr(function, "__kit_step__", None)
    return found if isinstance(found, Step) else None


def has_true_signature(function: Any) -> bool:
    """Whether it takes just the arguments that `inspect.signature` shows."""
    function = getattr(function, "__func__", function)
    return not is_decorated(function.__wrapped__ if type(function) is StepFunction else function)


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
    return StepFunction(Step(function, **options))
