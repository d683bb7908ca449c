"""What follows when a workflow's code has ended: a close, a continuation or another attempt."""

import contextvars
from typing import Any

from ..._authoring.workflows import Workflow
from ..._model.effects import Invocation
from ..._model.errors import RunTimedOut
from ..._model.incidents import Incident
from ..._model.records import Ending, Message, Status
from ..._model.retry import Trial, Tries
from ..._model.values import failures
from ..._replay.execution import Execution
from ..._store.rows import RunRow
from ..._store.turns import Close, Renew
from ..base.telemetry import log_retry


def finale(
    execution: Execution, workflows: dict[str, Workflow[..., Any]], row: RunRow, deadline: int | None, now: int
) -> Close | Renew:
    ending, created, details = execution.ending, execution.created, row.details
    assert ending is not None and created is not None
    workflow = workflows[row.workflow]
    if execution.successor is not None:
        if deadline is None or deadline > now:
            successor = workflows.get(execution.successor.workflow, workflow)
            queue = None if successor is workflow else successor.queue
            return Renew(execution.successor, _unread(execution), deadline=deadline, queue=queue)
        ending = Ending(Status.TIMED_OUT)
    error = RunTimedOut(f"run {row.id!r} timed out") if ending.status is Status.TIMED_OUT else execution.error
    incident = None if error is None else execution.incident(error)
    if incident is not None and workflow.retry is not None and not details.cancelling:
        tries = Tries(details.attempt - 1, 0, details.waited, details.last_wait)
        elapsed = now - (details.first_attempt_at or details.started_at or now)
        try:
            trial = Trial(workflow.retry, tries, workflow.function, *workflow.arguments_of(created))
            again = contextvars.Context().run(trial.judge, None, error, elapsed)
        except BaseException as final:
            if final is not error:
                ending, incident = failures.failed(final), Incident(final, incident.context)
        else:
            log_retry(row, incident)
            invocation = Invocation(created.workflow, created.arguments, b"", created.positional)
            return Renew(invocation, _unread(execution), again.wait)
    return Close(ending, execution.failed_at, incident)


def _unread(execution: Execution) -> list[Message]:
    return [entry[0] for channel in execution.channels.values() for entry in channel.buffer]
