"""`schema()` and `from_json()`."""

from __future__ import annotations

import dataclasses
import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from pydantic.alias_generators import to_camel

import kit
from kit.testing import Sandbox

from .common import Colour, Order, Point, User


@kit.workflow
async def quote(user: User, price: Decimal, scan: bytes, colour: Colour = Colour.RED, *, copies: int = 1) -> Order:
    """Quote for a print job."""
    return Order(copies, [user.age, price, scan, colour.name])


ARGUMENTS = {"user": {"Age": 30}, "price": "1.10", "scan": "AP8="}


def test_the_schema():
    schema = json.loads(json.dumps(quote.schema()))
    given, properties = schema["input"], schema["input"]["properties"]
    assert (given["type"], given["description"]) == ("object", "Quote for a print job.")
    assert (given["required"], given["additionalProperties"]) == (["user", "price", "scan"], False)
    assert properties["scan"] == {"type": "string", "contentEncoding": "base64"}
    assert properties["copies"] == {"type": "integer", "default": 1}
    assert properties["colour"] == {"$ref": "#/$defs/Colour", "default": "red"}
    assert sorted(given["$defs"]["Colour"]["enum"]) == ["blue", "red"]
    assert "Age" in json.dumps([properties["user"], given["$defs"]])
    assert schema["output"]["$defs"]["Order"]["required"] == ["orderId"]


def test_the_schema_of_unions_paths_and_no_annotation():
    @kit.workflow
    async def flow(either: Point | User, path: Path, anything):
        pass

    properties = flow.schema()["input"]["properties"]
    assert len(properties["either"]["anyOf"]) == 2
    assert (properties["path"], properties["anything"]) == ({"type": "string"}, {})


@pytest.mark.parametrize("form", [dict, json.dumps, lambda it: json.dumps(it).encode()])
async def test_from_json_makes_the_same_call(form):
    async with Sandbox([quote]) as box:
        await box.start(quote(User(Age=30), Decimal("1.10"), b"\0\xff"), id="q")
        result = await box.run(quote.from_json(form(ARGUMENTS)), id="q")
    assert result == Order(1, [30, Decimal("1.10"), b"\0\xff", "RED"])


async def test_from_json_keeps_offsets_and_picks_the_member_of_a_union():
    @kit.workflow
    async def flow(at: datetime, either: Point | User) -> list[str]:
        return [at.isoformat(), type(either).__name__]

    async with Sandbox([flow]) as box:
        call = flow.from_json({"at": "2030-01-01T12:00:00+02:00", "either": {"Age": 1}})
        assert await box.run(call) == ["2030-01-01T12:00:00+02:00", "User"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (ARGUMENTS | {"copies": "2"}, "argument 'copies' of quote"),
        (ARGUMENTS | {"colour": "green"}, "argument 'colour' of quote"),
        (ARGUMENTS | {"user": {}}, "argument 'user' of quote"),
        (ARGUMENTS | {"copys": 2}, "no parameter 'copys'"),
        ({"user": {"Age": 30}}, "needs the argument 'price'"),
        ("[1]", "must be a JSON object"),
        ("{", "must be a JSON object"),
        (b'{"\xff": 1}', "must be a JSON object"),
    ],
)
def test_from_json_refuses_what_does_not_fit(arguments, message):
    with pytest.raises(kit.PayloadError, match=message):
        quote.from_json(arguments)


def test_an_annotation_that_cannot_be_resolved_says_so():
    @kit.workflow
    async def flow(value: Missing):  # noqa: F821
        pass

    with pytest.raises(kit.UsageError, match="cannot resolve the annotation 'Missing'"):
        flow(1)


@dataclasses.dataclass
class Refund:
    amount: int
    in_full: bool = False


class RefundModel(pydantic.BaseModel):
    amount: int
    in_full: bool = False
    card_no: int = pydantic.Field(0, alias="cardNo")
    card_nos: int = 0


@pytest.mark.parametrize("kind", [Refund, RefundModel])
def test_a_misspelt_optional_field_is_refused_and_a_foreign_one_is_ignored(kind):
    @kit.workflow
    async def refund(claims: list[kind]) -> None: ...

    for key in ("in_ful", "in_fulll", "in_flul", "inFull", "in-full"):
        with pytest.raises(kit.PayloadError, match=f"no field '{key}'; write 'in_full'"):
            refund.from_json({"claims": [{"amount": 1, key: True}]})
    refund.from_json({"claims": [{"amount": 1, "created": 5, "cardNo": 7}]}).close()


class Approval(pydantic.BaseModel):
    approved_at: str = ""
    line1: str = ""
    address: str = ""
    id: int = 0
    card_no: int = pydantic.Field(0, alias="card")
    zip_code: str = pydantic.Field("", validation_alias=pydantic.AliasChoices("zip", "zipCode"))


@kit.workflow
async def approve(approval: Approval) -> None: ...


@pytest.mark.parametrize("key", ["approved_by", "line2", "address2", "uid", "zipCode", "cardNo"])
def test_a_key_that_is_only_like_a_field_is_accepted(key):
    approve.from_json({"approval": {key: "x"}}).close()
    with pytest.raises(kit.PayloadError, match="no field 'Card'; write 'card'"):
        approve.from_json({"approval": {key: "x", "Card": 1}})


@pydantic.dataclasses.dataclass
class Delivery:
    by_air: bool = pydantic.Field(False, alias="byAir")


class Basket(pydantic.BaseModel, alias_generator=to_camel):
    dry_run: bool = False
    line_items: list[Refund] = []
    delivery: Delivery | None = None


def test_a_key_is_compared_with_the_names_that_pydantic_accepts():
    @kit.workflow
    async def buy(basket: Basket) -> None: ...

    buy.from_json({"basket": {"dryRun": True, "delivery": {"byAir": True}}}).close()
    with pytest.raises(kit.PayloadError, match="no field 'dry_run'; write 'dryRun'"):
        buy.from_json({"basket": {"dry_run": True}})
    with pytest.raises(kit.PayloadError, match="no field 'inFull'; write 'in_full'"):
        buy.from_json({"basket": {"lineItems": [{"amount": 1, "inFull": True}]}})


@dataclasses.dataclass
class Charge:
    amount: int


def test_a_misspelt_key_does_not_choose_another_member_of_a_union():
    @kit.workflow
    async def settle(what: Refund | Charge) -> None: ...

    @kit.workflow
    async def settle_or_note(what: Refund | Point) -> None: ...

    with pytest.raises(kit.PayloadError, match="could be Refund or Charge"):
        settle.from_json({"what": {"amount": 1, "in_ful": True}})
    with pytest.raises(kit.PayloadError, match="write 'in_full'"):
        settle_or_note.from_json({"what": {"amount": 1, "in_ful": True}})
