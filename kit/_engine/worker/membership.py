"""An engine's lease, and its watch on the other engines."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial

import msgspec

from ..._model.times import SECOND
from ..._store import engines
from ..._store.transaction import Changes
from ..base.committer import Committer, Job

log = logging.getLogger("kit")
_PEER_INTERVAL = 0.3


class Membership:
    def __init__(self, committer: Committer, serves: engines.Serves, lease: int) -> None:
        self.id = secrets.randbits(62) + 1
        self.has_peers = False
        self._committer = committer
        self._serves = msgspec.structs.replace(serves, lease=lease)
        self._lease = lease
        self._deadlines: dict[tuple[int, int], float] = {}
        """For the latest renewal of each peer, when it runs out on this process's clock."""
        self._expired: set[int] = set()
        self._safe_until = 0.0
        self._renewal: asyncio.Event | None = None
        self._on_rejoin: Callable[[], None] = lambda: None

    @property
    def lapsed(self) -> bool:
        """Whether the lease may have run out, so that its runs may be another engine's by now."""
        return time.monotonic() > self._safe_until

    async def join(self) -> None:
        await self._hold_lock()
        self._safe_until = time.monotonic() + self._lease / SECOND
        await self._committer.write(partial(engines.join, engine=self.id, serves=self._serves))
        await self._check_peers()

    async def renew_for_ever(self) -> None:
        while True:
            await asyncio.sleep(self._lease / SECOND / 5)
            await self.renew()

    async def renew(self) -> None:
        """If the engine had been given up, `on_rejoin` is called before anything else hears of the commit."""
        if self._renewal is None:
            self._renewal = asyncio.Event()
            work = partial(engines.renew, engine=self.id, serves=self._serves)
            self._committer.submit(Job(work, done=partial(self._renewed, self._renewal, time.monotonic())))
        await self._renewal.wait()

    async def watch_peers(self, changed: asyncio.Event, on_rejoin: Callable[[], None]) -> None:
        self._on_rejoin = on_rejoin
        while True:
            if not self.has_peers:
                await changed.wait()
            await asyncio.sleep(_PEER_INTERVAL)
            changed.clear()
            if not await self._check_peers():
                await self._hold_lock()  # Losing it may be why this engine was taken for dead.
                await self.renew()

    async def _hold_lock(self) -> None:
        await self._committer.patiently(partial(self._committer.database.hold, self.id))

    def _renewed(self, renewal: asyncio.Event, asked_at: float, was_registered: bool, _: Changes) -> None:
        self._renewal, self._safe_until = None, asked_at + self._lease / SECOND
        if not was_registered:
            log.warning("this engine was taken for dead or frozen, and its runs have moved; it has joined again")
            self._on_rejoin()
        renewal.set()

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
        expired = {peer.id: peer for peer in self._overdue(peers) if peer.id not in dead}
        for engine in expired.keys() & self._expired:
            await committer.write(partial(engines.expire, peer=expired[engine]))
        if expired:
            await self.renew()
        self._expired = set(expired) if time.monotonic() - began < _PEER_INTERVAL * 3 else set()
        self.has_peers = len(peers) > len(dead)
        return len(found) > len(peers)

    def _overdue(self, peers: list[engines.Peer]) -> list[engines.Peer]:
        """Those that this engine has seen go a whole lease without renewing, which takes no shared clock."""
        now, known = time.monotonic(), self._deadlines
        self._deadlines = {it.renewal: known.get(it.renewal, now + it.lease / SECOND) for it in peers}
        return [it for it in peers if self._deadlines[it.renewal] < now]
