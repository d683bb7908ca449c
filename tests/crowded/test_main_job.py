"""The README's program and the demo, installed from a wheel among those packages, survive a kill and finish."""

import os
import subprocess
import sys

import pytest

from ..examples.programs import EXAMPLES
from ..examples.run_page import BLOCK
from ..support import ROOT
from ..test_packaging import pip, run

NEIGHBOURS = "import anthropic, django, openai, sentry_sdk, sqlalchemy, trio\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    pip("wheel", ROOT, cwd=folder)
    pip("install", "--target", folder / "site", *folder.glob("*.whl"), cwd=folder)
    site = str(folder / "site")
    assert run(sys.executable, "-c", "import kit; print(kit.__file__)", cwd=folder, PYTHONPATH=site).startswith(site)
    return site


def test_the_readmes_program(site, tmp_path):
    (tmp_path / "app.py").write_text(NEIGHBOURS + BLOCK.search((ROOT / "README.md").read_text("utf-8"))[2])
    wait = """
import asyncio, kit
async def main():
    async with kit.Engine("app.db") as engine:
        while (await engine.list())[0].status != "waiting": pass
asyncio.run(main())
"""
    command, environment = [sys.executable, "-u", "app.py"], os.environ | {"PYTHONPATH": site}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "to user@example.com: Welcome!\n"
        run(sys.executable, "-c", wait, cwd=tmp_path, PYTHONPATH=site)
        first.kill()
    assert run(*command, cwd=tmp_path, PYTHONPATH=site) == "to user@example.com: How is it going?\n"


def test_the_demo(site, tmp_path):
    assert "SIGKILL" in run(sys.executable, EXAMPLES / "crash_and_resume.py", cwd=tmp_path, PYTHONPATH=site)
