"""What counts as the same arguments, and a step's own copy of them."""

import dataclasses
import math
import re
import threading
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

import kit
from kit.testing import Sandbox, replay

from .common import Colour, Order, Pair, Parcel, Point, User


class Client:
    def __init__(self):
        self.lock = threading.Lock()


@kit.step
async def take(value=None, limit=10):
    pass


async def replays(recorded, today):
    """Whether a run that made the call `recorded()` goes on under code that makes the call `today()`."""

    def making(call):
        @kit.workflow
        async def flow():
            await call()

        return flow

    async with Sandbox([flow := making(recorded)]) as box:
        history = await (await box.start(flow())).history()
    try:
        await replay(history, [making(today)])
    except kit.RunBlocked as blocked:
        assert "with other arguments" in str(blocked)
        return False
    return True


@dataclasses.dataclass
class GrownPoint:
    y: object
    x: int
    z: int = 0
    tags: list[str] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    ("recorded", "today"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({1: "a", (2,): "b"}, {(2,): "b", 1: "a"}),
        ({0, 8, 16}, {16, 8, 0}),
        (math.nan, float("nan")),
        (Point(1, 2), GrownPoint(2, 1)),
        ([Point(2**80, "\ud800")], [GrownPoint("\ud800", 2**80)]),
        (User(Age=1), User(Age=1, extra=None)),
        (Client(), Client()),
        ([Point(1, Client())], [Point(1, Client())]),
    ],
)
async def test_the_same(recorded, today):
    assert await replays(lambda: take(recorded), lambda: take(today))


async def test_keywords_and_defaults_make_no_difference():
    @kit.step(name="take")
    async def grown(verbose=False, value=None):
        pass

    assert await replays(lambda: take(1), lambda: take(limit=10, value=1))
    assert await replays(lambda: take(2**80), lambda: grown(value=2**80))
    assert not await replays(lambda: take(1), lambda: take(limit=1))


@pytest.mark.parametrize(
    ("recorded", "today"),
    [
        (1, True),
        (1, 1.0),
        (1, "1"),
        ("a", b"a"),
        (0, None),
        (2**80, 2**80 + 1),
        ("\ud800", "\ud801"),
        ([1, 2], [2, 1]),
        ([[1], 2], [[1, 2]]),
        ({1: "a"}, {"1": "a"}),
        ({1: "a", 2: "b"}, {1: "b", 2: "a"}),
        ({1, 2}, {1, 3}),
        (Decimal("1.10"), Decimal("1.11")),
        (datetime(2030, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))),
        (Path("a"), Path("b")),
        (Colour.RED, Colour.BLUE),
        (Point(1), Point(1, 0)),
        (GrownPoint(1, 1), GrownPoint(1, 1, False)),
        (Order(1, [1]), Order(1, [2])),
        (Parcel(1), Parcel(2)),
        (User(Age=1), User(Age=2)),
        (deque([1]), deque([2])),
        ([Client(), 1], [Client(), 2]),
        (Client(), threading.Lock()),
    ],
    ids=lambda it: type(it).__name__,
)
async def test_different(recorded, today):
    assert await replays(lambda: take(recorded), lambda: take(recorded))
    assert not await replays(lambda: take(recorded), lambda: take(today))


async def test_self_counts_by_its_type_and_is_shared():
    @dataclasses.dataclass
    class Service:
        calls: int = 0

        @kit.step
        async def ping(self):
            self.calls += 1

    service = Service()
    assert await replays(service.ping, service.ping)
    assert service.calls == 1


class Search(pydantic.BaseModel):
    pattern: re.Pattern


async def test_a_runs_id_never_joins_another_call():
    @kit.workflow
    async def flow(limit: float, search: Search | None = None):
        pass

    async with Sandbox([flow]) as box:
        await box.start(flow(1), id="plain")
        await box.start(flow(1.0, search=None), id="plain")
        await box.start(flow(1, Search(pattern="a")), id="opaque")
        await box.start(flow(1, Search(pattern="a")), id="opaque")
        for id in ("plain", "opaque"):
            with pytest.raises(kit.RunExists):
                await box.start(flow(1, Search(pattern="b")), id=id)


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    items: list


def in_a_cycle(items):
    holder = {"items": items}
    holder["self"] = holder
    return holder


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda items: items, lambda it: it),
        (lambda items: ({"k": items},), lambda it: it[0]["k"]),
        (lambda items: Pair(items, ""), lambda it: it.left),
        (lambda items: deque([items]), lambda it: it[0]),
        (lambda items: OrderedDict(k=items), lambda it: it["k"]),
        (lambda items: defaultdict(list, k=items), lambda it: it["k"]),
        (lambda items: Point(1, items), lambda it: it.y),
        (Sealed, lambda it: it.items),
        (lambda items: Order(1, items), lambda it: it.extra),
        (lambda items: Parcel(1, items), lambda it: it.extra),
        (lambda items: User(Age=1, extra=items), lambda it: it.extra),
        (in_a_cycle, lambda it: it["self"]["items"]),
    ],
)
async def test_each_attempt_gets_its_own_data_and_the_same_clients(wrap, unwrap):
    client, given = Client(), []

    @kit.step(retry=2)
    async def mutate(value):
        given.append(list(unwrap(value)))
        unwrap(value).append("changed")
        if kit.current().attempt == 1:
            raise ConnectionError

    @kit.workflow
    async def flow():
        items = [client]
        await mutate(wrap(items))
        return len(items)

    async with Sandbox([flow]) as box:
        assert await box.run(flow()) == 1
    assert given == [[client], [client]]


async def test_copying_runs_no_constructor_and_leaves_private_clients_alone():
    class Cents(msgspec.Struct):
        amount: int

        def __post_init__(self):
            self.amount *= 100

    class Account(pydantic.BaseModel):
        _client: Client = pydantic.PrivateAttr(default_factory=Client)

    account = Account()

    @kit.step
    async def charge(price, given):
        return [price.amount, given._client is account._client]

    @kit.workflow
    async def flow():
        return await charge(Cents(5), account)

    async with Sandbox([flow]) as box:
        assert await box.run(flow()) == [500, True]
