"""Running a program as a user would: in a process and a folder of its own."""

import os
import subprocess
import sys

from ..support import ROOT

EXAMPLES = ROOT / "examples"


def python(*arguments, cwd, input=""):
    """What this checkout's Python prints. Fails the test on an error or a warning."""
    done = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        input=input,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr  # A warning from a finaliser leaves the code at 0.
    return done.stdout
