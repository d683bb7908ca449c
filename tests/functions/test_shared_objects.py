"""A step may change a service, but not an object of its workflow's, which replay would leave unchanged."""

import asyncio
import functools
import threading
from dataclasses import dataclass, field

import pytest

import kit
from kit.testing import Sandbox

from ..replay.common import outcome, run_once


class Usage:
    __slots__ = ("tokens",)

    def __init__(self):
        self.tokens = 0


class Agent:
    def __init__(self, log=None):
        self.tokens, self.usage, self.notes, self.log, self.lock = 0, Usage(), {"seen": []}, log, None

    @kit.step
    async def change(self, how: str) -> None:
        exec(how)

    @kit.step
    async def think(self) -> None:
        await kit.sleep(10)


@pytest.mark.parametrize(
    ("how", "place"),
    [
        ("self.tokens += 100", "Agent.tokens"),
        ("self.usage.tokens += 1", "Agent.usage.tokens"),
        ("self.notes['seen'].append(1)", r"Agent.notes\['seen'\]\[0\]"),
        ("self.notes.clear()", r"Agent.notes\['seen'\]"),
        ("self._new = 1", "Agent._new"),
        ("self.tokens = 1; raise OSError", "Agent.tokens"),
    ],
)
async def test_changing_an_object_that_the_workflow_made_is_refused(how, place):
    async def flow():
        await Agent().change(how)

    with pytest.raises(kit.UsageError, match=f"step change changed {place}, .* Return the new value"):
        await run_once(flow)


async def test_so_is_changing_one_that_is_an_argument_or_that_the_run_was_given():
    @dataclass
    class Cart:
        items: list[str] = field(default_factory=list)

        @kit.step
        def add(self) -> None:
            self.items.append("tea")

    @kit.step
    async def spend(usages: list[Usage]) -> None:
        usages[0].tokens += 1

    @kit.workflow
    async def flow(cart: Cart, by_method: bool) -> None:
        await (cart.add() if by_method else spend([Usage()]))

    async with Sandbox([flow]) as box:
        for by_method, place in ((True, "Cart.items"), (False, "Usage.tokens")):
            with pytest.raises(kit.UsageError, match=place):
                await box.run(flow(Cart(), by_method))


async def test_catching_the_refusal_does_not_let_the_workflow_read_the_change():
    async def flow():
        agent = Agent()
        await asyncio.gather(agent.change("self.tokens += 100"), return_exceptions=True)
        return agent.tokens

    with pytest.raises(kit.RunBlocked, match=r"changed Agent\.tokens"):
        await run_once(flow)


async def test_what_was_made_outside_the_workflow_may_be_changed():
    service, log, lazy = Agent(), [], functools.cache(Agent)

    async def flow():
        for _ in range(3):
            await service.change("self.tokens += 1")
            await lazy().change("self.usage.tokens += 1")
            await Agent(log).change("self.log.append(1)")

    await run_once(flow)
    assert (service.tokens, lazy().usage.tokens, log) == (3, 3, [1, 1, 1])


async def test_a_connection_may_be_made_on_first_use():
    async def flow():
        await Agent().change("self.lock = threading.Lock()")
        return threading.__name__

    assert await run_once(flow) == "threading"


async def test_the_workflow_may_change_its_object_while_a_step_runs():
    async def flow():
        agent = Agent()
        thinking = asyncio.create_task(agent.think())
        await asyncio.sleep(1)
        agent.tokens += 5
        await thinking
        return agent.tokens

    assert await outcome(flow) == 5


async def test_a_change_is_noticed_however_the_step_ends_or_was_made():
    class Cart:
        total = 0

        def add(self) -> None:
            self.total += 1

        @kit.step
        async def add_slowly(self) -> None:
            self.total += 1
            await kit.sleep(60)

    class Shop:
        @kit.step
        async def keep(self, cart: Cart) -> None:
            self.last = cart
            cart.add()

    async def cancelled():
        await asyncio.wait([asyncio.create_task(Cart().add_slowly())], timeout=1)

    async def bound():
        await kit.step(Cart().add)()

    async def kept_by_a_service(shop=Shop()):  # noqa: B008
        await shop.keep(Cart())

    for flow in (cancelled, bound, kept_by_a_service):
        with pytest.raises(kit.Error, match=r"changed Cart\.total"):
            await run_once(flow)


async def test_a_parent_may_handle_its_childs_refusal():
    @kit.workflow
    async def child() -> None:
        await Agent().change("self.tokens += 1")

    @kit.workflow
    async def parent() -> str:
        return (await kit.fan_out([child()]))[0].status

    async with Sandbox([parent, child]) as box:
        assert await box.run(parent()) == "failed"


async def test_a_large_service_is_walked_once_and_a_lazy_proxy_never_loaded():
    looks = []

    class Lazy:
        @property
        def __class__(self):
            raise AssertionError("it was loaded")

    class Row:
        __slots__ = ("id",)

        def __getattr__(self, name):
            looks.append(name)

    service = Agent([Row() for _ in range(5000)])
    service.lock = Lazy()

    async def flow():
        for _ in range(3):
            await service.change("self.tokens += 1")

    await run_once(flow)
    assert (service.tokens, looks) == (3, [])


async def test_a_step_that_changes_its_service_and_cancels_itself_runs_once():
    service = Agent()

    async def flow():
        await service.change("self.tokens += 1; asyncio.current_task().cancel()")

    await run_once(flow)
    assert service.tokens == 1
