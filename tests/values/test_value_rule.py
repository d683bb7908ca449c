"""A value comes back equal and of the same type, or it is refused at once."""

import dataclasses
import decimal
import io
import math
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

import kit
from kit._model import limits
from kit.testing import Sandbox

from ..support import DAY
from .common import Access, Colour, Order, Pair, Parcel, Point, Row, User, exactly, returning, seen_by_workflow

PARIS = ZoneInfo("Europe/Paris")

STANDARD = [
    (None, None),
    (True, bool),
    (2**80, int),
    (-(2**63) - 1, int),
    (math.nan, float),
    (-0.0, float),
    (math.inf, float),
    ("lone \ud800 and \0", str),
    (b"\xff\0", bytes),
    (bytearray(b"ab"), bytearray),
    ((1, "a"), tuple[int, str]),
    ({(1, 2), (3, 4)}, set[tuple[int, int]]),
    (frozenset({"a"}), frozenset[str]),
    ({2: "b", 1: "a"}, dict[int, str]),
    ({(1, 2): [()]}, dict[tuple[int, int], list[tuple[()]]]),
    (Decimal("1.500"), Decimal),
    (Decimal("NaN"), Decimal),
    (UUID(int=7), UUID),
    (datetime(2030, 1, 1, 0, 0, 0, 1), datetime),
    (datetime(2030, 1, 1, tzinfo=UTC), datetime),
    (datetime(2030, 1, 1, tzinfo=ZoneInfo("UTC")), datetime),
    (datetime(2030, 1, 1, tzinfo=timezone(timedelta(0), "GMT")), datetime),
    (datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=-3, seconds=1))), datetime),
    (datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=PARIS), datetime),
    (datetime(2030, 10, 27, 2, 30, fold=1), datetime),
    (time(2, 30, tzinfo=PARIS), time),
    (date.max, date),
    (timedelta(days=-1, microseconds=1), timedelta),
    (Path("/a/b"), Path),
    (IPv4Address("192.0.2.1"), IPv4Address),
    (Fraction(1, 3), Fraction),
    (1 + 2j, complex),
    (deque([1], maxlen=3), deque),
    (OrderedDict(b=1, a=2), OrderedDict),
    (Counter("aab"), Counter),
]


class Team(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")
    members: list[User]
    site: pydantic.HttpUrl | None = None
    founded: datetime | None = None


class Users(pydantic.RootModel[list[User]]):
    pass


class Compact(msgspec.Struct, array_like=True, tag=True):
    at: datetime


@dataclasses.dataclass
class Line:
    start: Point


ANNOTATED = [
    (Colour.RED, Colour),
    (Access.READ | Access.WRITE, Access),
    (Point(1, (2, 3)), Point),
    ({Point(1): {Point(2)}}, dict[Point, set[Point]]),
    (Order(1, {1: Decimal(2)}), Order),
    (Compact(datetime(2030, 1, 1, tzinfo=PARIS)), Compact),
    (Parcel(1, b"x"), Parcel),
    (Pair(1, "a"), Pair),
    (User(Age=3), User),
    (User(Age=3, extra=(math.nan,)), User | None),
    (Users([User(Age=3)]), Users),
    (Team(members=[User(Age=1)], site="https://example.com/", founded="2030-01-01T00:00+02:00", size=(1,)), Team),
    (Line(Point(1)), Point | Line),
    ([Order(index, 1.5) for index in range(50)], list[Order]),
]


async def check_exact(value, annotation):
    for seen in await seen_by_workflow(returning(value, annotation)):
        assert not isinstance(seen, Exception), seen
        assert seen == value if isinstance(value, Team) else exactly(seen) == exactly(value)


@pytest.mark.parametrize(("value", "annotation"), [*STANDARD, *ANNOTATED, (Row(key=(1, 2)), Row)], ids=ascii)
async def test_with_its_annotation(value, annotation):
    await check_exact(value, annotation)


@pytest.mark.parametrize("value", [value for value, _ in STANDARD], ids=ascii)
async def test_standard_types_need_no_annotation(value):
    await check_exact(value, Any)
    await check_exact({"inside": [value] * 20}, dict)


@pytest.mark.parametrize("value", [value for value, _ in ANNOTATED], ids=ascii)
async def test_a_users_class_needs_its_annotation(value):
    for seen in await seen_by_workflow(returning(value)):
        assert isinstance(seen, kit.PayloadError)
        assert "annotate it" in str(seen)


async def test_noon_stays_noon_across_a_change_of_the_clocks():
    for seen in await seen_by_workflow(returning(datetime(2030, 3, 30, 12, tzinfo=PARIS), datetime)):
        next_day = seen + timedelta(days=1)
        assert (next_day.isoformat(), next_day.tzinfo, next_day.fold) == ("2030-03-31T12:00:00+02:00", PARIS, 0)


async def test_an_int_for_a_float_is_the_only_conversion():
    for seen in await seen_by_workflow(returning([1] * 20, list[float])):
        assert exactly(seen) == exactly([1.0] * 20)


@dataclasses.dataclass(frozen=True)
class Point3(Point):
    z: int = 0


class Admin(User):
    pass


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Cents(msgspec.Struct):
    amount: int

    def __post_init__(self):
        self.amount *= 100


class Cached(pydantic.BaseModel):
    _token: str = ""


class Text(str):
    pass


class OwnZone(tzinfo):
    def utcoffset(self, _):
        return timedelta(hours=1)


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def cyclic():
    value = []
    value += [value, value]
    return value


REFUSED = {
    "dataclass subclass": (Point3(1, 2, 3), Point, "Point3 would come back as Point"),
    "model subclass": (Admin(Age=1), User, "Admin would come back as User"),
    "str subclass": (Text("a"), str, "Text cannot be stored"),
    "defaultdict": (defaultdict(list), dict, "defaultdict cannot be stored"),
    "secret": (pydantic.SecretStr("hunter2"), pydantic.SecretStr, "SecretStr cannot be stored"),
    "secret field": (Login(password="hunter2"), Login, ".password: this SecretStr would come back changed"),
    "file": ({"log": io.StringIO()}, dict, "['log']: a StringIO cannot be stored"),
    "cycle": (cyclic(), list, "contains itself"),
    "too deep": (nested(limits.NESTING + 1), list, "levels deep"),
    "changed by its constructor": (Cents(1), Cents, ".amount"),
    "undeclared attribute": (having(Line(Point(1)), colour="red"), Line, ".colour"),
    "private attribute": (having(Cached(), _token="abc"), Cached, "._token"),
    "unknown zone": (datetime(2030, 1, 1, tzinfo=OwnZone()), datetime, "use zoneinfo.ZoneInfo"),
    "text for a number": ("1", int, "does not fit int"),
    "bool for an int": (True, int, "does not fit int"),
    "inexact float": (2**53 + 1, float, "would come back as float"),
    "float for a Decimal": (0.1, Decimal, "would come back as Decimal"),
    "tuple for a list": ((1,), list[int], "tuple would come back as list"),
    "dict for a dataclass": ({"x": 1}, Point, "dict would come back as Point; make it a Point"),
    "unknown key": ({"key": (1, 2), "more": 1}, Row, "would come back changed"),
    "not the literal": ("c", Literal["a", "b"], "does not fit"),
    "constraint": (0, Annotated[int, msgspec.Meta(gt=0)], ">= 1"),
}


@pytest.mark.parametrize("among_many", [False, True])
@pytest.mark.parametrize(("value", "annotation", "message"), REFUSED.values(), ids=REFUSED)
async def test_what_would_change_is_refused_without_a_retry(value, annotation, message, among_many):
    if among_many:
        value, annotation, message = [value] * 20, list[annotation], message.replace("fit int", "fit list[int]")
    for seen in await seen_by_workflow(returning(value, annotation, retry=5)):
        assert isinstance(seen, kit.PayloadError)
        assert "the result of produce()" in str(seen)
        assert message in str(seen)
        assert "hunter2" not in f"{seen} {seen.__cause__}"


async def test_the_message_has_the_place_in_the_value():
    orders = [Order(index) for index in range(100)]
    orders[73].extra = {"at": [Point(1)]}
    first, _ = await seen_by_workflow(returning(orders, list[Order]))
    assert "at $[73].extra['at'][0]: this Point would come back as dict" in str(first)


async def test_the_deepest_value_allowed():
    await check_exact(nested(limits.NESTING), list)


def test_the_limit_on_size():
    feed = kit.Feed("blobs", bytes)
    feed.publish(bytes(limits.PAYLOAD_BYTES - 10))
    with pytest.raises(kit.PayloadError, match=r"over the limit of 134,217,728; put it in a file"):
        feed.publish(bytes(limits.PAYLOAD_BYTES))


async def test_every_way_in_and_out_of_a_run_keeps_the_rule():
    value = {1: (datetime(2030, 1, 1, tzinfo=PARIS), {Decimal(1)})}
    signal, feed, request = kit.Signal("s", dict), kit.Feed("f", dict), kit.Request("r", dict, dict)

    @kit.workflow
    async def child(given: dict) -> dict:
        return given

    @kit.workflow
    async def flow(given: dict) -> list:
        feed.publish(received := await signal.receive())
        question = await request.receive()
        question.reply(question.value)
        await kit.sleep(DAY)
        return [given, received, await child(given)]

    async with Sandbox([flow, child]) as box:
        run = await box.start(flow(value))
        bad = {1: object()}
        with pytest.raises(kit.PayloadError, match=r"argument 'given' of flow\(\), at \$\[1\]"):
            flow(bad)
        with pytest.raises(kit.PayloadError, match="signal 's'"):
            await run.send(signal, bad)
        with pytest.raises(kit.PayloadError, match="request 'r'"):
            await run.ask(request, bad)
        await run.send(signal, value)
        reply = await run.ask(request, value)
        await box.crash()
        assert exactly([reply, await run.latest(feed), *await box.finish(run)]) == exactly([value] * 5)


async def test_a_workflows_bad_result_fails_only_its_own_run():
    @kit.workflow
    async def flow(good: bool) -> int:
        await kit.sleep(1)
        return 1 if good else "one"

    async with Sandbox([flow]) as box:
        bad, good = await box.start(flow(False)), await box.start(flow(True))
        with pytest.raises(kit.PayloadError, match=r"the result of flow\(\) does not fit int"):
            await box.finish(bad)
        assert await box.finish(good) == 1


@dataclasses.dataclass
class Taxed:
    net: Decimal
    tax: Decimal = Decimal(0)

    def __post_init__(self):
        self.tax = (self.net / 10).quantize(Decimal("0.01"))


async def test_a_value_that_depends_on_its_makers_context_is_refused():
    @kit.step
    async def price() -> Taxed:
        decimal.setcontext(decimal.Context(rounding=decimal.ROUND_HALF_UP))
        return Taxed(Decimal("1.25"))

    @kit.workflow
    async def invoice(line: Taxed) -> None: ...

    for seen in await seen_by_workflow(price):
        assert isinstance(seen, kit.PayloadError) and "$.tax" in str(seen)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP), pytest.raises(kit.PayloadError, match=r"\$\.tax"):
        invoice(Taxed(Decimal("1.25")))


@pytest.mark.parametrize("constant", [math.nan, "a constant", b"a constant", 10**12])
async def test_the_first_run_shares_no_object_with_the_step_since_replay_cannot(constant):
    assert [seen is constant for seen in await seen_by_workflow(returning(constant))] == [False, False]


async def test_a_value_that_changes_while_its_thread_checks_it_is_checked_again():
    @dataclasses.dataclass
    class Stock:
        count: int

        def __post_init__(self):
            if threading.current_thread() is not threading.main_thread():
                cache.count = 4  # As a task might, between the encoding and the comparison.

    cache = Stock(5)

    @kit.step
    def look() -> Stock:
        return cache

    assert await seen_by_workflow(look) == (cache, cache)
