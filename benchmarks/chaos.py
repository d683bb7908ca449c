"""Real workers under random SIGKILLs and SIGSTOPs, and then an audit of what they promised.

    python -m benchmarks.chaos              three workers on one SQLite file
    python -m benchmarks.chaos --postgres   three workers on a throwaway server, which crashes too

The workers are also the clients, so a kill can fall between a commit and its acknowledgement. Now and then one
of them starts a backlog of slow runs with large values.
"""

import argparse
import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack

import kit
from tests.support import orders
from tests.support.ledger import Ledger
from tests.support.postgres import Server
from tests.support.sql import query

WORKERS = 3
CUSTOMERS_PER_WORKER = 3
LEASE = 1.0
KILLS_PER_FREEZE = 20
KILLS_PER_BURST = 100
KILLS_PER_SERVER_CRASH = 50
SECONDS_TO_FINISH = 120
RUN_TIMEOUT = 3600
"""The kills go on for minutes and can catch one run again and again, so it may rightly pass a tight timeout."""


def hide_warnings() -> None:
    """Retried steps, and lost leases and servers, are expected."""
    logging.getLogger("kit").setLevel(logging.ERROR)


def work(database: str, ledger: Ledger, name: str) -> None:
    hide_warnings()
    asyncio.run(serve(database, ledger, name))


async def serve(database: str, ledger: Ledger, name: str) -> None:
    dice, numbers = random.Random(), itertools.count()
    engine = kit.Engine(database, **orders.engine_options(ledger, dice), lease=LEASE)

    async def customer() -> None:
        while True:
            await orders.place(f"{name}-{next(numbers)}", lambda: engine, ledger, dice)

    async with AsyncExitStack() as stack:
        while True:
            try:
                await stack.enter_async_context(engine)
                break
            except kit.StorageError:  # The server is down.
                await asyncio.sleep(0.1)
        burst = orders.burst(f"burst-{name}", engine, ledger, RUN_TIMEOUT) if int(name) % KILLS_PER_BURST == 0 else []
        await asyncio.gather(*burst, *(customer() for _ in range(CUSTOMERS_PER_WORKER)))


class Fleet:
    def __init__(self, database: str, ledger: Ledger) -> None:
        self.events: Counter[str] = Counter()
        self._arguments = database, ledger
        self._names = itertools.count()
        self._context = multiprocessing.get_context("forkserver")  # Spares each worker its imports.
        self._context.set_forkserver_preload(["kit", "asyncpg", "tests.support.orders"])
        self._workers = [self._spawn() for _ in range(WORKERS)]
        self._frozen: int | None = None
        self._thaw_at = 0.0

    def kill_one(self, dice: random.Random) -> None:
        index = dice.choice([index for index in range(WORKERS) if index != self._frozen])
        self._kill(self._workers[index])
        self._workers[index] = self._spawn()
        self.events["SIGKILLs"] += 1

    def freeze_one(self, dice: random.Random) -> None:
        if self._frozen is None:
            self._frozen = min(range(WORKERS), key=lambda index: int(self._workers[index].name))  # The oldest.
            self._thaw_at = time.monotonic() + dice.uniform(0.5, 3) * LEASE
            os.kill(self._workers[self._frozen].pid, signal.SIGSTOP)
            self.events["SIGSTOPs"] += 1

    def thaw_if_due(self) -> None:
        if self._frozen is not None and time.monotonic() > self._thaw_at:
            os.kill(self._workers[self._frozen].pid, signal.SIGCONT)
            self._frozen = None

    def close(self) -> None:
        for worker in self._workers:
            self._kill(worker)

    def _spawn(self) -> multiprocessing.process.BaseProcess:
        name = str(next(self._names))
        worker = self._context.Process(target=work, args=(*self._arguments, name), name=name, daemon=True)
        worker.start()
        return worker

    def _kill(self, worker: multiprocessing.process.BaseProcess) -> None:
        worker.kill()
        worker.join()
        self.events["workers that failed by themselves"] += worker.exitcode != -signal.SIGKILL
        worker.close()


def wreak_havoc(database: str, ledger: Ledger, server: Server | None, kills: int) -> Counter[str]:
    dice, fleet = random.Random(), Fleet(database, ledger)
    try:
        asyncio.run(ledger.shows("agreed to ship", times=orders.BURST))  # So that even a few kills meet a backlog.
        for done in range(1, kills + 1):
            fleet.thaw_if_due()
            time.sleep(dice.uniform(0.02, 0.5))
            fleet.kill_one(dice)
            if done % KILLS_PER_FREEZE == 0:
                time.sleep(dice.uniform(0, 0.2))
                fleet.freeze_one(dice)
            if server is not None and done % KILLS_PER_SERVER_CRASH == KILLS_PER_SERVER_CRASH // 2:
                server.stop("immediate")
                server.start()
                fleet.events["server crashes"] += 1
                time.sleep(0.5)  # Lets the workers that lived through it show that they recover.
    finally:
        fleet.close()
    return fleet.events


async def examine(database: str, ledger: Ledger, postgres: bool) -> tuple[orders.Audit, str]:
    async with kit.Engine(database, **orders.engine_options(ledger, random.Random())) as engine:
        report = await orders.audit(engine, ledger, SECONDS_TO_FINISH)
    if not postgres:
        return report, "; ".join(line for (line,) in await query(database, "PRAGMA integrity_check"))
    await query(database, "CREATE EXTENSION amcheck")
    indexes = "FROM pg_class WHERE relkind = 'i' AND relnamespace = 'kit'::regnamespace"
    checked = await query(database, f"SELECT bt_index_check(oid, true) {indexes}")  # Raises if one is damaged.
    return report, "ok" if checked else "no index was checked"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--kills", type=int, default=500)
    options = parser.parse_args()
    hide_warnings()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kit-chaos-"))
        server = stack.enter_context(Server()) if options.postgres else None
        database, ledger = server.url if server else f"{folder}/chaos.db", Ledger(f"{folder}/ledger")
        events = wreak_havoc(database, ledger, server, options.kills)
        report, integrity = asyncio.run(examine(database, ledger, options.postgres))
    figures = {
        **events,
        "orders": report.orders,
        "slow runs with large values": report.shipments,
        "acknowledgements": report.acknowledgements,
        "checkpointed steps": report.steps,
        "steps in flight that ran again": report.rerun_in_flight,
        "runs blamed for crashes, and resumed": report.blamed,
        "lost acknowledgements": len(report.lost),
        "wrong results": len(report.wrong),
        "repeated checkpointed steps": len(report.repeated),
        "integrity check": integrity,
    }
    for name, figure in figures.items():
        print(f"{name:<38}{figure:>8}")
    for fault in report.faults[:20]:
        print(fault, file=sys.stderr)
    failed = report.faults or events["workers that failed by themselves"] or integrity != "ok" or not report.steps
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
