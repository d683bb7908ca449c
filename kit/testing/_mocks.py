"""Putting mocks in the place of steps and child workflows."""

import inspect
from collections.abc import Callable
from typing import Any

from .._authoring.steps import Step, StepCall, step_of
from .._authoring.workflows import Workflow
from .._model.errors import UsageError
from .._model.signatures import is_async
from .._model.values.copies import Given
from .._replay.execution import current_execution


def definition_of(target: object) -> Step | Workflow[..., Any]:
    if isinstance(target, Workflow):
        return target
    if (step := step_of(target)) is None:
        raise UsageError(f"{target!r} is neither a @kit.step nor a @kit.workflow")
    return step


def as_step(workflow: Workflow[..., Any]) -> tuple[Workflow[..., Any], Step]:
    """A workflow of the same name and types whose body is one step, which a mock can then replace."""
    step = Step(workflow.function, workflow.name)
    step.signature, step.by_name = workflow.signature, workflow.signature.bind

    async def body(*args: Any, **kwargs: Any) -> Any:
        return await StepCall(step, Given(args, kwargs), current_execution())

    stand_in: Workflow[..., Any] = Workflow(body, workflow.name, queue=workflow.queue)
    stand_in.signature, stand_in.timeout, stand_in.retry = (workflow.signature, workflow.timeout, workflow.retry)
    stand_in.original = workflow
    return stand_in, step


def adapted(step: Step, mock: object) -> Callable[..., Any]:
    """Call the mock by position where it can, so that its parameters need not have the step's names."""
    if not callable(mock):
        raise UsageError(f"the mock of {step.name} must be a function; for a fixed result use lambda *_: {mock!r}")

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = step.by_name(args, kwargs)
        if "*" in arguments:  # The step's decorators add arguments or take some, so they have no names.
            return mock(*args, **kwargs)
        given = step.signature.by_position(arguments)
        bound = step.signature.by_position(step.signature.defaults | arguments)
        # A method's mock may leave out `self`, and any mock may leave out what has a default.
        forms = [given, bound] + [(form[0][1:], form[1]) for form in (given, bound) if step.receiver]
        forms.append(((), {name: value for name, value in arguments.items() if name != step.receiver}))
        positional, named = next((form for form in forms if _accepts(mock, *form)), given)
        return mock(*positional, **named)

    # A plain mock of an async step does no blocking work, so it gets no thread and keeps its order.
    async def call_inline(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        return await result if inspect.iscoroutine(result) else result

    return call_inline if step.is_async or is_async(mock) else call


def _accepts(mock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(mock).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
