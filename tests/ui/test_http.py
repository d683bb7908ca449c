"""The dashboard's guards and answers, without a browser."""

import re

import httpx
import pytest
from starlette.responses import RedirectResponse

import kit
from kit.ui import dashboard
from tests.cli import shop
from tests.support.zones import strand_a_schedule

from .conftest import PREFIX

OWN_PAGE = {"sec-fetch-site": "same-origin"}
PATHS = ["/", "/run?id=o-1", "/checkpoint?id=o-1&seq=0", "/queues", "/schedules", "/static/dashboard.css"]


def client_of(app, prefix=""):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://shop.test{prefix}")


@pytest.fixture
async def client(app):
    async with client_of(app, PREFIX) as client:
        yield client


def test_authorize_is_required():
    engine = kit.Engine(":memory:")
    with pytest.raises(TypeError, match="authorize"):
        dashboard(engine)
    with pytest.raises(kit.UsageError, match="authorize="):
        dashboard(engine, authorize=True)


async def test_only_true_allows_a_request(engine):
    run = await shop.in_review(engine, "o-1")

    async def answer(verdict):
        return verdict

    for verdict, code in [(False, 403), (None, 403), ("yes", 403), (RedirectResponse("/login"), 307), (True, 200)]:
        for authorize in (lambda _, it=verdict: it, lambda _, it=verdict: answer(it)):
            async with client_of(dashboard(engine, authorize=authorize)) as client:
                assert {(await client.get(path)).status_code for path in PATHS} == {code}
                if verdict is not True:
                    await client.post("/run?id=o-1", data={"action": "terminate"}, headers=OWN_PAGE)
    assert (await run.info()).status == "waiting"


async def test_actions_are_posts_from_the_dashboards_own_pages(engine, client):
    run = await shop.in_review(engine, "o-1")
    await client.get("/run?id=o-1&action=pause", headers=OWN_PAGE)
    for headers in (
        {},
        {"origin": "null"},
        {"origin": "http://other.test"},
        {"origin": "http://shop.test:81"},
        {"sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site", "origin": "http://shop.test"},
    ):
        assert (await client.post("/run?id=o-1", data={"action": "pause"}, headers=headers)).status_code == 403
    assert (await run.info()).status == "waiting"
    allowed = await client.post("/run?id=o-1", data={"action": "pause"}, headers={"origin": "http://shop.test"})
    assert allowed.status_code == 303
    assert (await run.info()).status == "paused"
    assert "frame-ancestors 'none'" in allowed.headers["content-security-policy"]


async def test_bad_input_gets_a_page_that_explains(engine, client):
    await engine.run(shop.echo(1), id="done")
    for path, form, code, message in [
        ("/run?id=nobody", None, 404, "there is no run"),
        ("/run", None, 400, "non-empty"),
        ("/run?id=%00", None, 400, "NUL"),
        ("/run?id=done&before=-1", None, 400, "whole number"),
        ("/?status=done", None, 400, "must be one of"),
        ("/checkpoint?id=done&seq=9", None, 404, "no checkpoint 9"),
        ("/run?id=done", "action=delete", 400, "there is no action"),
        ("/run?id=done", "action=pause", 409, "cannot be paused"),
        ("/run?id=done", "action=fork&at=x", 400, "whole number"),
        ("/run?id=done", "action=send&signal=s&value=%ff", 400, "cannot be read"),
        ("/run?id=done", "value=" + "x" * 5_000_000, 400, "kit send"),
    ]:
        response = await client.request("POST" if form else "GET", path, content=form, headers=OWN_PAGE)
        assert (response.status_code, message in response.text) == (code, True), path


async def test_a_closed_engine_is_reported():
    async with kit.Engine(":memory:") as engine:
        app = dashboard(engine, authorize=lambda _: True)
    async with client_of(app) as client:
        assert (await client.get("/")).status_code == 503


async def test_huge_values_and_errors_are_cut_and_can_be_had_whole(engine, client):
    await engine.run(shop.echo(list(range(100_000))), id="big")
    await shop.failed(engine, shop.complain("x" * 50_000 + "END"), "loud")
    for id in ("big", "loud"):
        page = (await client.get("/run", params={"id": id})).text
        assert len(page) < 60_000
        assert f"./checkpoint?id={id}&amp;seq=2" in page
    whole = await client.get("/checkpoint?id=big&seq=2&part=value")
    assert whole.json() == list(range(100_000))
    assert whole.headers["content-type"].startswith("text/plain")
    assert "x" * 50_000 + "END" in (await client.get("/checkpoint?id=loud&seq=2&part=error")).text


async def test_long_lists_and_timelines_come_in_pages(engine, client, monkeypatch):
    monkeypatch.setattr("kit.ui._app._RUNS", 2)
    monkeypatch.setattr("kit.ui._app._CHECKPOINTS", 2)
    for id in "abc":
        await engine.run(shop.pay(1), id=id)

    async def found(pattern, path):
        return re.findall(pattern, (await client.get(path)).text)

    assert await found(r'data-row href="./run\?id=(\w)', "/") == ["c", "b"]
    assert await found(r'rel="next" href="(.*?)"', "/?workflow=pay") == ["./?workflow=pay&amp;after=b"]
    assert await found(r'data-row href="./run\?id=(\w)', "/?after=b") == ["a"]
    assert await found(r'<details data-key="(\d)', "/run?id=a") == ["2", "3"]
    assert await found(r'before=(\d)">Earlier', "/run?id=a") == ["2"]
    assert await found(r'<details data-key="(\d)', "/run?id=a&before=2") == ["0", "1"]


async def test_a_schedule_whose_zone_is_missing_says_so(sqlite_path):
    await strand_a_schedule(sqlite_path, shop.echo(1))
    async with kit.Engine(sqlite_path) as engine, client_of(dashboard(engine, authorize=lambda _: True)) as client:
        assert "an engine lacks the time zone" in (await client.get("/schedules")).text
