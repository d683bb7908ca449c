"""The value rule on random values, each with an annotation that fits it, one that may not, and none."""

import math
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from random import Random
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

import kit
from kit.testing import Sandbox

from .common import Colour, Order, Parcel, Point, User, exactly, returning

ZONES = [None, UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(minutes=330))]
LEAVES = {
    type(None): lambda random: None,
    bool: lambda random: random.random() < 0.5,
    int: lambda random: random.choice([0, 1, -1, 2**63, 2**64, -(2**70)]),
    float: lambda random: random.choice([0.0, -0.0, 1.0, 0.1, math.inf, math.nan]),
    str: lambda random: random.choice(["", "1", "é", "\udc80", "2030-01-01T00:00:00Z", "YQ=="]),
    bytes: lambda random: random.randbytes(random.choice([0, 1, 16])),
    Decimal: lambda random: Decimal(random.choice(["1", "1.0", "-0", "1E+30"])),
    UUID: lambda random: UUID(int=random.getrandbits(128)),
    datetime: lambda random: datetime(2030, 10, 27, 2, 30, fold=random.randrange(2), tzinfo=random.choice(ZONES)),
}
RECORDS = {Point: Point, Order: Order, Parcel: Parcel, User: lambda age, extra: User(Age=age, extra=extra)}


def shape(random, depth, standard):
    """An annotation, and a maker of its values. With `standard`, none of a user's classes."""
    leaf = random.choice(list(LEAVES))
    kind = random.choice([leaf, list, tuple, dict, set, Any, *([] if standard else [Colour, *RECORDS])])
    if depth == 0 or kind is leaf:
        return leaf, lambda: LEAVES[leaf](random)
    if kind is Colour:
        return Colour, lambda: random.choice(list(Colour))
    if kind is Any:
        return Any, lambda: shape(random, depth - 1, True)[1]()
    inner, make = shape(random, depth - 1, standard or kind in RECORDS)

    def some():
        return range(random.choice([0, 1, 2, 14]))

    if kind is list:
        return list[inner], lambda: [make() for _ in some()]
    if kind is tuple:
        return tuple[leaf, inner], lambda: (LEAVES[leaf](random), make())
    if kind is dict:
        return dict[leaf, inner], lambda: {LEAVES[leaf](random): make() for _ in some()}
    if kind is set:
        return set[leaf], lambda: {LEAVES[leaf](random) for _ in some()}
    return kind, lambda: RECORDS[kind](random.randrange(9), make())


@pytest.mark.parametrize("seed", range(20))
async def test_a_value_comes_back_exactly_or_is_refused(seed):
    random, cases = Random(seed), []
    for _ in range(40):
        standard = random.random() < 0.5
        annotation, make = shape(random, 3, standard)
        value, other = make(), shape(random, 1, False)[0]
        cases += [(value, annotation, True), (value, Any, standard)]
        if "float" not in str(other):  # That asks for a conversion.
            cases.append((value, other, False))
    lives = []

    @kit.workflow
    async def flow():
        lives.append(await kit.fan_out(returning(value, annotation)() for value, annotation, _ in cases))

    async with Sandbox([flow]) as box:
        await box.run(flow())
    first, replayed = lives  # Leaving the sandbox replays the run.
    for (value, annotation, must_fit), *outcomes in zip(cases, first, replayed, strict=True):
        for outcome in outcomes:
            if outcome.status == "completed":
                assert exactly(outcome.value) == exactly(value), annotation
            else:
                assert isinstance(outcome.error, kit.PayloadError)
                assert not must_fit, (value, annotation, outcome.error)
