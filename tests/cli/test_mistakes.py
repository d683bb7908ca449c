import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from tests.support.postgres import PASSWORD

EVERY_COMMAND = [
    "list", "show x", "export x", "schedules", "queues", "start w", "send x s", "cancel x", "cancel -s waiting",
    "terminate x", "pause x", "resume x", "fork x --at 1", "prune --older-than 1d -y", "backup b.db",
    "check tests.cli.shop:workflows",
]  # fmt: skip


@pytest.mark.parametrize("line", EVERY_COMMAND)
async def test_a_mistyped_path_creates_nothing(command, line):
    code, out, err = await command(*line.split(), "--db", "ap.db")
    assert (code, out) == (5, "")
    assert "ap.db" in err
    assert os.listdir() == []


async def test_a_database_is_created_only_on_request(command, database):
    assert (await command("start", "w", "--db", database)).code == 5
    assert (await command("start", "w", "--db", database, "--create")).code == 0
    assert len((await command("list", "--db", database, "--json")).json) == 1


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("show nobody", 3, "there is no run 'nobody'"),
        ("list --after nobody", 3, "there is no run 'nobody'"),
        ("list --status done", 2, "'completed'"),
        ("list --limit 0", 2, "--limit"),
        ("lst", 2, "kit --help"),
        ("start w [1]", 2, "must be a JSON object"),
        ("start w @missing.json", 2, "cannot read missing.json"),
        ("start w @latin.json", 2, "latin.json is not UTF-8"),
        ("start w -", 2, "must be a JSON object"),
        ("send r s yes", 2, "must be JSON"),
        ("send r s \udcff", 2, "must be JSON"),
        ("show \udcff", 2, "lone surrogate"),
        ("cancel", 2, "either a run's id, or a filter"),
        ("cancel r --status pending", 2, "either a run's id, or a filter"),
        ("cancel --workflow= --yes", 2, "non-empty"),
        ("resume --status completed", 2, "does not apply to completed runs"),
        ("fork r --at 9", 2, "cannot be forked at 9"),
        ("fork r --at 1 --id r", 4, "exists"),
        ("prune --older-than 30", 2, "a number and a unit"),
        ("export r -o nowhere/r.json", 2, "nowhere/r.json"),
        ("copy other.db", 2, "postgresql://"),
        ("check app.py", 2, "is not module:attribute"),
        ("check nowhere.app:all", 2, "there is no module nowhere.app"),
        ("check broken_app:all", 2, "broken_app.py:2"),
        ("check tests.cli.shop:nothing", 2, "has no attribute nothing"),
        ("check tests.cli.shop:charge", 2, "must be a workflow"),
    ],
)
async def test_a_mistake_gets_a_message_and_changes_nothing(command, monkeypatch, line, code, message):
    monkeypatch.setenv("KIT_DB", "app.db")
    Path("latin.json").write_bytes('{"a": "é"}'.encode("latin-1"))
    Path("broken_app.py").write_text("\nimport a_missing_dependency\n")
    await command("start", "w", "--id", "r", "--create")
    before = await command("show", "r", "--json")
    outcome = await command(*line.split())
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err
    assert await command("show", "r", "--json") == before


async def test_the_password_is_never_printed(command, postgres_url, sqlite_path):
    async with kit.Engine(sqlite_path):
        pass
    for arguments in (
        ["list", "--db", postgres_url],
        ["list", "--db", postgres_url.replace("kit:", "stranger:")],
        ["list", "--db", postgres_url.replace("postgresql:", "mysql:")],
        ["list", "--db", f"host=127.0.0.1 user=kit password={PASSWORD}"],
        ["prune", "--older-than", "1d", "--db", f"host=127.0.0.1 password='two {PASSWORD}'"],
        ["list", "--db", f"Host=127.0.0.1;Password={PASSWORD}"],
        ["list", "--db", sqlite_path, f"Server=127.0.0.1;Pwd={PASSWORD}"],
        ["backup", "--db", sqlite_path, f"host=127.0.0.1 password={PASSWORD}"],
        ["list", "--db", sqlite_path, postgres_url],
        ["show", "--db", sqlite_path, postgres_url],
        ["backup", "--db", sqlite_path, postgres_url],
        ["copy", "--db", postgres_url, sqlite_path],
        [postgres_url],
    ):
        code, out, err = await command(*arguments)
        assert code != 0
        assert PASSWORD not in out + err


def without(module, *arguments):
    program = f"import sys; sys.modules[{module!r}] = None; from kit.__main__ import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_a_missing_extra_is_named():
    no_cli, no_ui = without("typer", "list"), without("starlette", "ui", "--db", "app.db")
    assert no_cli.returncode == 1
    assert no_cli.stderr.endswith('pip install ".[cli]"\n')
    assert no_ui.stderr.startswith("error: the dashboard needs starlette, from the ui extra")


async def test_the_version(command):
    assert await command("--version") == (0, f"kit {importlib.metadata.version('durable-kit')}\n", "")
