"""A tool-calling agent with streamed tokens and a human approval. Run it with `python examples/agent_loop.py`.

With a path in place of `":memory:"`, a restart repeats no finished model call or tool, and the wait for approval
needs no process to be up. The model is a resource: pass `main` anything that has `Model`'s one method.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, Protocol
from uuid import UUID

import kit

MOST_TURNS = 20
PRICES = {"A17": 40}


@dataclass
class ToolCall:
    name: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: list[ToolCall] = field(default_factory=list)


class Model(Protocol):
    def respond(self, messages: list[Message], tools: dict[str, Any]) -> AsyncIterator[str | ToolCall]:
        """Stream tokens and tool calls. `tools` holds the JSON Schema of each tool's arguments."""


class ScriptedModel:
    async def respond(self, messages: list[Message], tools: dict[str, Any]) -> AsyncIterator[str | ToolCall]:
        last = messages[-1].text
        match sum(message.role == "assistant" for message in messages):
            case 0:
                text, calls = "I will look up the order.", [ToolCall("price_of", '{"order": "A17"}')]
            case 1:
                text, calls = f"It cost {last}.", [ToolCall("refund", f'{{"order": "A17", "amount": {last}}}')]
            case _:
                text, calls = f"The outcome: {last}.", []
        for word in text.split():
            yield f"{word} "
        for call in calls:
            yield call


@dataclass
class Token:
    text: str


@dataclass
class Proposal:
    id: UUID
    call: ToolCall


@dataclass
class Decision:
    proposal: UUID
    approved: bool


output = kit.Feed("output", Token | Proposal)
decision = kit.Signal("decision", Decision)


@kit.step(retry=4, timeout=120, check_args=False)  # Unchecked, so that editing a tool's description blocks no run.
async def think(messages: list[Message], tools: dict[str, Any]) -> Message:
    reply = Message("assistant", "")
    async for part in kit.resource(Model).respond(messages, tools):
        if isinstance(part, ToolCall):
            reply.calls.append(part)
        else:
            reply.text += part
            output.publish(Token(part))  # Live, and no part of the history. A retry publishes its tokens anew.
    return reply


@kit.step
async def read_price(order: str) -> int:
    return PRICES[order]


@kit.step(retry=5)
async def pay_back(order: str, amount: int) -> str:
    return f"refunded {amount} for {order}, reference {kit.current().idempotency_key[:8]}"


@kit.workflow
async def price_of(order: str) -> int:
    """Look up what an order cost."""
    return await read_price(order)


@kit.workflow
async def refund(order: str, amount: int) -> str:
    """Pay an amount back to the customer of an order."""
    return await pay_back(order, amount)


TOOLS: dict[str, kit.Workflow[..., Any]] = {"price_of": price_of, "refund": refund}
NEEDS_APPROVAL = {"refund"}


async def is_approved(call: ToolCall) -> bool:
    proposal = Proposal(kit.uuid(), call)
    output.publish(proposal)
    try:
        async with asyncio.timeout(timedelta(days=3).total_seconds()):
            # A late or repeated answer to an earlier proposal must not approve this one.
            while (answer := await decision.receive()).proposal != proposal.id:
                pass
    except TimeoutError:
        return False
    return answer.approved


async def use_tool(call: ToolCall) -> str:
    """A mistake of the model's, or a tool's failure, goes back to the model as text."""
    if call.name not in TOOLS:
        return f"error: there is no tool {call.name!r}"
    if call.name in NEEDS_APPROVAL and not await is_approved(call):
        return "not approved"
    try:
        return json.dumps(await TOOLS[call.name].from_json(call.arguments))
    except Exception as error:
        return f"error: {error!r}"


@kit.workflow
async def agent(task: str) -> str:
    tools = {name: tool.schema()["input"] for name, tool in TOOLS.items()}
    messages = [Message("user", task)]
    for _ in range(MOST_TURNS):
        reply = await think(messages, tools)
        if not reply.calls:
            return reply.text.strip()
        messages += [reply, *[Message("tool", await use_tool(call)) for call in reply.calls]]
    raise RuntimeError(f"the model gave no answer in {MOST_TURNS} turns")


WORKFLOWS = [agent, *TOOLS.values()]


async def main(model: Model) -> None:
    async with kit.Engine(":memory:", WORKFLOWS, resources=[model]) as engine:
        run = await engine.start(agent("Order A17 arrived broken. Please refund it."))
        async for entry in run.stream(output):
            match entry.value:
                case Token(text):
                    print(text, end="", flush=True)
                case Proposal(id, call):
                    print(f"\nAllow {call.name} with {call.arguments!r}? [y/N] ", end="", flush=True)
                    answer = await asyncio.to_thread(sys.stdin.readline)
                    await run.send(decision, Decision(id, approved=answer.strip() == "y"))
        print(f"\nAnswer: {await run.result()}")


if __name__ == "__main__":
    asyncio.run(main(ScriptedModel()))
