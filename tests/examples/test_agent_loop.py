from datetime import timedelta

import pytest
from agent_loop import (
    MOST_TURNS,
    WORKFLOWS,
    Decision,
    ScriptedModel,
    Token,
    ToolCall,
    agent,
    decision,
    output,
    pay_back,
    think,
)

from kit.testing import Sandbox, crash_everywhere

from .programs import EXAMPLES, python

REFUND = ToolCall("refund", '{"order": "A17", "amount": 40}')


class Calling:
    """A model that makes these calls, one a turn, and then repeats the last thing that it was told."""

    def __init__(self, *calls):
        self.calls = list(calls)

    async def respond(self, messages, tools):
        yield self.calls.pop(0) if self.calls else messages[-1].text


@pytest.mark.parametrize(("typed", "outcome"), [("y\n", '"refunded 40 for A17'), ("", "not approved")])
def test_the_program_asks_before_it_refunds(typed, outcome, tmp_path):
    printed = python(EXAMPLES / "agent_loop.py", cwd=tmp_path, input=typed)
    assert "It cost 40. \nAllow refund" in printed
    assert f"Answer: The outcome: {outcome}" in printed


async def test_an_approval_counts_for_one_proposal_and_silence_refuses():
    async with Sandbox(WORKFLOWS, resources=[Calling(REFUND, REFUND)]) as box:
        run = await box.start(agent("Refund it twice."))
        approval, began = Decision((await run.latest(output)).id, approved=True), box.now
        await run.send(decision, approval)
        await run.send(decision, approval)
        assert await box.finish(run) == "not approved"
        assert box.now - began == timedelta(days=3)
        assert box.calls(pay_back) == [{"order": "A17", "amount": 40}]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (ToolCall("guess", "{}"), "no tool 'guess'"),
        (ToolCall("price_of", '{"order": 17}'), "Expected `str`"),
        (ToolCall("price_of", '{"order": "B2"}'), "KeyError('B2')"),
    ],
)
async def test_the_model_is_told_of_its_mistakes(call, told):
    async with Sandbox(WORKFLOWS, resources=[Calling(call)]) as box:
        assert told in await box.run(agent("Try it."))


async def test_a_model_that_never_answers_is_stopped():
    async with Sandbox(WORKFLOWS, resources=[Calling(*[ToolCall("guess", "{}")] * 100)]) as box:
        with pytest.raises(RuntimeError, match="no answer"):
            await box.run(agent("Go on for ever."))
        assert len(box.calls(think)) == MOST_TURNS


async def test_a_crash_at_any_commit_refunds_once():
    async def scenario(box):
        run = await box.start(agent("Refund A17."))
        await run.send(decision, Decision((await run.latest(output)).id, approved=True))
        answer = await box.finish(run)
        text = "".join([entry.value.text async for entry in run.stream(output) if isinstance(entry.value, Token)])
        return answer, text.strip().endswith(answer), len(await box.engine.list(workflow="refund"))

    answer, streamed, refunds = (await crash_everywhere(scenario, WORKFLOWS, resources=[ScriptedModel()])).result
    assert "refunded 40 for A17" in answer
    assert (streamed, refunds) == (True, 1)
