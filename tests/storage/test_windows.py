"""kit needs nothing that only POSIX has. These tests take such things away; they do not run on Windows itself."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath, WindowsPath

import pytest

import kit
from kit.testing import Sandbox

from ..support import DAY, ROOT
from ..support.workflows import job, serve, steps_of


@pytest.fixture
def no_posix(monkeypatch):
    """Affects the processes that the test starts."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/no_posix"))
    assert subprocess.run([sys.executable, "-c", "import fcntl"], capture_output=True).returncode


@kit.workflow
async def nap() -> str:
    await kit.sleep(DAY)
    return "rested"


async def use_the_sandbox(*_):
    async with Sandbox([nap]) as box:
        run = await box.engine.start(nap())
        await box.crash()
        assert await box.finish(run) == "rested"


async def test_the_sandbox(no_posix, sqlite_path, spawn):
    await spawn(use_the_sandbox, sqlite_path).succeeds()


async def test_a_killed_engines_run_moves_at_once_and_no_lock_file_is_left(no_posix, sqlite_path, ledger, spawn):
    first = spawn(serve, sqlite_path, lease=3600)
    async with kit.Engine(sqlite_path) as client:
        run = await client.start(job("go"), id="held")
        await ledger.shows("step", "held", "middle")
        second = spawn(serve, sqlite_path, lease=3600)
        await ledger.shows("serving", times=2)
        assert steps_of(ledger, "held") == ["first", "middle"]
        first.kill()
        ledger.note("go")
        assert await run.result(timeout=30) == [first.pid, second.pid, second.pid]
    ledger.note("leave")
    await second.succeeds()
    assert list(Path(sqlite_path).parent.glob("*-engine-*")) == []


def test_the_command_serves_until_it_is_stopped(no_posix, sqlite_path):
    command = [sys.executable, "-m", "kit", "worker", f"{__name__}:nap", "--db", sqlite_path, "--create"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Serving nap" in (first_line := process.stderr.readline()), first_line + process.stderr.read()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


@contextmanager
def windows_paths_allowed():
    with pytest.MonkeyPatch.context() as patch:
        if sys.version_info < (3, 12):
            patch.setattr(WindowsPath._flavour, "is_supported", True)
        else:
            patch.delattr(WindowsPath, "__new__")
        yield


@kit.workflow
async def parent_of(path: Path) -> Path:
    return path.parent


async def test_a_windows_path_comes_back_on_windows_and_is_refused_elsewhere(sqlite_path):
    async with kit.Engine(sqlite_path, [parent_of]) as engine:
        with windows_paths_allowed():
            run = await engine.start(parent_of(WindowsPath("C:/x/app.db")))
            found = await run.result()
            assert type(found) is WindowsPath and found == PureWindowsPath("C:/x")
        assert os.name != "nt"
        with pytest.raises(kit.PayloadError, match="WindowsPath"):
            await run.result()
        assert await run.history()
