import subprocess
import sys

from ..support import ROOT


def test_a_short_run_of_the_chaos_benchmark_finds_no_fault():
    command = [sys.executable, "-m", "benchmarks.chaos", "--kills", "12"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
