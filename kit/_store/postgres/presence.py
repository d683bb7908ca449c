"""The connection that stays: it hears of other engines' commits, and its locks show this one to be alive."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import asyncpg

from .server import PASSING, Server, end_predecessor

SLOW_POLL = 2.0
_SETTLING_SECONDS = 5.0
_LOCK = "SELECT pg_advisory_lock($1)"


class Presence:
    def __init__(self, server: Server, id: int) -> None:
        self.held: set[int] = set()
        self._server = server
        self._id = id
        self._name = f"kit listener {id:x}"
        self._connection: Any = None
        self._in_use = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None
        self._lost_at = -math.inf

    @property
    def settled(self) -> bool:
        """False for a while after a lost connection, since the other engines may have lost theirs too."""
        return not self._connection.is_closed() and time.monotonic() - self._lost_at > _SETTLING_SECONDS

    async def open(self, on_change: Callable[[], None], listens: bool) -> None:
        """If it never `listens`, the poll alone tells of changes."""
        self._on_change, self._listens = on_change, listens
        await self._connect()
        self._keeper = asyncio.create_task(self._keep_connected(), name="kit listener")

    async def close(self) -> None:
        try:
            if self._keeper is not None:
                self._keeper.cancel()
                await asyncio.wait([self._keeper])
        finally:
            if self._connection is not None:
                self._connection.terminate()

    async def hold(self, engine: int) -> None:
        if engine not in self.held:
            self.held.add(engine)
            await self._execute(_LOCK, engine)

    async def release(self, engine: int) -> None:
        self.held.discard(engine)
        await self._execute("SELECT pg_advisory_unlock($1)", engine)

    async def _execute(self, query: str, engine: int) -> None:
        async with self._in_use:
            with suppress(*PASSING):  # The next connection takes the locks that are then held.
                await self._connection.execute(query, engine)

    async def _connect(self) -> None:
        async with self._in_use:
            self._connection = await self._server.connect(self._name)
            self._lost = lost = asyncio.Event()
            self._connection.add_termination_listener(lambda _: lost.set())
            await end_predecessor(self._connection)
            for engine in list(self.held):
                await self._connection.execute(_LOCK, engine)
            if self._listens:
                await self._connection.add_listener(self._server.schema, self._notified)

    def _notified(self, _connection: object, _pid: int, _channel: str, writer: str) -> None:
        if writer != str(self._id):
            self._on_change()

    async def _keep_connected(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(SLOW_POLL):
                    await self._lost.wait()
            try:
                if self._connection.is_closed():
                    self._lost_at = time.monotonic()
                    await self._connect()
                async with self._in_use:
                    await self._connection.execute("SELECT 1", timeout=10)
            except (*PASSING, asyncpg.PostgresError):
                self._connection.terminate()
                await asyncio.sleep(0.1)
            self._on_change()  # After a failure too, so that whoever waits meets the fault and reports it.
