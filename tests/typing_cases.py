"""Checked by test_typing.py, and never run. Each `type: ignore` marks an error that must be reported."""

# mypy: enable-error-code="unused-awaitable"

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, Protocol, assert_never, assert_type

import kit
from kit.testing import Sandbox, crash_everywhere


@dataclass
class Review:
    approved: bool


class Mailer(Protocol):
    def send(self, text: str) -> None: ...


go = kit.Signal("go")
review = kit.Signal("review", Review)
choice: kit.Signal[Literal["a", "b"]] = kit.Signal("choice", Literal["a", "b"])
maybe = kit.Signal("maybe", int | None)
progress = kit.Feed("progress", list[int])
price = kit.Request("price", str, float)
ping = kit.Request("ping", None, str)


@kit.step
async def fetch(url: str) -> bytes:
    assert_type(kit.resource(Mailer), Mailer)
    assert_type(kit.current().attempt, int)
    return b""


@kit.step(retry=3, timeout=timedelta(minutes=1))
def count(data: bytes, *, strict: bool = False) -> int:
    return 0


class Shop:
    @kit.step(no_retry=[KeyError])
    async def refund(self, order: int) -> str:
        return ""


@kit.workflow
async def child(topic: str) -> Review:
    return Review(True)


@kit.workflow(timeout=60)
async def steps(shop: Shop) -> int:
    assert_type(await fetch("u"), bytes)
    assert_type(await count(b"", strict=True), int)
    assert_type(await shop.refund(1), str)
    assert_type(await asyncio.gather(fetch("u"), child("t")), tuple[bytes, Review])
    assert_type(await asyncio.gather(fetch("u"), count(b"")), tuple[bytes, int])
    assert_type(await asyncio.create_task(fetch("u")), bytes)
    assert_type(await asyncio.create_task(child("t")), Review)
    assert_type(kit.now(), datetime)
    await fetch(1)  # type: ignore[arg-type]
    await count(b"", loose=True)  # type: ignore[call-arg]
    await shop.refund("1")  # type: ignore[arg-type]
    fetch("forgotten")  # type: ignore[unused-coroutine]
    child("forgotten")  # type: ignore[unused-awaitable]
    return count(b"")  # type: ignore[return-value]


async def messages() -> None:
    assert_type(await go.receive(), None)
    assert_type(await review.receive(timeout=5), Review)
    assert_type(await maybe.receive(), int | None)
    async for each in review:
        assert_type(each, Review)
    await kit.send("id", go)
    await kit.send("id", choice, "c")  # type: ignore[misc]
    await kit.send("id", review, True)  # type: ignore[misc]
    progress.publish([1])
    progress.publish(["1"])  # type: ignore[list-item]
    question = await price.receive()
    assert_type(question.value, str)
    question.reply("dear")  # type: ignore[arg-type]


async def children(shop: Shop) -> None:
    assert_type(await child("t"), Review)
    await child(1)  # type: ignore[arg-type]
    started = await kit.start(child("t"), on_parent_close="abandon")
    assert_type(await started.result(), Review)
    await started.send(review, "yes")  # type: ignore[misc]
    await kit.start(child("t"), on_parent_close="detach")  # type: ignore[arg-type]
    for outcome in await kit.fan_out(child(topic) for topic in "ab"):
        if outcome.status == "completed":
            assert_type(outcome.value, Review)
        elif outcome.status == "failed" or outcome.status == "timed_out":
            assert_type(outcome.error, Exception)
        else:
            assert_never(outcome)
    (first,) = await kit.fan_out([fetch("u")])
    assert_type(first, kit.Outcome[bytes])
    print(first.value)  # type: ignore[union-attr]
    async with kit.Saga() as saga:
        saga.on_failure(shop.refund, 1)
        saga.on_failure(child, topic="t")
        saga.on_failure(shop.refund, "1")  # type: ignore[arg-type]
        saga.on_failure(fetch)  # type: ignore[call-arg]


async def outside(engine: kit.Engine, box: Sandbox) -> None:
    kit.Engine("app.db", workflows=[child, steps])
    run = await engine.start(child("t"))
    assert_type(run, kit.Run[Review])
    assert_type(await run.result(), Review)
    assert_type(await engine.run(child.from_json("{}")), Review)
    assert_type(await engine.get("id", child), kit.Run[Review])
    assert_type(await box.finish(run), Review)
    assert_type((await crash_everywhere(lambda box: box.run(child("t")), [child])).result, Review)
    assert_type(await run.latest(progress), list[int] | None)
    async for entry in run.stream(progress):
        assert_type(entry.value, list[int])
    assert_type(await run.ask(price, "tea"), float)
    assert_type(await run.ask(ping, None), str)
    await run.send(go)
    await run.send(review, Review(True))
    await run.send(review, "yes")  # type: ignore[misc]
    await run.send(review)  # type: ignore[arg-type]
    await run.ask(price, 1)  # type: ignore[misc]
    await engine.start(child)  # type: ignore[arg-type]
