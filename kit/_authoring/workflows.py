"""`@kit.workflow`, and the `Call` that calling one returns."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Generic, NoReturn, ParamSpec, Protocol, TypeVar, overload

from .._model import limits
from .._model.effects import Invocation, KeyedMessage, StartChild, StartOptions
from .._model.errors import PayloadError, UsageError
from .._model.records import ClosePolicy, Created, Issued, derive
from .._model.retry import Retry, RetryPolicy
from .._model.signatures import Signature
from .._model.times import Duration, optional_span
from .._model.values.codec import Codec
from .._model.values.fingerprints import Arguments
from .._replay.calls import Pending
from .._replay.execution import Execution, current_execution
from .._replay.tasks import Deferred
from . import tools
from .context import durable, require_workflow

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Workflow(Generic[P, R_co]):
    """An `async def` that orchestrates. Calling it runs nothing, and returns a `Call`."""

    __name__: str

    def __init__(
        self,
        function: Callable[P, Coroutine[Any, Any, R_co]],
        name: str | None = None,
        timeout: Duration | None = None,
        retry: Retry = None,
        queue: str | None = None,
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise UsageError(f"@kit.workflow goes on an `async def` and takes options by keyword; got {function!r}")
        functools.update_wrapper(self, function)
        self.function = function
        self.original: Workflow[..., Any] = self
        """In a sandbox, the workflow that this one mocks."""
        self.name = limits.check_name("a workflow's name", name or function.__name__)
        self.signature = Signature(function, self.name)
        is_in_a_class = getattr(function, "__qualname__", "").split(".")[-2:-1] not in ([], ["<locals>"])
        if is_in_a_class and next(iter(self.signature.parameters), None) in ("self", "cls"):
            raise UsageError(
                f"the workflow {self.name} is a method, but a run cannot store its instance. Make it a function, "
                f"or leave the method unmarked and serve one instance's, as in kit.workflow(shop.{function.__name__})"
            )
        self.timeout = optional_span(timeout, "a workflow's timeout")
        self.retry = RetryPolicy.of_workflow(retry)
        self.queue = None if queue is None else limits.check_name("a queue's name", queue)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> "Call[R_co]":
        return self._call(self.signature.bind(args, kwargs), len(args))

    def schema(self) -> dict[str, Any]:
        """JSON Schema of the parameters and the result, as `{"input": ..., "output": ...}`."""
        return tools.schema(self.signature, inspect.getdoc(self.function))

    def from_json(self, arguments: Mapping[str, Any] | str | bytes) -> "Call[R_co]":
        """The call that this JSON object, parsed or not, describes. Raises `PayloadError` if it does not fit."""
        return self._call(self._decode(tools.json_arguments(arguments, self.name)), None)

    @property
    def result(self) -> Codec:
        return self.signature.result

    def begin(self, created: Created) -> Coroutine[Any, Any, R_co]:
        args, kwargs = self.arguments_of(created)
        return self.function(*args, **kwargs)

    def arguments_of(self, created: Created) -> tuple[Any, Any]:
        return self.signature.unbind(self._decode(created.arguments), created.positional)

    def stands_for(self, called: "Workflow[..., Any]") -> bool:
        """Whether running this runs the code that was `called`, which has the same name."""
        ours, theirs = self.original.function, called.original.function
        if ours == theirs:
            return True
        # A script that is also imported defines its workflows twice.
        ours, theirs = inspect.unwrap(ours), inspect.unwrap(theirs)
        modules = {ours.__module__, theirs.__module__}
        return "__main__" in modules and len(modules) == 2 and _place_of(ours) == _place_of(theirs)

    def _call(self, values: dict[str, Any], positional: int | None) -> "Call[R_co]":
        codecs = self.signature.arguments
        encoded, decoded = {}, {}
        for name, value in values.items():
            encoded[name], decoded[name] = codecs[name].round_trip(value)
        # Of the decoded values, so that an int given for a float is the same call as that float.
        arguments = Arguments(decoded, self.signature.defaults)
        fingerprint = arguments.fingerprint()
        if arguments.has_opaque:  # Two different calls must never pass for the same.
            fingerprint = Arguments(encoded, {}).fingerprint()
        return Call(self, Invocation(self.name, encoded, fingerprint, positional))

    def _decode(self, arguments: dict[str, bytes]) -> dict[str, Any]:
        codecs = self.signature.arguments
        if not arguments.keys() <= codecs.keys():
            unknown = min(arguments.keys() - codecs.keys())
            raise PayloadError(f"{self.name}() has no parameter {unknown!r}; it takes {list(codecs)}")
        if missing := self.signature.missing(arguments):
            raise PayloadError(f"{self.name}() needs the argument {missing[0]!r}")
        return {name: codecs[name].decode(payload) for name, payload in arguments.items()}

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"


def _place_of(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return function if code is None else (os.path.abspath(code.co_filename), code.co_firstlineno)


class Call(Deferred[R_co]):
    """A workflow with its arguments. Start it, or await it in a workflow to run it as a child."""

    def __init__(self, workflow: Workflow[..., R_co], invocation: Invocation) -> None:
        self.workflow = workflow
        self.invocation = invocation
        self._execution = current_execution()
        self.used = False

    def with_defaults(self, options: StartOptions) -> StartOptions:
        options.queue = options.queue or self.workflow.queue
        return options

    def issue(
        self,
        execution: Execution,
        run_id: str | None = None,
        options: StartOptions | None = None,
        policy: ClosePolicy | None = None,
        keyed: KeyedMessage | None = None,
    ) -> Pending:
        """Start it as a child: an awaited one, or with a `policy` one that has a handle."""
        self.used = True
        branch, call = execution.next_call()
        seed = derive(execution.seed, f"child/{call}")
        name = self.workflow.name
        run_id = run_id or default_id(name, seed)
        issued = Issued(call, "start" if policy else "child", name, self.invocation.fingerprint, run_id)
        options = self.with_defaults(options or StartOptions())
        effect = StartChild(
            call, run_id, seed, self.invocation, options, policy or "terminate", bool(policy), keyed, self.workflow
        )
        return execution.issue(branch, issued, effect, self.workflow.result, stoppable=not policy)

    async def perform(self) -> R_co:
        execution = await durable(f"awaiting {self.workflow.name}(...)", "pass it to engine.run()")
        return await self.issue(execution).future  # type: ignore[no-any-return]

    def __del__(self) -> None:
        if not self.used and (self._execution is None or self._execution.live):
            message = f"{self.workflow.name}(...) was never awaited or started; pass it to engine.start()"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<call of workflow {self.workflow.name}>"


def default_id(workflow: str, seed: str) -> str:
    return f"{workflow[:100]}-{seed[:20]}"


def take_call(call: object, by: str) -> Call[Any]:
    """Check that `call` is one, and count it as used."""
    if isinstance(call, Call):
        call.used = True
        return call
    if isinstance(call, Workflow):
        raise UsageError(f"{by} takes a call, not the workflow itself; write {call.__name__}(...)")
    if isinstance(call, Coroutine):
        call.close()
    raise UsageError(f"{by} takes a call of a @kit.workflow, not {call!r}")


def continue_as_new(call: Call[Any]) -> NoReturn:
    """Unwind the workflow, then restart the run as `call` with a fresh history."""
    call = take_call(call, "kit.continue_as_new()")
    raise require_workflow("kit.continue_as_new()").continue_as(call.invocation, call.workflow)


class _WorkflowDecorator(Protocol):
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, R]], /) -> Workflow[P, R]: ...
@overload
def workflow(
    *, name: str | None = None, timeout: Duration | None = None, retry: Retry = None, queue: str | None = None
) -> _WorkflowDecorator: ...
def workflow(function: Any = None, /, **options: Any) -> Any:
    """Mark an `async def` as a workflow, whose awaits survive a crash."""
    return functools.partial(workflow, **options) if function is None else Workflow(function, **options)
