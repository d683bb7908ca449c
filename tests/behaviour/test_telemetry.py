import logging

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import kit
from kit.testing import Sandbox

from ..support import HOUR
from .common import echo


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    return exporter


@pytest.fixture
def readings(monkeypatch):
    reader = InMemoryMetricReader()
    monkeypatch.setattr(metrics, "get_meter", MeterProvider([reader]).get_meter)

    def read():
        found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return {metric.name: metric.data.data_points for metric in found}

    return read


async def test_a_failure_that_nobody_awaits_is_logged_with_its_run(caplog):
    @kit.workflow
    async def failing() -> None:
        raise KeyError("lost")

    async with Sandbox([failing]) as box:
        await box.start(failing(), id="one")
    (record,) = caplog.records
    assert (record.levelno, record.run_id) == (logging.ERROR, "one")
    assert 'raise KeyError("lost")' in caplog.text
    assert isinstance(record.exc_info[1], KeyError)


async def test_spans_join_the_callers_trace_and_replay_repeats_none(spans):
    @kit.step(retry=2)
    async def flaky() -> None:
        if kit.current().attempt == 1:
            raise OSError

    @kit.workflow
    async def traced() -> None:
        await flaky()
        await kit.sleep(HOUR)
        await echo("x")

    async with Sandbox([traced, echo]) as box:
        with trace.get_tracer("app").start_as_current_span("request"):
            run = await box.start(traced())
        await box.advance(HOUR / 2)
        await box.crash()
        await box.finish(run)
    finished = spans.get_finished_spans()
    assert sorted((span.name, span.status.is_ok) for span in finished) == [
        ("request", True),
        ("run echo", True),
        ("run traced", True),
        ("start traced", True),
        ("step flaky", False),
        ("step flaky", True),
        ("step note", True),
    ]
    assert len({span.context.trace_id for span in finished}) == 1


async def test_metrics_count_outcomes_backlog_and_commits(readings, sqlite_path):
    async with kit.Engine(sqlite_path) as client:
        await client.start(echo("x"), queue="unserved")
    async with Sandbox([echo], database=sqlite_path) as box:
        await box.run(echo("x"))
    found = readings()
    assert [(it.attributes["kit.status"], it.value) for it in found["kit.runs.closed"]] == [("completed", 1)]
    assert found["kit.runs.backlog"][0].value == 1
    assert found["kit.commit.duration"][0].count >= 4


async def test_the_span_of_a_refused_start_shows_the_error(spans):
    async with kit.Engine(":memory:") as client:
        await client.start(echo("x"), id="taken")
        with pytest.raises(kit.RunExists):
            await client.start(echo("y"), id="taken")
    assert [span.status.description for span in spans.get_finished_spans()] == [None, "RunExists"]
