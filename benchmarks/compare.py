"""kit beside its peers, interleaved, each measurement in a fresh process on a fresh database."""

import argparse
import asyncio
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from .chart import draw

ROWS = {
    "concurrent": ("500 concurrent runs of 5 steps", "runs/s"),
    "fan_out": ("One parent, 300 one-step children", "children/s"),
    "start_latency": ("Start to result, one step", "ms"),
    "signal_latency": ("Signal to result", "ms"),
    "replay": ("Replay of 2,000 steps after a kill", "ms"),
    "sequential": ("500 sequential steps", "steps/s"),
}
STEPS = {"concurrent": 2500, "sequential": 500}


class Runner:
    def __init__(self, peers, folder):
        self.peers, self.folder = peers, folder

    def new_database(self):
        return os.path.join(self.folder, f"{uuid.uuid4().hex}.db")

    def command(self, engine, workload, database):
        return [
            sys.executable if engine == "kit" else self.peers,
            "-m",
            "benchmarks.workloads",
            engine,
            workload,
            database,
        ]

    def measure(self, engine, workload, database=None):
        database = database or self.new_database()
        if workload == "replay":
            doomed = subprocess.run(self.command(engine, "doom", database), env={**os.environ, "DOOMED": "1"})
            assert doomed.returncode == -signal.SIGKILL
            time.sleep(2.1 if engine == "unhinged" else 0)
        return float(
            subprocess.run(self.command(engine, workload, database), stdout=subprocess.PIPE, check=True).stdout
        )

    def calls_per_step(self, engine, workload, calls, new_database):
        def count(workload):
            trace = os.path.join(self.folder, "trace")
            strace = ["strace", "-f", "--seccomp-bpf", "-y", "-o", trace, "-e", f"trace={calls}"]
            subprocess.run([*strace, *self.command(engine, workload, new_database())], capture_output=True, check=True)
            # A one-byte send is asyncio waking its own loop.
            return len(re.findall(r'^\d+ +\w+\((?!.*"\\0", 1,)', Path(trace).read_text(), re.MULTILINE))

        return (count(workload) - count("idle")) / STEPS[workload]


def show(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def medians(measure, engines, rounds):
    samples = [[measure(engine) for engine in engines] for _ in range(rounds)]
    return dict(zip(engines, map(statistics.median, zip(*samples, strict=True)), strict=True))


def on_sqlite(runner, workloads, rounds, chart):
    engines, speeds = ("kit", "unhinged", "dbos"), {}

    def row(workload):
        title, unit = ROWS[workload]
        found = medians(lambda engine: runner.measure(engine, workload), engines, rounds)
        speed = speeds[title] = {engine: 1 / it if unit == "ms" else it for engine, it in found.items()}
        ratios = [f"{speed['kit'] / speed[peer]:.1f}x" for peer in engines[1:]]
        return [f"{title} ({unit})", *map(show, found.values()), *ratios]

    table(["Workload", "kit", "unhinged", "DBOS", "vs unhinged", "vs DBOS"], map(row, workloads))
    if chart:
        Path(chart).write_text(draw(speeds))
    if not shutil.which("strace"):
        print("\nInstall strace to count syncs.")
        return
    table(
        ["Syncs per step", "kit", "unhinged", "DBOS"],
        (
            [
                ROWS[it][0],
                *(show(runner.calls_per_step(e, it, "fsync,fdatasync", runner.new_database)) for e in engines),
            ]
            for it in STEPS
            if it in workloads
        ),
    )


def on_postgres(runner, rounds):
    from tests.support.postgres import Server
    from tests.support.sql import query

    def new_database():
        name = f"bench_{uuid.uuid4().hex}"
        asyncio.run(query(server.url, f"CREATE DATABASE {name}"))
        return f"{server.url.rpartition('/')[0]}/{name}"

    def last_transaction():
        return asyncio.run(query(server.url, "SELECT txid_current()"))[0][0]

    def commits(engine, workload):
        before = last_transaction()
        runner.measure(engine, workload, new_database())
        return last_transaction() - before

    def rows(workload):
        title, unit = ROWS[workload]
        found = medians(lambda engine: runner.measure(engine, workload, new_database()), engines, rounds)
        yield [f"{title} ({unit})", *map(show, found.values()), f"{found['kit'] / found['dbos']:.1f}x"]
        yield [
            "Commits per step",
            *(show((commits(e, workload) - commits(e, "idle")) / STEPS[workload]) for e in engines),
            "",
        ]
        if shutil.which("strace"):
            yield [
                "Round trips per step",
                *(show(runner.calls_per_step(e, workload, "sendto", new_database)) for e in engines),
                "",
            ]

    engines = ("kit", "dbos")
    with Server() as server:
        table(["On PostgreSQL", "kit", "DBOS", "Ratio"], (row for workload in STEPS for row in rows(workload)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--peers", required=True, help="the Python that has benchmarks/peers.txt installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--postgres", action="store_true", help="compare on a throwaway PostgreSQL server instead")
    parser.add_argument("--chart", help="write an SVG chart here")
    options = parser.parse_args()
    # Not the system's temporary folder, which may be in memory and would make syncs free.
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        runner = Runner(options.peers, os.path.abspath(folder))
        if options.postgres:
            on_postgres(runner, options.rounds)
        else:
            on_sqlite(runner, options.workloads or list(ROWS), options.rounds, options.chart)


if __name__ == "__main__":
    main()
