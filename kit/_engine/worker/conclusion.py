"""What follows when a workflow's code has ended: a close, a continuation or another attempt."""

import contextvars

from ..._model.effects import Invocation
from ..._model.errors import RunTimedOut, UsageError
from ..._model.incidents import Incident
from ..._model.records import Ending, Message, Status
from ..._model.retry import Trial, Tries
from ..._model.values import failures
from ..._replay.execution import Execution
from ..._replay.state import Blocked
from ..._store.rows import RunRow
from ..._store.turns import Close, Renew
from ..base.settings import Settings


def conclusion(
    execution: Execution, settings: Settings, row: RunRow, deadline: int | None, now: int
) -> tuple[Close | Renew, Incident | None]:
    """What to commit, and the failure to log if there is to be another attempt."""
    ending, created, details, workflows = execution.ending, execution.created, row.details, settings.workflows
    assert ending is not None and created is not None
    workflow = workflows[row.workflow]
    if execution.successor is not None:
        if deadline is None or deadline > now:
            try:
                settings.check_no_namesake(execution.successor_program)
            except UsageError as namesake:
                raise Blocked(f"it cannot continue as new: {namesake}") from None
            successor = workflows.get(execution.successor.workflow, workflow)
            queue = None if successor is workflow else successor.queue
            return Renew(execution.successor, _unread(execution), deadline=deadline, queue=queue), None
        ending = Ending(Status.TIMED_OUT)
    error = RunTimedOut(f"run {row.id!r} timed out") if ending.status is Status.TIMED_OUT else execution.error
    incident = None if error is None else execution.incident(error)
    if incident is not None and workflow.retry is not None and not details.cancelling:
        tries = Tries(details.attempt - 1, 0, details.waited, details.last_wait)
        elapsed = now - (details.first_attempt_at or details.started_at or now)
        trace = incident.error.__traceback__
        try:
            trial = Trial(workflow.retry, tries, workflow.function, *workflow.arguments_of(created))
            again = contextvars.Context().run(trial.judge, None, error, elapsed)
        except BaseException as final:
            if final is not error:
                ending = failures.failed(final)
            # These frames lead to the commit that will hold the incident, and that cycle would never be collected.
            incident = Incident(final.with_traceback(trace), incident.context)
        else:
            invocation = Invocation(created.workflow, created.arguments, b"", created.positional)
            return Renew(invocation, _unread(execution), again.wait), incident
    return Close(ending, execution.failed_at, incident), None


def _unread(execution: Execution) -> list[Message]:
    return [entry[0] for channel in execution.channels.values() for entry in channel.buffer]
