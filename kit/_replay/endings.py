"""What the outcome of a workflow's main task means for its run."""

from typing import TYPE_CHECKING, Any

from .._model.records import Ending, Status
from .._model.values import failures
from . import hooks, stacks
from .loop import foreign_future
from .tasks import Task
from .unwinding import only_unwinding

if TYPE_CHECKING:
    from .execution import Execution


def conclude(execution: "Execution", main: Task[Any]) -> Ending:
    cancelled = execution.cancelled
    try:
        value = main.result()
        if execution.successor is None and not (cancelled and cancelled.timed_out):
            return Ending(Status.COMPLETED, execution.program.result.encode(value))
    except BaseException as error:
        if not (only_unwinding(error) and (cancelled or execution.successor)):
            return _fail(execution, error)
    if cancelled is None:
        return Ending(Status.PENDING)
    execution.successor = None
    return Ending(Status.TIMED_OUT if cancelled.timed_out else Status.CANCELLED)


def _fail(execution: "Execution", error: BaseException) -> Ending:
    execution.successor = None
    execution.failed_at = _origin(execution, error, set()) or execution.seq
    if hooks.is_foreign_future_error(error):
        cause, error = error, foreign_future(stacks.raising_line(error))
        error.__cause__ = cause
    execution.error = error
    return failures.failed(error)


def _origin(execution: "Execution", error: BaseException | None, seen: set[int]) -> int | None:
    if error is None or id(error) in seen:
        return None
    seen.add(id(error))
    if id(error) in execution.blamed:
        return execution.blamed[id(error)][1]
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__, error.__context__)
    return min(filter(None, (_origin(execution, cause, seen) for cause in causes)), default=None)
