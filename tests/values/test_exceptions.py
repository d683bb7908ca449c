"""A step's exception reaches the workflow with its class, args and plain attributes, the same on replay."""

import dataclasses
import errno
import json
import subprocess
import threading
import traceback
from decimal import Decimal

import pydantic
import pytest

import kit
from kit.testing import Sandbox

from .common import Access, Colour, User, exactly, seen_by_workflow


class Declined(Exception):
    def __init__(self, *, code, amount):
        super().__init__(f"declined with {code}")
        self.code, self.amount = code, amount


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


class Slotted(Exception):
    __slots__ = ("limit",)

    def __init__(self, limit):
        self.limit = limit


def raising(error):
    @kit.step
    async def broken():
        raise error

    return broken


def noted(error):
    error.add_note("while charging")
    return error


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Declined(code=51, amount=(Decimal("9.90"), "EUR")), ["code", "amount"]),
        (Declined(code=Colour.RED, amount=Access.READ | Access.WRITE), ["code", "amount"]),
        (Declined(code=KeyError("inner"), amount=None), ["code", "amount"]),
        (Frozen("why"), ["reason"]),
        (Slotted(3), ["limit"]),
        (KeyError(("a", 1)), []),
        (ValueError("lone \ud800 and \0"), []),
        (noted(ValueError()), ["__notes__"]),
        (FileNotFoundError(errno.ENOENT, "missing", "a.txt"), ["errno", "strerror", "filename"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "start", "reason"]),
        (json.JSONDecodeError("bad", "{", 1), ["pos", "lineno"]),
        (subprocess.CalledProcessError(2, ["ls"], b"out"), ["returncode", "cmd", "output"]),
        (ExceptionGroup("both", [ValueError(1), ExceptionGroup("inner", [KeyError(2)])]), ["exceptions"]),
    ],
    ids=lambda it: type(it).__name__,
)
async def test_it_arrives_whole(error, attributes):
    for seen in await seen_by_workflow(raising(error)):
        assert (type(seen), str(seen)) == (type(error), str(error))
        for name in ["args", *attributes]:
            assert exactly(getattr(seen, name)) == exactly(getattr(error, name))


async def test_an_attribute_that_is_not_plain_is_missing_the_first_time_too():
    for seen in await seen_by_workflow(raising(Declined(code=51, amount=threading.Lock()))):
        assert (type(seen), vars(seen)) == (Declined, {"code": 51})


async def test_one_that_cannot_be_rebuilt_is_a_stand_in_the_first_time_too():
    with pytest.raises(pydantic.ValidationError) as invalid:
        User(Age="old")
    for error, base in [(LookupError(threading.Lock()), LookupError), (invalid.value, ValueError)]:
        for seen in await seen_by_workflow(raising(error)):
            assert isinstance(seen, kit.StandInError)
            assert isinstance(seen, base)
            assert str(seen) == str(error)
            assert seen.original.endswith(f":{type(error).__name__}")


async def test_a_class_that_is_deleted_takes_the_same_handler_and_reads_the_same():
    class Expired(Declined):
        pass

    @kit.workflow
    async def flow():
        try:
            await raising(Expired(code=54, amount=1))()
        except Declined as error:
            await kit.sleep(1)
            return [isinstance(error, kit.StandInError), error.code, error.args, str(error), repr(error)]

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        Expired.__qualname__ = "SomethingElse"
        await box.crash()
        message = "declined with 54"
        assert await box.finish(run) == [True, 54, (message,), message, f"Expired({message!r})"]
        assert f"Expired: {message}" in [checkpoint.error for checkpoint in await run.history()]
        assert [info.id for info in await box.engine.list()] == [run.id]


async def test_the_traceback_is_one_chain_of_the_users_frames():
    @kit.step
    def charge():
        raise Declined(code=51, amount=1)

    @kit.workflow
    async def pay():
        await charge()

    @kit.workflow
    async def order():
        await pay()

    async with Sandbox([order, pay]) as box:
        run = await box.start(order())
        with pytest.raises(Declined) as caught:
            await run.result()
        stored = (await run.history())[-1].traceback
    frames = [line.rpartition(" in ")[2] for line in stored.splitlines() if line.startswith("  File")]
    assert frames == ["charge", "pay", "order"]
    assert stored.startswith("Traceback")
    assert stored.rstrip() in "".join(traceback.format_exception(caught.value))


def test_kits_own_errors():
    errors = [it for it in vars(kit).values() if isinstance(it, type) and issubclass(it, BaseException)]
    assert all(issubclass(error, kit.Error) for error in errors)
    assert {error for error in errors if issubclass(error, TimeoutError)} == {kit.StepTimeout, kit.ReceiveTimeout}
