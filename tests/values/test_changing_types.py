"""Stored values under code that has changed, or that is not there at all."""

import dataclasses
import subprocess
import sys
import textwrap

import msgspec
import pydantic
import pytest

import kit
from kit.testing import Sandbox

go = kit.Signal("go")
DEFINERS = {
    "Struct": lambda fields: msgspec.defstruct("Item", fields),
    "dataclass": lambda fields: dataclasses.make_dataclass("Item", fields),
    "model": lambda fields: pydantic.create_model("Item", **{name: (*rest, ...)[:2] for name, *rest in fields}),
}


def deployed(Item):
    @kit.step
    async def load(given: Item) -> Item:
        return given

    @kit.workflow
    async def flow(given: Item) -> list:
        loaded = await load(given)
        await go.receive()
        return [loaded.name, getattr(loaded, "size", None)]

    return flow


@pytest.mark.parametrize("define", DEFINERS.values(), ids=DEFINERS)
async def test_a_new_default_is_filled_in_and_a_renamed_field_blocks(define, open_box):
    Item = define([("name", str)])
    async with open_box([flow := deployed(Item)]) as box:
        for id in ("grown", "renamed"):
            await box.start(flow(Item(name="a")), id=id)

    async def finish(id, fields):
        async with open_box([deployed(define(fields))]) as box:
            run = await box.engine.get(id)
            await run.send(go, idempotency_key="once")
            return await box.finish(run)

    assert await finish("grown", [("name", str), ("size", int, 3)]) == ["a", 3]
    with pytest.raises(kit.RunBlocked, match=r"(?s)argument 'given' of flow\(\) does not fit Item.*title"):
        await finish("renamed", [("title", str)])
    assert await finish("renamed", [("name", str)]) == ["a", None]


WRITER = """
    import asyncio, dataclasses, enum, kit

    class Kind(enum.Enum):
        HARD = "hard"

    class Declined(ConnectionError):
        pass

    @dataclasses.dataclass
    class Card:
        number: tuple[int, ...]
        kind: Kind

    @kit.workflow
    async def pay(card: Card):
        error = Declined("no funds")
        error.kind, error.code = card.kind, 51
        raise error

    async def main():
        async with kit.Engine("app.db", [pay]) as engine:
            await asyncio.gather(engine.run(pay(Card((4, 2), Kind.HARD)), id="pay"), return_exceptions=True)
"""


async def test_reading_stored_data_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "payments_app.py").write_text(textwrap.dedent(WRITER))
    script = f"import sys; sys.path += {sys.path!r}; import asyncio, payments_app; asyncio.run(payments_app.main())"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)

    async with kit.Engine(tmp_path / "app.db") as engine:
        run = await engine.get("pay")
        assert (await run.history())[0].value == {"card": {"number": [4, 2], "kind": "hard"}}
        assert "Declined: no funds" in (await engine.list())[0].error
        with pytest.raises(ConnectionError, match="no funds") as caught:
            await run.result()
    assert (caught.value.original, caught.value.code) == ("payments_app:Declined", 51)
    assert "payments_app" not in sys.modules


@pytest.mark.parametrize("define", DEFINERS.values(), ids=DEFINERS)
@pytest.mark.parametrize(
    ("fields", "result"),
    [([("name", str), ("size", int, 0)], None), ([("name", str)], ["a", None])],
    ids=["renamed", "removed"],
)
async def test_a_renamed_field_never_takes_its_default_in_silence(define, fields, result, sqlite_path):
    Item = define([("name", str), ("count", int, 0)])
    async with Sandbox([flow := deployed(Item)], database=sqlite_path) as box:
        await box.start(flow(Item(name="a", count=0)), id="r")
    async with Sandbox([deployed(define(fields))], database=sqlite_path) as box:
        run = await box.engine.get("r")
        await run.send(go)
        if result is not None:
            assert await box.finish(run) == result
        else:
            with pytest.raises(kit.RunBlocked, match="'count' of Item is gone and 'size' is new"):
                await box.finish(run)


@pytest.mark.parametrize(
    "define",
    [*DEFINERS.values(), lambda fields: msgspec.defstruct("Item", fields, omit_defaults=True)],
    ids=[*DEFINERS, "omit_defaults"],
)
async def test_a_stored_field_keeps_its_value_when_its_default_changes(define, sqlite_path):
    def with_default(size):
        Item = define([("size", int, size)])

        @kit.step
        async def load() -> dict[str, list[Item]]:
            return {"items": [Item()]}

        @kit.workflow
        async def flow() -> int:
            loaded = await load()
            await kit.sleep(1)
            return loaded["items"][0].size

        return flow

    async with Sandbox([flow := with_default(5)], database=sqlite_path) as box:
        await box.start(flow(), id="r")
    async with Sandbox([with_default(10)], database=sqlite_path) as box:
        assert await box.finish(await box.engine.get("r")) == 5
