"""What the engine reports. Logging is always on; OpenTelemetry joins in if the application has imported it."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from .._model.records import Status
from .._store.rows import RunRow
from .._store.transaction import Changes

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


def choose_telemetry() -> Telemetry:
    # An application that has not imported OpenTelemetry has no use for it, and need not pay for the import.
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return Telemetry()
    from .otel import OpenTelemetry

    return OpenTelemetry()


def log_outcomes(changes: Changes, is_awaited: Callable[[str], bool]) -> None:
    for row in changes.blocked:
        log.error("run %r of %s is blocked: %s", row.id, row.workflow, row.details.error, extra={"run_id": row.id})
    for run_id, ending in changes.endings.items():
        row = changes.rows[run_id]
        level = logging.DEBUG
        if ending.status is Status.FAILED or ending.status is Status.TIMED_OUT:
            level = logging.INFO if is_awaited(run_id) else logging.WARNING if row.parent else logging.ERROR
        if log.isEnabledFor(level):
            detail = f"\n{ending.failure.traceback.rstrip()}" if ending.failure else ""
            log.log(level, "run %r of %s %s%s", run_id, row.workflow, ending.status, detail, extra={"run_id": run_id})
