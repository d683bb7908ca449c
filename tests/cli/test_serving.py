"""`kit worker` and `kit ui`, as real processes."""

import asyncio
import os
import signal
import socket
import sys
from asyncio.subprocess import PIPE

import httpx
import pytest

import kit
from tests.support.postgres import PASSWORD

from ..support import ROOT
from . import shop

APP = """
import sys, anyio, kit
from tests.cli import shop

@kit.step
async def hold() -> str:
    print("holding", file=sys.stderr, flush=True)
    while not await anyio.Path("release").exists():
        await anyio.sleep(0.01)
    return "released"

@kit.workflow
async def held() -> None:
    await hold()
    await shop.review.receive()

engine = kit.Engine(
    "own.db", [held, *shop.workflows], resources=[shop.Gateway()], queues=[kit.RunQueue("cards")], grace=60
)
"""


@pytest.fixture
async def spawn(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "KIT_DB": ""}
    processes = []

    async def spawn(*arguments):
        # -P keeps the current folder off the path, as it is for the installed command.
        command = [sys.executable, "-P", "-m", "kit", *arguments]
        process = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, env=environment, stdout=PIPE, stderr=PIPE
        )
        processes.append(process)
        return process

    yield spawn
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def said(process, words):
    return (await process.stderr.readuntil(words.encode())).decode()


async def test_a_worker_finishes_its_step_on_sigterm_and_leaves_the_run_open(spawn, database, tmp_path, command):
    worker = await spawn("worker", "app:engine", "--db", database, "--create")
    output = await said(worker, "Serving held")
    async with kit.Engine(database) as client:
        assert await client.run(shop.pay(3), queue="cards") == "charged 3"
        await shop.failed(client, shop.complain(shop.ACTIVE_TEXT), "loud")
        await command("start", "held", "--id", "h", "--db", database)
        output += await said(worker, "holding")
        worker.terminate()
        output += await said(worker, "Stopping")
        (tmp_path / "release").touch()
        assert await worker.wait() == 0
        run = await client.get("h")
        assert (await run.history())[-1].value == "released"
        assert not (await run.info()).status.closed
    assert "ValueError: [bold]x[/nope] :smile: \\u001b" in output
    assert "\x1b" not in output
    assert PASSWORD not in output
    assert not (tmp_path / "own.db").exists()


async def test_a_second_signal_stops_a_worker_at_once(spawn, command):
    await command("start", "held", "--db", "own.db", "--create")
    worker = await spawn("worker", "app:engine")
    await said(worker, "holding")
    worker.send_signal(signal.SIGINT)
    await said(worker, "Stopping")
    worker.send_signal(signal.SIGINT)
    _, rest = await worker.communicate()
    assert worker.returncode == 1
    assert b"Traceback" not in rest


@pytest.mark.parametrize("arguments", [["worker", "app:held"], ["worker", "app:engine"], ["ui"]])
async def test_a_mistyped_path_is_not_served(spawn, tmp_path, arguments):
    assert await (await spawn(*arguments, "--db", "ap.db")).wait() == 5
    assert not (tmp_path / "ap.db").exists()


async def test_the_dashboard_opens_only_with_the_printed_link(spawn, engine, database):
    await engine.run(shop.echo(1), id="visible")
    server = await spawn("ui", "--db", database, "--port", "0")
    link = httpx.URL((await server.stdout.readline()).decode().strip())
    assert link.host == "127.0.0.1"
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as client:
        for refused in (link.copy_remove_param("token"), link.copy_set_param("token", "wrøng")):
            assert (await client.get(refused)).status_code == 403
        page = await client.get(link)
        assert "visible" in page.text
        assert PASSWORD not in page.text
        assert page.url == link.join("/")
        assert "HttpOnly" in page.history[0].headers["set-cookie"]
    server.terminate()
    _, messages = await server.communicate()
    assert server.returncode == 0
    assert len(messages.splitlines()) == 1
    assert PASSWORD.encode() not in messages


async def test_a_port_in_use_is_a_plain_error(spawn, sqlite_path):
    async with kit.Engine(sqlite_path):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            server = await spawn("ui", "--db", sqlite_path, "--port", str(taken.getsockname()[1]))
            await said(server, "choose another --port")
            assert await server.wait() == 2
