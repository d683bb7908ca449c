"""An engine's lease, and its watch on the other engines."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial

from .._model.times import SECOND
from .._store import engines
from .committer import Committer

log = logging.getLogger("kit")
_PEER_INTERVAL = 0.3


class Membership:
    def __init__(self, committer: Committer, serves: engines.Serves, lease: int) -> None:
        self.id = secrets.randbits(62) + 1
        self.has_peers = False
        self._committer = committer
        self._serves = serves
        self._lease = lease
        self._expired: set[int] = set()

    async def join(self) -> None:
        await self._committer.database.hold(self.id)
        await self._committer.write(partial(engines.join, engine=self.id, lease=self._lease, serves=self._serves))
        await self._check_peers()

    async def renew_for_ever(self) -> None:
        while True:
            await asyncio.sleep(self._lease / SECOND / 5)
            await self._renew()

    async def watch_peers(self, changed: asyncio.Event, on_rejoin: Callable[[], None]) -> None:
        while True:
            if not self.has_peers:
                await changed.wait()
            await asyncio.sleep(_PEER_INTERVAL)
            changed.clear()
            if not await self._check_peers():
                log.warning("this engine was taken for dead or frozen, and its runs have moved; joining again")
                await self._renew()
                on_rejoin()

    async def _renew(self) -> None:
        await self._committer.write(partial(engines.renew, engine=self.id, lease=self._lease, serves=self._serves))

    async def _check_peers(self) -> bool:
        """Release the runs of dead and frozen engines. Returns whether this one is still registered."""
        committer, began = self._committer, time.monotonic()
        found = await committer.read(engines.peers)
        peers = [peer for peer in found if peer.id != self.id]
        dead = await committer.patiently(partial(committer.database.dead, [peer.id for peer in peers])) if peers else []
        for engine in dead:
            await committer.write(partial(engines.bury, engine=engine))
        # While the database is out of reach nobody can renew, so a lease counts as lost only if this
        # engine could write, promptly, a moment before.
        expired = {peer.id for peer in peers if peer.expired and peer.id not in dead}
        for engine in expired & self._expired:
            await committer.write(partial(engines.expire, engine=engine))
        if expired:
            await self._renew()
        self._expired = expired if time.monotonic() - began < _PEER_INTERVAL * 3 else set()
        self.has_peers = len(peers) > len(dead)
        return len(found) > len(peers)
