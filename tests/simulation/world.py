"""A clock, an event loop and a database on which the real engine runs the same way for the same seed."""

import asyncio
import random
import selectors
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import kit
from kit._engine.base.environment import Environment
from kit._store.locations import MEMORY
from kit._store.seam import Unavailable
from kit._store.sqlite import OPTIONS, Sqlite

_EPOCH = 1_900_000_000
_ONE_PASS = 0.00002


class Clock(selectors.SelectSelector):
    """Stands in for the `time` module, and for a selector that skips time where a real one would sleep."""

    def __init__(self):
        super().__init__()
        self._now = self._work = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self._now += max(timeout, _ONE_PASS)
        return []

    def monotonic(self):
        return self._now

    def monotonic_ns(self):
        return int(self._now * 1e9)

    def time_ns(self):
        return _EPOCH * 10**9 + self.monotonic_ns()

    def sleep(self, seconds):
        self._now += seconds

    def perf_counter(self):
        self._work += 0.0001  # So that a worker's time slices end.
        return self._work


@contextmanager
def simulated_world(seed):
    """Gives a runner whose loop is on the fake clock, and the disk that its engines share."""
    clock = Clock()

    def new_loop():
        loop = asyncio.SelectorEventLoop(clock)
        loop.time = clock.monotonic
        return loop

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("kit.") and getattr(module, "time", None) is time:
                stack.enter_context(mock.patch.object(module, "time", clock))
        stack.enter_context(mock.patch("secrets.randbits", random.Random(f"{seed} engines").getrandbits))
        connection = stack.enter_context(closing(sqlite3.connect(MEMORY, **OPTIONS)))
        yield stack.enter_context(asyncio.Runner(loop_factory=new_loop)), Disk(connection)


class Disk:
    def __init__(self, connection):
        self.connection = connection
        self.links = []
        self.failure_rate = 0.02
        self.failed_commits = 0


class Link(Sqlite):
    """One process's way to the disk. It has latency, and can be cut off for a while or killed."""

    def __init__(self, disk, dice):
        super().__init__(MEMORY, "full")
        self.cut_off_until = 0.0
        self.killed = False
        self._disk = disk
        self._dice = dice

    async def open(self, on_change):
        self.on_change = on_change
        self._initialise(self._disk.connection)
        self._disk.links.append(self)

    async def close(self):
        if self in self._disk.links:
            self._disk.links.remove(self)

    async def transact(self, work):
        async def fallible(sql):
            result = await work(sql)
            if self._dice.random() < self._disk.failure_rate:
                self._disk.failed_commits += 1
                raise Unavailable("the commit failed")
            return result

        return await super().transact(fallible)

    async def dead(self, engines):
        alive = {engine for link in self._disk.links if not link.killed for engine in link._held}
        return [engine for engine in engines if engine not in alive]

    async def _call(self, _, function):
        await self._travel()
        connection = self._disk.connection
        before = connection.total_changes
        result = function(connection)
        if connection.total_changes != before:
            for link in self._disk.links:
                if link is not self:
                    asyncio.get_running_loop().call_later(self._dice.uniform(0, 0.025), link.on_change)
        await self._travel()
        return result

    async def _travel(self):
        await asyncio.sleep(self._dice.uniform(0, 0.004))
        while (left := self.cut_off_until - asyncio.get_running_loop().time()) > 0 and not self.killed:
            await asyncio.sleep(min(left, 0.1))
        if self.killed:
            raise kit.StorageError("this process has been killed")


class SimulatedEnvironment(Environment):
    def __init__(self, link, dice):
        super().__init__()
        self._link, self._dice = link, dice

    def database(self, configured):
        return self._link

    def new_seed(self, run_id):
        return f"{self._dice.getrandbits(128):032x}"

    def opening(self, controls):
        self.controls = controls


class SimulatedEngine(kit.Engine):
    def __init__(self, disk, dice, **options):
        super().__init__(MEMORY, **options)
        self.link = Link(disk, dice)
        self._environment = SimulatedEnvironment(self.link, dice)
        self._new_environment = lambda: self._environment

    def kill(self):
        self.link.killed = True
        self._environment.controls.crash(restart=False)
