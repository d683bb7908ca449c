"""kit beside the packages that applications have."""

import asyncio
import logging

import agents
import pydantic_ai
import pytest
import sentry_sdk
from langchain_core.tools import tool
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai.models.test import TestModel as ScriptedModel
from sentry_sdk.integrations.asyncio import AsyncioIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

import kit
from kit.testing import Sandbox

agents.set_tracing_disabled(True)


@kit.step
async def answer(question: str = "") -> int:
    """The answer."""
    return 42


class CallsTheTool(agents.Model):
    async def get_response(self, system_instructions, input, *_, **__):
        said = [
            ResponseOutputText(type="output_text", text=it["output"], annotations=[]) for it in input if "output" in it
        ]
        reply = ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=said)
        call = ResponseFunctionToolCall(type="function_call", call_id="c", name="answer", arguments="{}")
        return agents.ModelResponse([reply if said else call], agents.Usage(), None)

    def stream_response(self, *_, **__): ...


async def openai_agent():
    agent = agents.Agent(name="a", model=CallsTheTool(), tools=[agents.function_tool(answer)])
    return (await agents.Runner.run(agent, "go")).final_output


async def pydantic_agent():
    return (await pydantic_ai.Agent(ScriptedModel(), tools=[answer]).run("go")).output


async def langchain_tool():
    return await tool(answer).ainvoke({})


async def span_decorator():
    return await TracerProvider().get_tracer("app").start_as_current_span("span")(answer)()


async def sentry_decorator():
    return await sentry_sdk.trace(answer)()


@pytest.mark.parametrize("user", [openai_agent, pydantic_agent, langchain_tool, span_decorator, sentry_decorator])
async def test_a_step_under_a_librarys_decorator_runs_and_is_checkpointed(user):
    assert "42" in str(await user())
    async with Sandbox([flow := kit.workflow(user)]) as box:
        assert "42" in str(await box.run(flow()))
        assert len(box.calls(answer)) == 1


async def test_sentry_gets_each_failure_with_its_own_user_and_frames():
    events, both_began = [], asyncio.Barrier(2)

    class Collecting(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    @kit.step
    async def sync(tenant: str) -> None:
        sentry_sdk.set_user({"id": tenant})
        sentry_sdk.add_breadcrumb(message=tenant)
        await both_began.wait()
        raise ValueError(tenant)

    @kit.workflow
    async def job(tenant: str) -> None:
        await sync(tenant)

    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    integrations = [AsyncioIntegration(), LoggingIntegration(level=logging.WARNING, event_level=logging.ERROR)]
    sentry_sdk.init(
        "http://key@127.0.0.1/1", transport=Collecting, integrations=integrations, default_integrations=False
    )
    try:
        sentry_sdk.set_user({"id": "the opener"})
        async with Sandbox([job]) as box:
            await box.start(job("a"), wait_for_steps=False)
            await box.start(job("b"))
    finally:
        sentry_sdk.get_global_scope().set_client(None)
        loop.set_task_factory(factory)
    assert sorted(event["user"]["id"] for event in events) == ["a", "b"]
    for event in events:
        step, workflow = event["exception"]["values"]
        assert {it["message"] for it in event["breadcrumbs"]["values"]} == {event["user"]["id"], step["value"]}
        assert step["value"] == event["user"]["id"]
        assert [it["stacktrace"]["frames"][-1]["function"] for it in (step, workflow)] == ["sync", "job"]
