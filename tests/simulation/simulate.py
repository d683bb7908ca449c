"""Several engines take orders and a backlog through crashes, lost leases and failed commits, and are then audited.

For many seeds, or to repeat one: python -m tests.simulation.simulate FIRST LAST
"""

import asyncio
import logging
import random
import sys
from collections import Counter
from contextlib import suppress

import kit

from ..support import orders
from ..support.ledger import Ledger
from .world import SimulatedEngine, simulated_world

ENGINES = 3
LEASE = 1.0
EVENTS = 60
BURSTS = 2
_CHANCES = {"order": 12, "voyage": 2, "crash": 2, "stop": 1, "cut_off": 2, "bad_disk": 1}


class MemoryLedger(Ledger):
    def __init__(self):
        self.noted = []

    def note(self, *entry):
        self.noted.append(entry)

    def entries(self, *prefix):
        return [entry[len(prefix) :] for entry in self.noted if entry[: len(prefix)] == prefix]


class Simulation:
    def __init__(self, seed, disk):
        self.ledger = MemoryLedger()
        self.events = Counter()
        self.disk = disk
        self._dice = random.Random(seed)
        self._engines = {}
        """Each open engine, and the event that makes its host leave."""
        self._customers = []

    async def play(self):
        async with asyncio.TaskGroup() as self._tasks:
            for _ in range(ENGINES):
                await self._open_engine()
            events = self._dice.choices(list(_CHANCES), list(_CHANCES.values()), k=EVENTS) + ["burst"] * BURSTS
            self._dice.shuffle(events)
            for event in events:
                self.events[event] += 1
                await getattr(self, f"_{event}")()
                await asyncio.sleep(self._dice.expovariate(12))
            self.disk.failure_rate = 0
            await asyncio.wait(self._customers)
            self.report = await orders.audit(self._any_engine(), self.ledger, patience=90)
            for leave in self._engines.values():
                leave.set()

    async def _order(self):
        self._serve(orders.place(f"order-{self.events['order']}", self._any_engine, self.ledger, self._new_dice()))

    async def _voyage(self):
        self._serve(orders.ship(orders.by_sea, f"voyage-{self.events['voyage']}", self._any_engine(), self.ledger))

    async def _burst(self):
        for start in orders.burst(f"burst-{self.events['burst']}", self._any_engine(), self.ledger):
            self._serve(start)

    def _serve(self, errand):
        async def customer():
            with suppress(kit.StorageError):  # Its engine went away.
                await errand

        self._customers.append(self._tasks.create_task(customer()))

    async def _crash(self):
        engine = self._any_engine()
        engine.kill()
        await self._replace(engine)

    async def _stop(self):
        await self._replace(self._any_engine())

    async def _cut_off(self):
        self._any_engine().link.cut_off_until = asyncio.get_running_loop().time() + self._dice.uniform(0.5, 3) * LEASE

    async def _bad_disk(self):
        self.disk.failure_rate = self._dice.choice([0, 0.05, 0.3])

    async def _replace(self, engine):
        self._engines.pop(engine).set()
        await self._open_engine()

    async def _open_engine(self):
        options = orders.engine_options(self.ledger, self._new_dice())
        engine = SimulatedEngine(self.disk, self._new_dice(), lease=LEASE, grace=self._dice.choice([0, 1]), **options)
        opened, leave = asyncio.Event(), asyncio.Event()

        async def host():
            try:
                async with engine:
                    opened.set()
                    await leave.wait()
            except kit.StorageError:
                if not engine.link.killed:
                    raise

        self._tasks.create_task(host())
        await opened.wait()
        self._engines[engine] = leave

    def _any_engine(self):
        return self._dice.choice(list(self._engines))

    def _new_dice(self):
        return random.Random(self._dice.getrandbits(64))


def simulate(seed):
    rerun = f"seed {seed} failed; repeat it with: python -m tests.simulation.simulate {seed} {seed}"
    with simulated_world(seed) as (runner, disk):
        simulation = Simulation(seed, disk)
        try:
            runner.run(simulation.play())
        except Exception as error:
            error.add_note(rerun)
            raise
    assert not simulation.report.faults, "\n".join([rerun, *simulation.report.faults])
    return simulation


if __name__ == "__main__":
    logging.disable()
    first, last = map(int, sys.argv[1:])
    totals = Counter()
    for seed in range(first, last + 1):
        done = simulate(seed)
        totals += done.events + Counter(steps=done.report.steps, failed_commits=done.disk.failed_commits)
    print(f"seeds {first} to {last} passed: {dict(totals)}")
