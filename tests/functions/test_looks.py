"""To other libraries, a step is an `async def`."""

import asyncio
import copy
import functools
import inspect
import pickle
import sys
import time
import typing
from unittest import mock

import pydantic
import pytest
import tenacity

import kit
from kit.testing import Sandbox, replay

from ..replay.common import run_once


@kit.step
async def fetch(url: str, *, tries: int = 1) -> str:
    """Fetch it."""
    return url


@kit.step
def count(text: str) -> int:
    return len(text)


class Shop:
    @kit.step
    async def price(self, item: str) -> int:
        return len(item)


def traced(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper if inspect.iscoroutinefunction(function) else None


@pytest.mark.parametrize("step", [fetch, count, Shop.price, Shop().price])
def test_inspect_sees_an_async_function(step):
    assert inspect.iscoroutinefunction(step) and inspect.iscoroutinefunction(functools.partial(step))
    assert inspect.isfunction(step) or inspect.ismethod(step)
    assert typing.get_type_hints(step)["return"] in (int, str)


def test_it_has_its_functions_name_signature_and_source():
    assert (fetch.__name__, fetch.__doc__) == ("fetch", "Fetch it.")
    assert str(inspect.signature(fetch)) == "(url: str, *, tries: int = 1) -> str"
    assert "return url" in inspect.getsource(fetch)
    assert pickle.loads(pickle.dumps(fetch)) is copy.deepcopy(fetch) is fetch


@pytest.mark.parametrize("options", [{}, {"autospec": True}])
async def test_mock_patch_gives_a_mock_that_can_be_awaited(options):
    async def flow():
        return await fetch("u")

    with mock.patch(f"{__name__}.fetch", return_value="mocked", **options):
        assert await run_once(flow) == "mocked"


async def test_a_library_that_awaits_only_coroutines_awaits_a_step():
    async def flow():
        result = count("four")
        assert inspect.getcoroutinestate(result) == inspect.CORO_CREATED
        return await result if inspect.iscoroutine(result) else "never ran"

    assert await run_once(flow) == 4


async def test_tenacity_above_a_step_retries_it():
    calls = []

    @tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(3600))
    @kit.step
    async def flaky() -> int:
        calls.append(1)
        return 1 // (len(calls) // 3)

    async def flow():
        return await flaky()

    assert (await run_once(flow), len(calls)) == (1, 3)


async def test_pydantic_above_a_step_validates_its_arguments():
    async def flow():
        return await pydantic.validate_call(fetch)(b"bytes", tries="2")

    assert await run_once(flow) == "bytes"


async def test_any_callable_can_be_a_step():
    class Doubler:
        async def __call__(self, n: int) -> int:
            return 2 * n

    cached = kit.step(functools.cache(lambda n: n + 1))

    async def flow():
        await kit.step(time.sleep)(0)
        return [await kit.step(Doubler())(2), await kit.step(functools.partial(pow, 2))(3), await cached(0)]

    assert await run_once(flow) == [4, 8, 1]
    assert cached.cache_info().misses == 1


async def test_a_wrong_call_of_an_undecorated_step_fails_at_the_call():
    async def flow():
        fetch("u", 2)

    with pytest.raises(TypeError, match=r"fetch\(\): too many"):
        await run_once(flow)


async def test_a_compensation_may_have_an_argument_injected():
    undone = []

    def with_session(function):
        return functools.wraps(function)(lambda *args: function("session", *args))

    @kit.step
    @with_session
    def undo(session, order):
        undone.append((session, order))

    async def flow():
        async with kit.Saga() as saga:
            saga.on_failure(undo, 7)
            raise LookupError

    with pytest.raises(LookupError):
        await run_once(flow)
    assert undone == [("session", 7)]


async def test_fan_out_takes_steps_under_an_async_decorator_and_replays_as_without_it():
    @kit.step
    async def wait(seconds: int) -> float:
        await kit.sleep(seconds)
        return 1 / seconds

    def spreading(step):
        @kit.workflow
        async def spread() -> list[str]:
            outcomes = await kit.fan_out([step(it) for it in (1, 0, 500, 600, 2)], limit=2, timeout=60)
            await kit.sleep(1)
            return [it.status for it in outcomes]

        return spread

    async with Sandbox([spread := spreading(traced(wait))]) as box:
        run = await box.start(spread())
        assert await box.finish(run) == ["completed", "failed", "timed_out", "timed_out", "timed_out"]
        await replay(await run.history(), [spreading(wait)])


async def test_fan_out_refuses_other_coroutines():
    async def flow():
        await kit.fan_out([asyncio.sleep(1)])

    with pytest.raises(kit.UsageError, match="gather"):
        await run_once(flow)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_lazy_annotations_may_name_what_does_not_exist_yet():
    @kit.step
    async def load(client: OnlyForTypeCheckers) -> list[Order] | None:  # noqa: F821
        return [Order(id=client)]

    @kit.workflow
    async def flow(first: Order) -> Order:  # noqa: F821
        async with kit.Saga() as saga:
            saga.on_failure(load, 0)
            return (await load(first.id + 1))[0]

    class Order(pydantic.BaseModel):
        id: int

    async with Sandbox([flow]) as box:
        assert await box.run(flow(Order(id=1))) == Order(id=2)


async def test_a_decorator_that_is_a_descriptor_learns_of_the_instance():
    class Guard:
        def __init__(self, function, instance=None):
            self.function, self.instance = function, instance

        def __get__(self, instance, owner):
            return Guard(self.function, instance)

        async def __call__(self, *args):
            return "skipped" if self.instance.dry_run else await self.function(self.instance, *args)

    class Admin:
        dry_run = True

        @kit.step
        @Guard
        async def purge(self, table):
            return "deleted"

    async def flow():
        return await Admin().purge("orders")

    assert await flow() == await run_once(flow) == "skipped"
