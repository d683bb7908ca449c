"""What the engine reports. Logging is always on; OpenTelemetry joins in if the application has imported it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context

from ..._model.incidents import Incident
from ..._model.records import Status
from ..._model.values import failures
from ..._store.rows import RunRow
from ..._store.transaction import Changes

log = logging.getLogger("kit")
_NOTHING = nullcontext()


class Telemetry:
    wants_backlog = False

    def starting(self, workflow: str, run_id: str, carrier: dict[str, str]) -> AbstractContextManager[object]:
        """Fills `carrier` with the trace context to store with the new run."""
        return _NOTHING

    def step(self, row: RunRow, name: str, attempt: int) -> AbstractContextManager[object]:
        return _NOTHING

    def committed(self, changes: Changes, seconds: float) -> None:
        pass

    def backlog(self, pending: int) -> None:
        pass


def log_outcomes(changes: Changes, is_awaited: Callable[[str], bool]) -> None:
    for row in changes.blocked:
        _log(logging.ERROR, row, None, "is blocked: %s", row.details.error)
    for run_id, ending in changes.endings.items():
        row = changes.rows[run_id]
        if ending.status is Status.FAILED or ending.status is Status.TIMED_OUT:
            level = logging.INFO if is_awaited(run_id) else logging.WARNING if row.parent else logging.ERROR
            incident = changes.incidents.get(run_id) or Incident(failures.error_of(ending, run_id), Context())
            _log(level, row, incident, "%s%s", ending.status, f": {row.details.error}" if ending.failure else "")
        elif log.isEnabledFor(logging.DEBUG):
            _log(logging.DEBUG, row, None, "%s", ending.status)


def warn(row: RunRow, news: str, incident: Incident | None) -> None:
    _log(logging.WARNING, row, incident, "%s", news)


def _log(level: int, row: RunRow, incident: Incident | None, news: str, *values: object) -> None:
    """Each record gets a context of its own, where an error tracker finds no other run's user or breadcrumbs."""
    if log.isEnabledFor(level):
        error, context = (incident.error, incident.context.copy()) if incident else (None, Context())
        message = f"run %r of %s {news}"
        context.run(log.log, level, message, row.id, row.workflow, *values, exc_info=error, extra={"run_id": row.id})
