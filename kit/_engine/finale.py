"""What follows when a workflow's code has ended: a close, a continuation or another attempt."""

from typing import Any

from .._authoring.workflows import Workflow
from .._model.effects import Invocation
from .._model.errors import RunTimedOut
from .._model.records import Ending, Message, Status
from .._model.values import failures
from .._replay.execution import Execution
from .._store.rows import RunRow
from .._store.turns import Close, Renew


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
    if error is not None and workflow.retry is not None and not details.cancelling:
        first_began = details.first_attempt_at or details.started_at or now
        try:
            retry_at = workflow.retry.next_attempt_at(error, details.attempt, first_began, now)
        except Exception as broken_policy:
            return Close(failures.failed(broken_policy), execution.failed_at)
        if retry_at is not None:
            return Renew(Invocation(created.workflow, created.arguments, b""), _unread(execution), retry_at)
    return Close(ending, execution.failed_at)


def _unread(execution: Execution) -> list[Message]:
    return [entry[0] for channel in execution.channels.values() for entry in channel.buffer]
