"""The application that the command and the dashboard are tried on."""

import asyncio
from dataclasses import dataclass
from typing import Any

import kit

ODD_IDS = ["a/b", "..", "../../x", "a?b=c&d#e", "100%2F%", " two  words+", "zażółć 注文 🐝", "line\nbreak", "-rf"]
ACTIVE_TEXT = "[bold]x[/nope] :smile: \x1b[2J\x9b31m\x07\r\u202e <script>alert(1)</script>\"'><img src=x>"


@dataclass
class Review:
    approved: bool


@dataclass
class Gateway:
    up: bool = True


review = kit.Signal("review", Review)


@kit.step
async def charge(amount: int) -> str:
    if not kit.resource(Gateway).up:
        raise ConnectionError("the gateway is down")
    return f"charged {amount}"


@kit.step
async def refund(amount: int) -> None:
    pass


@kit.workflow
async def pay(amount: int) -> str:
    return await charge(amount)


@kit.workflow
async def pay_or_refund(amount: int) -> str:
    try:
        return await charge(amount)
    except ConnectionError:
        await refund(amount)
        raise


@kit.workflow
async def order(amount: int) -> bool:
    await pay(amount)
    return (await review.receive()).approved


@kit.workflow(name="order")
async def order_that_refunds_first(amount: int) -> bool:
    print("output of the user's code")
    await refund(amount)
    return await order(amount)


@kit.workflow
async def oversee() -> bool:
    return await order(1)


@kit.workflow
async def echo(value: Any) -> Any:
    return value


@kit.workflow
async def complain(text: str) -> None:
    raise ValueError(text)


workflows = [pay, pay_or_refund, order, oversee, echo, complain]


async def waits_for(engine, id, waiting_on):
    """Return once the run waits for this."""
    run = await engine.get(id)
    async with asyncio.timeout(30):
        while (await run.info()).waiting_on != waiting_on:
            await asyncio.sleep(0.01)
    return run


async def in_review(engine, id, amount=5):
    await engine.start(order(amount), id=id)
    return await waits_for(engine, id, "signal 'review'")


async def failed(engine, call, id):
    run = await engine.start(call, id=id)
    await asyncio.gather(run.result(), return_exceptions=True)
    assert (await run.info()).status == "failed"
    return run
