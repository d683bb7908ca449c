"""Types and helpers for the tests of values."""

import dataclasses
import enum
from collections import deque
from typing import Any, NamedTuple, TypedDict

import attrs
import msgspec
import pydantic

import kit
from kit.testing import Sandbox

from ..support import DAY


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: Any = None


class Order(msgspec.Struct, rename="camel"):
    order_id: int
    extra: Any = None


@attrs.define
class Parcel:
    weight: int
    extra: Any = None


class User(pydantic.BaseModel):
    age: int = pydantic.Field(alias="Age")
    extra: Any = None


class Pair(NamedTuple):
    left: int
    right: str


class Row(TypedDict):
    key: tuple[int, int]


def exactly(value):
    """A form that is equal only for values that the value rule calls the same. It shares no code with kit."""
    if isinstance(value, dict):
        inside = [exactly(pair) for pair in value.items()]
    elif isinstance(value, set | frozenset):
        inside = sorted(repr(exactly(member)) for member in value)
    elif isinstance(value, list | tuple | deque):
        inside = [getattr(value, "maxlen", None), *map(exactly, value)]
    elif isinstance(value, pydantic.BaseModel):
        inside = [exactly(dict(value)), sorted(value.model_fields_set)]
    elif dataclasses.is_dataclass(value) or isinstance(value, msgspec.Struct | Parcel):
        inside = [exactly(getattr(value, name)) for name in type(value).__annotations__]
    else:
        inside = repr(value)
    return type(value), inside


def returning(value, annotation=Any, **options):
    async def produce():
        return value

    produce.__annotations__["return"] = annotation
    return kit.step(**options)(produce)


async def seen_by_workflow(step):
    """What the workflow gets from `step`, a value or an exception: the first time, and after a crash."""
    seen = []

    @kit.workflow
    async def flow():
        try:
            seen.append(await step())
        except Exception as error:
            seen.append(error)
        await kit.sleep(DAY)

    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        await box.crash()
        await box.finish(run)
        assert len(box.calls(step)) == 1
        first, replayed = seen
    return first, replayed
