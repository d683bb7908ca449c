"""Random nested programs, as plain data, and the workflow that interprets them."""

import asyncio
import contextlib
from collections import Counter

import anyio

import kit

poke = kit.Signal("poke", int)
seen = kit.Feed("seen", str)
executions = Counter()
"""How often each step call has begun, by idempotency key."""

LEAVES = ["step", "step", "step", "failing", "sleep", "pass", "receive", "draw", "lock", "semaphore", "queue", "event"]
AROUND_ONE = ["wait_for", "timeout", "move_on", "shield", "cancel", "leave", "child", "start"]
AROUND_MANY = ["sequence", "gather", "wait", "as_completed", "group", "anyio_group", "cleanup", "saga", "fan_out"]


def generate(random, depth=3):
    """A node is its kind, a small number that is mostly seconds, and its children."""
    kind = random.choice(LEAVES if depth == 0 or random.random() < 0.1 else AROUND_ONE + AROUND_MANY * 2)
    count = 0 if kind in LEAVES else 1 if kind in AROUND_ONE else random.randint(2, 3)
    return [kind, random.choice([0, 1, 1, 2, 3, 5]), [generate(random, depth - 1) for _ in range(count)]]


@kit.step
async def work(label: str, seconds: int, fails: bool = False) -> tuple[str, str, int]:
    key = kit.current().idempotency_key
    executions[key] += 1
    count = executions[key]
    await kit.sleep(seconds)
    if fails:
        raise ValueError(label)
    return label, key, count


@kit.workflow
async def interpret(program: list) -> list[str]:
    """Returns what it saw, as the last replay saw it. The feed has the same as each turn first saw it."""
    interpreter = Interpreter()
    with contextlib.suppress(asyncio.CancelledError):
        await interpreter.guarded(program, "r")
    return interpreter.trace


class Mixup(BaseException):
    """A call got another's result. Nothing here catches it."""


class Interpreter:
    def __init__(self):
        self.trace = []
        self.lock, self.semaphore = asyncio.Lock(), asyncio.Semaphore(2)
        self.queue, self.event = asyncio.Queue(), asyncio.Event()
        self.background = []

    def note(self, at, what):
        self.trace.append(f"{at} {what} at {kit.now():%M:%S}")
        seen.publish(self.trace[-1])

    async def run(self, node, at):
        kind, number, children = node
        branches = [(child, f"{at}.{index}") for index, child in enumerate(children)]
        try:
            self.note(at, f"{kind} gave {await getattr(self, f'do_{kind}')(at, number, *branches)}")
        except BaseException as error:
            self.note(at, f"{kind} raised {type(error).__name__}")
            raise
        return at

    async def guarded(self, node, at):
        with contextlib.suppress(Exception):
            return await self.run(node, at)

    def spawn(self, branch):
        self.background.append(asyncio.create_task(self.guarded(*branch)))
        return self.background[-1]

    async def do_step(self, at, seconds, fails=False):
        label, _, count = await work(at, seconds, fails)
        if label != at:
            raise Mixup(at, label)
        return count

    async def do_failing(self, at, seconds):
        await self.do_step(at, seconds, fails=True)

    async def do_sleep(self, at, seconds):
        await asyncio.sleep(seconds)

    async def do_pass(self, at, count):
        for _ in range(count):
            await anyio.sleep(0)

    async def do_receive(self, at, seconds):
        return await poke.receive(timeout=seconds)

    async def do_draw(self, at, _):
        return kit.random().random(), kit.uuid()

    async def do_lock(self, at, seconds):
        async with self.lock:
            return await self.do_step(at, seconds)

    async def do_semaphore(self, at, seconds):
        async with self.semaphore:
            return await self.do_step(at, seconds)

    async def do_queue(self, at, seconds):
        if seconds % 2:
            return await asyncio.wait_for(self.queue.get(), seconds)
        return await self.queue.put(at)

    async def do_event(self, at, seconds):
        asyncio.get_running_loop().call_later(seconds, self.event.set)
        await self.event.wait()

    async def do_wait_for(self, at, seconds, branch):
        return await asyncio.wait_for(self.run(*branch), seconds + 1)

    async def do_timeout(self, at, seconds, branch):
        async with asyncio.timeout(seconds):
            return await self.run(*branch)

    async def do_move_on(self, at, seconds, branch):
        with anyio.move_on_after(seconds):
            return await self.run(*branch)

    async def do_shield(self, at, _, branch):
        return await asyncio.shield(self.spawn(branch))

    async def do_cancel(self, at, seconds, branch):
        task = self.spawn(branch)
        await asyncio.sleep(seconds)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    async def do_leave(self, at, _, branch):
        self.spawn(branch)

    async def do_child(self, at, _, branch):
        return len(await interpret(branch[0]))

    async def do_start(self, at, number, branch):
        child = await kit.start(interpret(branch[0]), ["terminate", "cancel", "abandon"][number % 3])
        await child.send(poke, number)
        if number == 1:
            await child.cancel()
        return len(await child.result()) if number % 2 else None

    async def do_sequence(self, at, _, *branches):
        return [await self.guarded(*branch) for branch in branches]

    async def do_gather(self, at, number, *branches):
        return await asyncio.gather(*((self.guarded if number else self.run)(*branch) for branch in branches))

    async def do_wait(self, at, number, *branches):
        pending = {asyncio.gather(self.spawn(it)) if number == 1 else self.spawn(it): it[1] for it in branches}
        names, order = dict(pending), []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            order += [names[it] for it in done]
            await self.do_step(f"{at} after {order}", number)
        return order

    async def do_as_completed(self, at, _, *branches):
        return [await it for it in asyncio.as_completed([self.guarded(*branch) for branch in branches])]

    async def do_group(self, at, _, first, *others):
        async with asyncio.TaskGroup() as group:
            for branch in others:
                group.create_task(self.run(*branch))
            await self.run(*first)

    async def do_anyio_group(self, at, seconds, *branches):
        async with anyio.create_task_group() as group:
            for branch in branches:
                group.start_soon(self.run, *branch)
            if seconds % 2:
                await anyio.sleep(seconds)
                group.cancel_scope.cancel()

    async def do_cleanup(self, at, number, first, *others):
        try:
            await self.run(*first)
        finally:
            with anyio.CancelScope(shield=bool(number % 2)):
                await self.do_sequence(at, 0, *others)

    async def do_saga(self, at, _, first, *others):
        async with kit.Saga() as saga:
            for branch in others:
                saga.on_failure(self.run, *branch)
            await self.run(*first)

    async def do_fan_out(self, at, seconds, *branches):
        calls = [work(at, seconds), interpret(branches[0][0]), work(at, 1, fails=True)]
        outcomes = await kit.fan_out(
            calls, limit=len(branches), timeout=3, on_timeout=["cancel", "abandon"][seconds % 2]
        )
        return [outcome.status for outcome in outcomes]
