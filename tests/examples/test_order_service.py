import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

import httpx
import pytest
from order_service.app import create_app, current_engine
from order_service.orders import QUEUE, fulfil
from order_service.shop import Shop

from kit.testing import Sandbox, crash_everywhere

from .programs import EXAMPLES, ROOT

SHIPPED = {"status": "completed", "progress": "shipped", "error": None, "actions": ["reserve", "charge", "ship"]}
EVENTS = ["reserved", "awaiting payment", "paid", "shipped", "completed"]
UNDONE = ["reserve", "charge", "reverse_charge", "release"]


class Client(httpx.AsyncClient):
    async def place(self, order, customer="c1", country="FR"):
        body = {"customer": customer, "item": "kettle", "country": country}
        return (await self.put(f"/orders/{order}", json=body)).status_code

    async def pay(self, order, paid=True, event="e1"):
        body = {"event_id": event, "order_id": order, "paid": paid}
        return (await self.post("/webhooks/payment", json=body)).status_code

    async def show(self, order):
        return (await self.get(f"/orders/{order}")).json()

    async def events(self, order, after=0):
        """Returns when the order has closed."""
        response = await self.get(f"/orders/{order}/events", headers={"Last-Event-ID": str(after)})
        return [json.loads(data) for data in re.findall("^data: (.*)$", response.text, re.MULTILINE)]


def client_of(box, shop):
    app = create_app(shop)
    app.dependency_overrides[current_engine] = lambda: box.engine
    return Client(transport=httpx.ASGITransport(app), base_url="http://test")


@pytest.fixture
def service(tmp_path):
    @asynccontextmanager
    async def open_service():
        shop = Shop(tmp_path / "shop.db")
        async with Sandbox([fulfil], resources=[shop], queues=[QUEUE]) as box, client_of(box, shop) as client:
            yield box, client

    return open_service


async def test_repeated_requests_and_webhooks_ship_once(service):
    async with service() as (box, client):
        assert [await client.place("a"), await client.place("a")] == [202, 202]
        assert [await client.pay("a"), await client.pay("a")] == [204, 204]
        await box.settle()
        assert await client.pay("a") == 204
        assert await client.show("a") == SHIPPED
        assert await client.events("a") == EVENTS
        assert await client.events("a", after=2) == EVENTS[2:]


async def test_bad_requests_are_refused(service):
    async with service() as (box, client):
        await client.place("a")
        assert await client.place("a", customer="c2") == 409
        assert await client.place("b", customer="\0") == 422
        assert await client.place("%00") == 422
        assert await client.pay("unknown") == 404
        await box.advance(timedelta(minutes=30))
        assert await client.pay("a") == 409


@pytest.mark.parametrize(
    ("country", "paid", "error"),
    [("FR", False, "declined"), ("AQ", True, "no carrier"), ("FR", None, "nothing arrived")],
)
async def test_an_order_that_fails_is_undone(service, country, paid, error):
    async with service() as (box, client):
        await client.place("a", country=country)
        if paid is not None:
            await client.pay("a", paid)
        await box.advance(timedelta(minutes=30))
        order = await client.show("a")
        assert (order["status"], order["actions"]) == ("failed", UNDONE)
        assert error in order["error"]


async def test_an_order_waits_only_for_its_own_customer(service):
    async with service() as (box, client):
        for order, customer in [("first", "c1"), ("second", "c1"), ("other", "c2")]:
            await client.place(order, customer)
        await client.pay("second")
        await client.pay("other")
        await box.settle()
        assert await client.show("other") == SHIPPED
        assert (await client.show("second"))["actions"] == []

        await client.pay("first")
        await box.settle()
        assert await client.show("second") == SHIPPED


async def test_a_crash_at_any_commit_ships_or_undoes_once(tmp_path):
    shop = Shop(tmp_path / "shop.db")

    async def scenario(box):
        good, bad = uuid.uuid4().hex, uuid.uuid4().hex  # The shop outlives each sandbox.
        async with client_of(box, shop) as client:
            for order, country in [(good, "FR"), (bad, "AQ")]:
                await client.place(order, country=country)
                await client.pay(order)
                await box.settle()
            return await client.show(good), await client.events(good), (await client.show(bad))["actions"]

    report = await crash_everywhere(scenario, [fulfil], resources=[shop], queues=[QUEUE])
    assert report.result == (SHIPPED, EVENTS, UNDONE)
    assert report.repeated >= {"reserve", "charge", "ship", "reverse_charge", "release"}


@pytest.fixture
def uvicorn(tmp_path):
    """Two real workers on loopback. Gives a function that waits for a line of their output."""
    command = [sys.executable, "-m", "uvicorn", "--factory", "tests.examples.hanging_shop:app", "--workers", "2"]
    command += ["--host", "127.0.0.1", "--port", "0", "--no-access-log", "--timeout-worker-healthcheck", "60"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{EXAMPLES}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as server:

        def wait_for(pattern):
            for line in server.stdout:
                print(line, end="")
                if match := re.search(pattern, line):
                    return match
            pytest.fail(f"uvicorn exited before it printed {pattern!r}")

        try:
            yield wait_for
        finally:
            os.killpg(server.pid, signal.SIGKILL)


async def test_every_order_finishes_once_when_a_worker_is_killed(uvicorn):
    url = uvicorn(r"http://127\.0\.0\.1:\d+")[0]
    for _ in range(2):
        uvicorn("Application startup complete")
    orders = ["doomed", *(f"order-{number}" for number in range(11))]

    # A connection for each request, since one that was kept open might be to the killed worker.
    async with Client(base_url=url, headers={"Connection": "close"}, timeout=60, trust_env=False) as client:
        for number, order in enumerate(orders):
            assert await client.place(order, customer=f"c{number % 3}") == 202
        for order in reversed(orders):
            assert await client.pay(order) == 204

        worker = int(uvicorn(r"hanging in process (\d+)")[1])
        assert (await client.show("doomed"))["status"] == "running"
        os.kill(worker, signal.SIGKILL)

        for order in orders:
            assert await client.pay(order) == 204
            assert await client.events(order) == EVENTS
            assert await client.show(order) == SHIPPED
