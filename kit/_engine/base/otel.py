"""Spans and metrics. Both come from commits and from attempts, which replay never repeats."""

from contextlib import AbstractContextManager, suppress

from opentelemetry import context, metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..._model.records import Status
from ..._store.rows import RunRow
from ..._store.transaction import Changes
from .telemetry import Telemetry

_propagator = TraceContextTextMapPropagator()


class _Current:
    """Not `start_as_current_span`, whose generator assigns to the exception, which a frozen one refuses."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.detach(self._token)
        if isinstance(error, Exception) and self._span.is_recording():
            self._span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            with suppress(Exception):  # Its __str__ may fail, and the step's outcome must not change for that.
                self._span.record_exception(error)
        self._span.end()


class OpenTelemetry(Telemetry):
    wants_backlog = True

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("kit")
        meter = metrics.get_meter("kit")
        self._closed = meter.create_counter("kit.runs.closed", "{run}", "Runs that closed, by status")
        self._blocked = meter.create_counter("kit.runs.blocked", "{run}", "Runs that became blocked")
        self._backlog = meter.create_gauge("kit.runs.backlog", "{run}", "Runs that have not left their queue")
        self._commits = meter.create_histogram(
            "kit.commit.duration",
            "s",
            "Time from the start of a transaction until it is durable",
            explicit_bucket_boundaries_advisory=[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5],
        )

    def starting(self, workflow: str, run_id: str, carrier: dict[str, str]) -> AbstractContextManager[object]:
        attributes = {"kit.run.id": run_id, "kit.workflow": workflow}
        span = self._tracer.start_span(f"start {workflow}", kind=trace.SpanKind.PRODUCER, attributes=attributes)
        _propagator.inject(carrier, trace.set_span_in_context(span))
        return _Current(span)

    def step(self, row: RunRow, name: str, attempt: int) -> AbstractContextManager[object]:
        attributes: dict[str, str | int] = {**_attributes(row), "kit.step": name, "kit.attempt": attempt}
        return _Current(self._tracer.start_span(f"step {name}", _context(row), attributes=attributes))

    def committed(self, changes: Changes, seconds: float) -> None:
        self._commits.record(seconds)
        for row in changes.blocked:
            self._blocked.add(1, {"kit.workflow": row.workflow})
        for run_id, ending in changes.endings.items():
            row = changes.rows[run_id]
            self._closed.add(1, {"kit.workflow": row.workflow, "kit.status": ending.status.value})
            # A span cannot outlive its process, so the run's is made whole at the close.
            span = self._tracer.start_span(
                f"run {row.workflow}",
                _context(row),
                trace.SpanKind.CONSUMER,
                _attributes(row) | {"kit.status": ending.status.value},
                start_time=row.created_at * 1000,
            )
            if ending.status in (Status.FAILED, Status.TIMED_OUT):
                span.set_status(trace.StatusCode.ERROR, row.details.error)
            span.end(changes.now * 1000)

    def backlog(self, pending: int) -> None:
        self._backlog.set(pending)


def _context(row: RunRow) -> Context:
    return _propagator.extract(row.details.trace, Context())


def _attributes(row: RunRow) -> dict[str, str | int]:
    return {"kit.run.id": row.id, "kit.workflow": row.workflow}
