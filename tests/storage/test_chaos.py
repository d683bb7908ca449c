import subprocess
import sys
from pathlib import Path


def test_a_short_run_of_the_chaos_benchmark_finds_no_fault():
    command = [sys.executable, "-m", "benchmarks.chaos", "--kills", "12"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
