"""A process that sends itself SIGKILL midway through its first run. It prints each step that it begins."""

import asyncio
import json
import os
import signal
import sys
from collections import defaultdict
from pathlib import Path

import kit

DATABASE = Path(sys.argv[1], "app.db")
FIRST_LIFE = not DATABASE.exists()
ORDER = [7, 2, 9, 0, 4, 1, 8, 3, 6, 5] if FIRST_LIFE else [5, 6, 3, 8, 1]
TAGS = {"red", "green", "blue", "black"}
gates = defaultdict(asyncio.Event)


def say(what):
    print(json.dumps(what), flush=True)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@kit.step
async def shout(text: str) -> str:
    say(text)
    gates[text].set()
    if FIRST_LIFE and text == "a2":
        await gates["b1"].wait()
        die()
    if text == ("b1" if FIRST_LIFE else "a2"):
        await gates["b2"].wait()
    return text.upper()


@kit.workflow
async def two_branches():
    async def branch(name):
        return [await shout(f"{name}1"), await shout(f"{name}2")]

    return await asyncio.gather(branch("a"), branch("b"))


@kit.step
async def fetch(index: int, tags: set[str]) -> int:
    say({"fetch": index})
    await gates[index].wait()
    return index


@kit.step
async def follow(index: int, position: int) -> int:
    say({"follow": index})
    if FIRST_LIFE and position == 4:
        die()
    if ORDER:
        gates[ORDER.pop(0)].set()
    return index


@kit.workflow
async def by_wait():
    order, pending = [], {asyncio.create_task(fetch(index, TAGS)) for index in range(10)}
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            order.append(await follow(task.result(), len(order)))
    return order


async def follow_each(calls):
    return [await follow(await it, position) for position, it in enumerate(asyncio.as_completed(calls))]


@kit.workflow
async def by_as_completed():
    return await follow_each(map(fetch, range(10), [TAGS] * 10))


@kit.workflow
async def by_bare_as_completed():
    async def bare(index):
        return await fetch(index, TAGS)

    return await follow_each([bare(index) for index in range(10)])


async def main():
    workflow = globals()[sys.argv[2]]
    if FIRST_LIFE:
        gates[ORDER.pop(0)].set()
    async with kit.Engine(DATABASE, [workflow]) as engine:
        say(await engine.run(workflow(), id="victim"))


if __name__ == "__main__":
    asyncio.run(main())
