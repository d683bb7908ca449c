"""What the outcome of a workflow's main task means for its run."""

from typing import Any

from .._model.records import Ending, Status
from .._model.values import failures
from . import hooks, stacks
from .loop import foreign_future
from .state import RunState
from .tasks import Task
from .unwinding import only_unwinding


def conclude(run: RunState, main: Task[Any]) -> Ending:
    cancelled = run.cancelled
    try:
        value = main.result()
        if run.successor is None and not (cancelled and cancelled.timed_out):
            return Ending(Status.COMPLETED, run.program.result.encode(value))
    except BaseException as error:
        if not (only_unwinding(error) and (cancelled or run.successor)):
            return _fail(run, error)
    if cancelled is None:
        return Ending(Status.PENDING)
    run.successor = None
    return Ending(Status.TIMED_OUT if cancelled.timed_out else Status.CANCELLED)


def _fail(run: RunState, error: BaseException) -> Ending:
    run.successor = None
    run.failed_at = _origin(run, error, set()) or run.seq
    if hooks.is_foreign_future_error(error):
        cause, error = error, foreign_future(stacks.raising_line(error))
        error.__cause__ = cause
    run.error = error
    return failures.failed(error)


def _origin(run: RunState, error: BaseException | None, seen: set[int]) -> int | None:
    if error is None or id(error) in seen:
        return None
    seen.add(id(error))
    if id(error) in run.blamed:
        return run.blamed[id(error)][1]
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__, error.__context__)
    return min(filter(None, (_origin(run, cause, seen) for cause in causes)), default=None)
