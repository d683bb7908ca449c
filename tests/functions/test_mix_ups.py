"""One call or function is never taken for another."""

import asyncio
import gc
import weakref

import pytest
import tenacity

import kit
from kit.testing import Sandbox

from ..behaviour.test_steps import calling
from ..examples.programs import python
from ..replay.common import run_once


def defining_process(verb):
    @kit.workflow
    async def process(order: int) -> str:
        return f"{verb} {order}"

    return process


async def test_a_namesake_of_the_workflow_that_was_called_never_runs():
    bill, refund = defining_process("billed"), defining_process("refunded")

    @kit.workflow
    async def continuing() -> str:
        kit.continue_as_new(refund(7))

    async with Sandbox([bill, parent := calling(refund, 7), continuing]) as box:
        for call in (refund(7), parent()):
            with pytest.raises(kit.UsageError, match="another workflow named 'process'"):
                await box.run(call)
        with pytest.raises(kit.UsageError, match="another name="):
            await box.engine.schedule("nightly", refund(7), every=60)
        with pytest.raises(kit.RunBlocked, match="another workflow named 'process'"):
            await box.run(continuing())
        assert await box.engine.list(workflow="process") == []
        await box.start(refund(7), queue="served elsewhere")


def test_a_script_that_imports_itself_has_one_workflow(tmp_path):
    (tmp_path / "app.py").write_text("""
import asyncio, kit
@kit.workflow
async def process() -> int: return 7
async def main():
    import app
    async with kit.Engine(":memory:", [process]) as engine: print(await engine.run(app.process()))
if __name__ == "__main__": asyncio.run(main())
""")
    assert python("app.py", cwd=tmp_path) == "7\n"


async def test_a_method_is_a_workflow_only_with_its_instance():
    class Shop:
        region = "eu"

        async def quote(self, item: str) -> str:
            return f"{item}/{self.region}"

    with pytest.raises(kit.UsageError, match=r"is a method.*kit.workflow\(shop.quote\)"):
        kit.workflow(Shop.quote)
    shop = Shop()
    async with Sandbox([kit.workflow(shop.quote)]) as box:
        assert await box.run(kit.workflow(shop.quote)("tea")) == "tea/eu"


def paying(provider, is_async=True):
    def pay(payee: str) -> str:
        return provider.setdefault(kit.current().idempotency_key, payee)

    async def pay_async(payee: str) -> str:
        return pay(payee)

    return kit.step(pay_async if is_async else pay)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("how", ["in turn", "together", "the same payee", "after the outer step"])
async def test_two_calls_in_one_step_never_share_its_key(how, is_async):
    pay = paying(provider := {}, is_async)

    @kit.step
    async def pay_all() -> None:
        if how == "together":
            results = await asyncio.gather(pay("a"), pay("b"), return_exceptions=True)
            raise next(it for it in results if isinstance(it, Exception))
        provider.setdefault(kit.current().idempotency_key, "a") if how == "after the outer step" else await pay("a")
        await pay("a" if how == "the same payee" else "b")

    with pytest.raises(kit.UsageError, match="Call each from the workflow"):
        await run_once(calling(pay_all).function)
    assert len(provider) == 1


async def test_one_inner_call_has_the_key_even_if_it_is_retried():
    keys = []

    @kit.step
    async def pay(payee: str) -> None:
        keys.extend([kit.current().idempotency_key, kit.current().idempotency_key])
        if len(keys) < 8:
            raise OSError

    @kit.step(retry=2)
    async def outer() -> None:
        await tenacity.AsyncRetrying(stop=tenacity.stop_after_attempt(2))(pay, "a")

    await run_once(calling(outer).function)
    assert (len(keys), len(set(keys))) == (8, 1)


async def test_a_step_that_is_made_for_each_call_keeps_its_limit_and_is_freed():
    made = []

    def fresh():
        @kit.step(concurrency=2)
        async def limited() -> None:
            await kit.sleep(60)

        made.append(weakref.ref(limited.__wrapped__))
        return limited

    @kit.workflow
    async def flow() -> None:
        await asyncio.gather(*(fresh()() for _ in range(20)))

    async with Sandbox([flow]) as box:
        began = box.now
        await box.run(flow())
        assert (box.now - began).total_seconds() == 600

    @kit.workflow
    async def quick() -> None:
        await asyncio.wait([asyncio.create_task(fresh()())], timeout=0.001)

    async with kit.Engine(":memory:", [quick]) as engine:
        for _ in range(10):
            await engine.run(quick())
        gc.collect()
        assert sum(it() is not None for it in made[-10:]) <= 1


async def test_the_refusal_of_a_key_cannot_be_swallowed_or_dodged_by_an_opaque_argument():
    class Payee: ...

    @kit.step
    async def pay(payee: Payee) -> None:
        raise OSError(kit.current().idempotency_key)

    @kit.step
    async def pay_all() -> None:
        for payee in (Payee(), Payee()):
            await asyncio.gather(pay(payee), return_exceptions=True)

    with pytest.raises(kit.UsageError, match="Call each from the workflow"):
        await run_once(calling(pay_all).function)


async def test_a_function_may_have_a_parameter_named_cls():
    @kit.workflow
    async def enrol(cls: str) -> str:
        return cls

    async with Sandbox([enrol]) as box:
        assert await box.run(enrol("3b")) == "3b"
