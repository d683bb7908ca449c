import asyncio
import math
import os
import unicodedata
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import kit
from kit.testing import replay

from ..support.zones import RARE_ZONE, strand_a_schedule
from . import shop


def ids(outcome):
    return [run["id"] for run in outcome.json]


async def test_list_filters_and_pages(engine, command):
    await engine.run(shop.echo(1), id="first")
    await shop.failed(engine, shop.complain("no luck"), "second")
    await shop.in_review(engine, "third")
    (child,) = await engine.list(parent="third")

    assert ids(await command("list", "--json")) == [child.id, "third", "second", "first"]
    assert ids(await command("list", "--json", "-s", "failed", "-s", "waiting")) == ["third", "second"]
    assert ids(await command("list", "--json", "--workflow", "echo")) == ["first"]
    assert ids(await command("list", "--json", "--parent", "third")) == [child.id]
    page = await command("list", "--json", "--limit", 2)
    assert "--after=third" in page.err
    assert ids(await command("list", "--json", "--after=third")) == ["second", "first"]
    lines = (await command("list")).out.splitlines()
    assert lines[2].split()[:3] == ["third", "order", "waiting"]
    assert lines[2].endswith("signal 'review'")
    assert lines[3].endswith("ValueError: no luck")


async def test_show_says_what_a_run_waits_for(engine, command):
    await shop.in_review(engine, "o-1", 42)
    (child,) = await engine.list(parent="o-1")
    summary, timeline, children = (await command("show", "o-1")).out.split("\n\n")
    assert "Waiting for  signal 'review'" in summary
    assert '{"amount": 42}' in timeline
    assert '"charged 42"' in timeline
    assert child.id in children

    shown = (await command("show", "o-1", "--json")).json
    assert shown["run"]["status"] == "waiting"
    assert [it["kind"] for it in shown["history"]] == ["created", "started", "child"]
    assert [it["id"] for it in shown["children"]] == [child.id]


async def test_show_lists_unfinished_calls(engine, command):
    await engine.start(shop.oversee(), id="boss")
    async with asyncio.timeout(30):
        while not (children := await engine.list(parent="boss")):
            await asyncio.sleep(0.01)
    (call,) = (await command("show", "boss", "--json")).json["open_calls"]
    assert (call["kind"], call["name"], call["run_id"]) == ("child", "order", children[0].id)
    (line,) = [it for it in (await command("show", "boss")).out.splitlines() if it.endswith("unfinished")]
    assert children[0].id in line


async def test_show_says_why_a_run_failed_and_what_to_do(engine, command, gateway):
    gateway.up = False
    await shop.failed(engine, shop.pay(5), "pay 1")
    shown = (await command("show", "pay 1")).out
    assert 'raise ConnectionError("the gateway is down")' in shown
    assert shown.endswith("kit resume 'pay 1'\n")


async def test_show_cuts_long_values_and_timelines_but_can_give_all(engine, command):
    await engine.run(shop.echo("x" * 100_000 + "END"), id="big")
    brief = (await command("show", "big")).out
    assert len(brief) < 4000
    assert "--checkpoint 2" in brief
    assert "x" * 100_000 + "END" in (await command("show", "big", "--checkpoint", 2)).out
    assert "0 to 2, not 3" in (await command("show", "big", "--checkpoint", 3)).err

    run = await engine.start(shop.order(1), id="long", delay=3600)
    for _ in range(59):
        await run.send(shop.review, shop.Review(True))
    assert "10 left out" in (await command("show", "long")).out
    assert (await command("show", "long", "--all")).out.count("(unread)") == 59


async def test_ids_values_and_errors_stay_text(engine, command):
    await shop.failed(engine, shop.complain(shop.ACTIVE_TEXT), shop.ACTIVE_TEXT)
    for arguments in (["list"], ["show", shop.ACTIVE_TEXT], ["cancel", shop.ACTIVE_TEXT], ["pause", shop.ACTIVE_TEXT]):
        _, out, err = await command(*arguments)
        assert "[bold]x[/nope] :smile: \\" in out + err
        assert {it for it in out + err if unicodedata.category(it) in ("Cc", "Cf")} == {"\n"}
    listed = await command("list", "--json")
    assert listed.out.isascii()
    assert ids(listed) == [shop.ACTIVE_TEXT]


async def test_any_id_can_be_shown(engine, command):
    for id in shop.ODD_IDS:
        await engine.run(shop.echo(id), id=id)
        assert (await command("show", "--json", "--", id)).json["history"][-1]["value"] == id


async def test_json_holds_values_that_json_lacks(engine, command):
    cases = [
        (b"\xff\x00", "/wA="),
        ([math.nan, -math.inf], ["NaN", "-Infinity"]),
        ({10, 9, "a"}, [9, 10, "a"]),
        ({1: "a", (2, 3): "b", None: "c"}, {"1": "a", "[2, 3]": "b", "null": "c"}),
        ({1: "number", "1": "text"}, [[1, "number"], ["1", "text"]]),
        (Decimal("1.10"), "1.10"),
        (datetime(2030, 1, 2, tzinfo=UTC), "2030-01-02T00:00:00+00:00"),
        (timedelta(seconds=90), "PT90S"),
        (2**70, 2**70),
        (2**20_000, hex(2**20_000)),
        ("\ud800", "\ud800"),
    ]
    await engine.run(shop.echo([value for value, _ in cases]), id="odd")
    assert (await command("show", "odd", "--json")).json["history"][-1]["value"] == [shown for _, shown in cases]
    assert (await command("show", "odd", "-c", 2)).code == 0


async def test_an_export_replays(engine, command, tmp_path):
    run = await shop.in_review(engine, "o-1")
    await command("export", "o-1", "-o", "saved.json")
    assert (await command("export", "o-1")).out == (tmp_path / "saved.json").read_text()
    assert os.stat("saved.json").st_mode & 0o077 == 0
    assert kit.History.load("saved.json") == await run.history()
    await replay("saved.json", shop.workflows)
    with pytest.raises(kit.RunBlocked):
        await replay("saved.json", [shop.order_that_refunds_first])


async def test_a_schedule_whose_zone_is_missing_says_so(database, command):
    await strand_a_schedule(database, shop.echo(1))
    assert f"nightly: it is held up, because an engine lacks the time zone '{RARE_ZONE}'" in (
        (await command("schedules", "--db", database)).out
    )
    assert RARE_ZONE in (await command("schedules", "--db", database, "--json")).json[0]["error"]


async def test_schedules_and_queues(engine, command):
    await engine.schedule("nightly", shop.echo(1), cron="0 3 29 2 *", tz="Europe/Berlin")
    await engine.start(shop.echo(1), queue="nobody's")
    assert "nightly  echo      0 3 29 2 * (Europe/Berlin)  in " in (await command("schedules")).out
    assert (await command("schedules", "--json")).json[0]["tz"] == "Europe/Berlin"
    assert (await command("queues", "--json")).json == [
        {"name": "default", "engines": 1, "running": 0, "queued": 0},
        {"name": "nobody's", "engines": 0, "running": 0, "queued": 1},
    ]
    assert (await command("queues")).out.splitlines()[2].split() == ["nobody's", "0", "0", "1"]
