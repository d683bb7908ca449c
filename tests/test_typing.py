import subprocess
import sys

from .support import ROOT


def test_mypy_infers_results_and_rejects_mistakes(tmp_path):
    """In strict mode an ignore that is not needed is an error, so each one proves a rejection."""
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", tmp_path, "tests/typing_cases.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
