import asyncio
import io
import json
import sys
from typing import NamedTuple

import pytest

import kit
from kit._cli.app import run

from . import shop


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `kit` in this process, in an empty folder."""
    monkeypatch.delenv("KIT_DB", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    async def command(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        code = await asyncio.to_thread(run, list(map(str, arguments)))
        return Outcome(code, *capsys.readouterr())

    return command


@pytest.fixture
def gateway():
    return shop.Gateway()


@pytest.fixture
async def engine(database, gateway, command, monkeypatch):
    """Serves the shop on the database that `command` uses."""
    monkeypatch.setenv("KIT_DB", database)
    async with kit.Engine(database, shop.workflows, resources=[gateway]) as engine:
        yield engine
