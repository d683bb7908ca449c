"""Code that has left its history blocks the run, and says where."""

import asyncio
import uuid

import pytest

import kit
from kit.testing import Sandbox

from ..support import HOUR
from .common import after, echo, echoed, go, marked_line


class Deployment:
    """A workflow whose body a test can swap, as a deploy would."""

    def __init__(self, body):
        self.body = body

        @kit.workflow
        async def deployed():
            return await self.body()

        self.workflow = deployed

    async def switch(self, box, body):
        self.body = body
        await box.crash()


async def original():
    first = await echo("first")
    await after(0)
    await go.receive()
    return first


async def reordered():
    await after(0)  # here
    await echo("first")


async def other_argument():
    await echo("changed")  # here


async def step_removed():
    await echo("first")
    await go.receive()  # here


async def step_added():
    await echo("first")
    await after(0)
    await echo("new")  # here


async def timer_added():
    await asyncio.sleep(1)  # here


async def now_raises():
    raise KeyError("oops")  # here


async def catches_everything():
    try:
        await echo("changed")  # here
    except BaseException:
        return "swallowed"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (reordered, "checkpoint 1 recorded step echo, but the code called step after"),
        (other_argument, "checkpoint 1 recorded step echo, but the code called step echo with other arguments"),
        (step_removed, "checkpoint 2 recorded step after, but the code made no such call"),
        (step_added, "checkpoint 3 recorded no further call, but the code called step echo"),
        (timer_added, "checkpoint 1 recorded step echo, but the code called a sleep timer"),
        (now_raises, "checkpoint 1 recorded step echo, but the code ended instead (KeyError: 'oops')"),
        (catches_everything, "with other arguments"),
    ],
)
async def test_changed_code_blocks_until_it_is_restored(changed, message):
    deployment = Deployment(original)
    async with Sandbox([deployment.workflow]) as box:
        run = await box.start(deployment.workflow())
        await deployment.switch(box, changed)
        await run.send(go)
        with pytest.raises(kit.RunBlocked):
            await box.finish(run)
        info = await run.info()
        assert info.status == "blocked"
        assert message in info.error
        assert marked_line(changed) in info.error

        await deployment.switch(box, original)
        assert await box.finish(run) == "first"
        assert echoed(box) == ["first"]


@pytest.mark.parametrize("seconds", [0, HOUR], ids=["finished", "in flight"])
async def test_a_random_argument_blocks(seconds):
    @kit.workflow
    async def flow():
        await after(seconds, uuid.uuid4())  # here
        await asyncio.sleep(1)

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        await box.crash()
        with pytest.raises(kit.RunBlocked, match=r"with other arguments.*kit.uuid\(\)") as caught:
            await box.finish(run)
        assert marked_line(flow.function) in str(caught.value)
        assert len(box.calls(after)) == 1


async def test_check_args_false_exempts_a_step():
    @kit.step(check_args=False)
    async def ask(prompt):
        return prompt

    prompts = ["old"]

    @kit.workflow
    async def flow():
        answer = await ask(prompts[-1])
        await asyncio.sleep(1)
        return answer

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        prompts.append("new")
        await box.crash()
        assert await box.finish(run) == "old"


async def test_a_fired_timer_stands_and_an_unfired_one_takes_its_new_length():
    def sleeping(seconds):
        async def body():
            began = kit.now()
            await asyncio.sleep(seconds)
            await asyncio.sleep(seconds)
            return (kit.now() - began).total_seconds()

        return body

    deployment = Deployment(sleeping(10))
    async with Sandbox([deployment.workflow]) as box:
        run = await box.start(deployment.workflow())
        await box.advance(15)
        await deployment.switch(box, sleeping(100))
        assert await box.finish(run) == 110


async def test_patched_is_false_only_for_runs_that_had_passed_it():
    async def old():
        await go.receive()
        await echo("old")
        await go.receive()

    async def new():
        await go.receive()
        first = kit.patched("v2")
        await echo("new" if first else "old")
        await go.receive()
        return [first, kit.patched("v2")]

    deployment = Deployment(old)
    async with Sandbox([deployment.workflow]) as box:
        past, short_of_it = await box.start(deployment.workflow()), await box.start(deployment.workflow())
        await past.send(go)
        await box.settle()
        await deployment.switch(box, new)
        await short_of_it.send(go)
        await box.settle()
        await box.crash()
        for run in (past, short_of_it):
            await run.send(go)
        assert await box.finish(past) == [False, False]
        assert await box.finish(short_of_it) == [True, True]


async def test_a_patch_can_be_removed_once_its_old_branch_is_unused():
    async def guarded():
        return await original() if kit.patched("v2") else None

    deployment = Deployment(guarded)
    async with Sandbox([deployment.workflow]) as box:
        run = await box.start(deployment.workflow())
        await deployment.switch(box, original)
        await run.send(go)
        assert await box.finish(run) == "first"


async def test_a_workflow_that_never_waits_blocks_and_shares_the_hosts_loop_meanwhile():
    spins = 0

    @kit.workflow
    async def spinner():
        nonlocal spins
        while True:
            spins += 1
            await asyncio.sleep(0)  # here

    async with kit.Engine(":memory:", [spinner]) as engine:
        result, seen_by_host = asyncio.create_task(engine.run(spinner())), set()
        while not result.done():
            seen_by_host.add(spins)
            await asyncio.sleep(0)
        with pytest.raises(kit.RunBlocked, match="spins without ever waiting") as caught:
            await result
    assert marked_line(spinner.function) in str(caught.value)
    assert len(seen_by_host) > 100
