import subprocess
import sys

import pytest

WORKFLOW = """
import asyncio, unittest, pytest, kit
from kit.testing import Sandbox

@kit.workflow
async def nap() -> str:
    await kit.sleep(3600)
    return "rested"

async def check(sandbox):
    async with sandbox(workflows=[nap]) as box:
        assert await box.run(nap()) == "rested"
"""
TEST = "async def test_it(sandbox): await check(sandbox)"
BACKEND = "@pytest.fixture\ndef anyio_backend(): return 'asyncio'\n"
RUNNERS = {
    "anyio strict": (f"{BACKEND}@pytest.mark.anyio\n{TEST}", ["-p", "no:asyncio"]),
    "anyio auto": (BACKEND + TEST, ["-p", "no:asyncio", "-o", "anyio_mode=auto"]),
    "pytest-asyncio strict": (f"@pytest.mark.asyncio\n{TEST}", []),
    "pytest-asyncio auto": (TEST, ["-o", "asyncio_mode=auto"]),
    "unittest": ("class T(unittest.IsolatedAsyncioTestCase):\n async def test_it(self): await check(Sandbox)", []),
    "asyncio.run": ("def test_it(): asyncio.run(check(Sandbox))", []),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_sandbox_works_under(runner, tmp_path):
    test, options = RUNNERS[runner]
    (tmp_path / "test_it.py").write_text(WORKFLOW + test)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
