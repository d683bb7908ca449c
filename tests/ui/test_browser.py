"""The pages in real headless Chromium, mounted under a prefix."""

import shutil
from datetime import timedelta

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse

from kit.testing import Sandbox
from kit.ui import dashboard
from tests.cli import shop
from tests.conftest import missing

from . import screenshot
from .browser import chromium, serving
from .conftest import PREFIX

expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def database(sqlite_path):
    """What a browser does is the same on either database; `test_http.py` runs on both."""
    return sqlite_path


@pytest.fixture(scope="module")
async def browser():
    if shutil.which("chromium") is None:
        missing("chromium is not on PATH")
    async with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser, app):
    """Open on the list of runs. A script error, a breach of the page's policy or an alert fails the test."""
    faults = []
    async with serving(app) as url, await browser.new_context(base_url=f"{url}{PREFIX}/") as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda it: "Content Security Policy" in it.text and faults.append(it.text))
        await page.goto(f"{url}{PREFIX}")
        yield page
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def has_status(page, status):
    await expect(page.locator(".name .badge")).to_have_text(status)


async def test_the_list_updates_live_and_filters(engine, page):
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    await engine.run(shop.echo(1), id="fine")
    await shop.failed(engine, shop.complain("no luck"), "broken")
    ids = page.locator("tbody a.id")
    await expect(ids).to_have_text(["broken", "fine"])

    await ids.last.focus()
    await engine.run(shop.pay(1), id="paid")
    await expect(ids).to_have_text(["paid", "broken", "fine"])
    await expect(ids.last).to_be_focused()

    await page.get_by_role("link", name="completed 2").click()
    await expect(ids).to_have_text(["paid", "fine"])
    await page.get_by_label("Workflow").fill("echo")
    await page.keyboard.press("Enter")
    await expect(ids).to_have_text(["fine"])
    await expect(page.locator(".counts [aria-current]")).to_have_text("completed 1")


async def test_a_run_is_found_read_and_signalled_by_keyboard(engine, page):
    run = await shop.in_review(engine, "o-1", 42)
    await page.keyboard.type("/o-1\n")
    await page.wait_for_url("**/run?id=o-1")
    await page.keyboard.type("jjjjk\n")
    await expect(page.get_by_text('"charged 42"')).to_be_visible()

    await button(page, "Send signal").press("Enter")
    await expect(page.get_by_label("Signal", exact=True)).to_have_value("review")
    await page.keyboard.press("Tab")
    await page.keyboard.type('{"approved": true}')
    await button(page, "Send").press("Enter")
    assert await run.result() is True
    await has_status(page, "completed")


async def test_an_update_keeps_open_rows_and_what_is_being_typed(engine, page):
    run = await shop.in_review(engine, "o-1", 42)
    await page.goto("run?id=o-1")
    await page.locator("details.child summary").click()
    await button(page, "Send signal").click()
    await page.get_by_label("Value").fill("{half")
    await run.pause()
    await has_status(page, "paused")
    await expect(page.get_by_text('"charged 42"')).to_be_visible()
    await expect(page.get_by_label("Value")).to_be_focused()

    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    await expect(page.get_by_label("Value")).to_have_value("{half")


async def test_a_signal_of_the_wrong_type_shows_as_set_aside(engine, page):
    await shop.in_review(engine, "o-1")
    await page.goto("run?id=o-1")
    await button(page, "Send signal").click()
    await page.get_by_label("Value").fill('"yes"')
    await button(page, "Send").click()
    await expect(page.locator("details.set_aside")).to_contain_text("Review")
    await has_status(page, "waiting")


async def test_a_failed_run_is_resumed_or_forked(engine, page, gateway):
    gateway.up = False
    await shop.failed(engine, shop.pay(1), "plain")
    await shop.failed(engine, shop.pay_or_refund(2), "refunded")
    gateway.up = True
    await page.goto("run?id=plain")
    await page.get_by_text("Traceback", exact=True).click()
    await expect(page.locator(".callout pre")).to_contain_text("raise ConnectionError")
    await button(page, "Resume").click()
    await has_status(page, "completed")
    await expect(page.locator(".superseded")).to_contain_text("the gateway is down")

    await page.goto("run?id=refunded")
    await button(page, "Resume").click()
    await expect(page.get_by_role("alert")).to_contain_text("cannot be resumed")
    await page.locator("details.step.errored summary").click()
    await button(page, "Fork from here").click()
    await page.get_by_label("New id").fill("again")
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("again")
    await expect(page.locator(".callout pre")).to_have_text('"charged 2"')


@pytest.mark.parametrize(("action", "status"), [("Cancel", "cancelled"), ("Terminate", "terminated")])
async def test_closing_a_run_asks_first(engine, page, action, status):
    run = await shop.in_review(engine, "o-1")
    await page.goto("run?id=o-1")
    await button(page, action).click()
    await page.keyboard.press("Enter")  # The focus starts on Back.
    await expect(page.get_by_role("dialog")).to_have_count(0)
    assert (await run.info()).status == "waiting"
    await button(page, action).click()
    await button(page, f"{action} the run").click()
    await has_status(page, status)


async def test_any_id_can_be_opened_and_acted_on(engine, page):
    for id in shop.ODD_IDS:
        run = await engine.start(shop.echo(1), id=id, delay=3600)
        await page.goto("./")
        await page.locator("tbody a.id").first.click()
        await button(page, "Pause").click()
        await has_status(page, "paused")
        assert await page.locator("h1").text_content() == id
        assert (await run.info()).status == "paused"


async def test_names_values_and_errors_stay_text(engine, page):
    await shop.failed(engine, shop.complain(shop.ACTIVE_TEXT), shop.ACTIVE_TEXT)
    await engine.schedule(shop.ACTIVE_TEXT, shop.echo(1), cron="0 3 29 2 *")
    await engine.start(shop.echo(1), queue=shop.ACTIVE_TEXT)
    for name in ("Queues", "Schedules", "Runs", "[bold]"):
        await page.get_by_role("link", name=name).click()
        await expect(page.locator("main")).to_contain_text("\\u202e <script>alert(1)</script>\"'><img src=x>")
        assert await page.locator("main :is(script, img)").count() == 0


async def test_a_form_on_another_origin_cannot_act(engine, page):
    run = await shop.in_review(engine, "o-1")
    form = f'<form method=post action="{page.url}run?id=o-1"><button name=action value=terminate>Go</button></form>'
    async with serving(HTMLResponse(form)) as other:
        await page.goto(other)
        await button(page, "Go").click()
        await expect(page.locator("body")).to_contain_text("only from the dashboard's own pages")
    assert (await run.info()).status == "waiting"


async def test_the_page_says_when_it_is_not_live(engine, page):
    await page.route("**/*", lambda route: route.abort())
    await expect(button(page, "Offline")).to_be_visible()
    await page.unroute("**/*")
    await button(page, "Live").click()
    await expect(button(page, "Frozen")).to_be_visible()


async def test_both_schemes_load_only_from_the_dashboard(page):
    home, requests, colours = page.url, [], set()
    page.on("request", lambda request: requests.append(request.url))
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        await page.reload()
        colours.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    assert {url.startswith(home) for url in requests} == {True}


async def test_the_waterfall_is_to_scale_except_for_long_waits(browser):
    async with Sandbox([screenshot.fulfil_order, screenshot.ship_parcel]) as box:
        run = await box.start(screenshot.fulfil_order(2), id="o")
        await box.advance(timedelta(days=2))
        await run.send(screenshot.approval, {})
        await box.advance(timedelta(hours=1))
        async with serving(dashboard(box.engine, lambda _: True)) as url, await browser.new_page() as page:
            await page.goto(f"{url}/run?id=o")
            stock, risk, charge = [
                await page.locator("summary", has_text=name).first.locator("rect").bounding_box()
                for name in ("reserve_stock", "score_risk", "charge_card")
            ]
            assert stock["x"] == risk["x"]
            assert risk["width"] / stock["width"] == pytest.approx(2.3 / 1.4, rel=0.02)
            assert 0 < charge["x"] - (risk["x"] + risk["width"]) < risk["width"]
            await expect(page.locator(".axis text").first).to_have_text("1d 23h")
            await expect(page.locator(".callout p")).to_have_text("a timer due in 23h")
