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
_RENEWALS_PER_LEASE = 5
_SHORTEST_LAST_CHANCE = 1.5
"""In seconds. It is longer than the pause that an engine makes before it tries the database again."""


class Silence:
    """How long one peer has gone without renewing, timed on this process's clock so that no shared one is needed.

    While the database is out of reach nobody can renew. So a peer that is late gets a last chance, which runs down
    only as this engine's own writes go through. One write can use up half of it at most, however long it takes: an
    outage then leaves the peer time to renew, and a slow engine still comes to the end of it.
    """

    def __init__(self, lease: float, now: float) -> None:
        self._last_chance = self._chance_left = max(lease / _RENEWALS_PER_LEASE, _SHORTEST_LAST_CHANCE)
        self._late_at = now + max(lease - self._last_chance, lease / 2)
        self._lease_ends_at = now + lease
        self._wrote_at: float | None = None

    def is_late(self, now: float) -> bool:
        return now > self._late_at

    def note_own_write(self, now: float) -> None:
        if self._wrote_at is not None:
            self._chance_left -= min(now - self._wrote_at, self._last_chance / 2)
        self._wrote_at = now

    def is_too_long(self, now: float) -> bool:
        return self._chance_left <= 0 and now > self._lease_ends_at


class Membership:
    def __init__(self, committer: Committer, serves: engines.Serves, lease: int) -> None:
        self.id = secrets.randbits(62) + 1
        self.has_peers = False
        self._committer = committer
        self._serves = msgspec.structs.replace(serves, lease=lease)
        self._lease = lease
        self._silences: dict[tuple[int, int], Silence] = {}
        """By the latest renewal of each peer."""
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
            await asyncio.sleep(self._lease / SECOND / _RENEWALS_PER_LEASE)
            await self.renew()

    async def renew(self) -> None:
        """If the engine had been given up, `on_rejoin` is called before anything else hears of the commit."""
        if self._renewal is None:
            self._renewal = asyncio.Event()
            work = partial(engines.renew, engine=self.id, serves=self._serves)
            done = partial(self._renewed, self._renewal, time.monotonic())
            self._committer.submit(Job(work, done=done, urgent=True))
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
        committer = self._committer
        found = await committer.read(engines.peers)
        peers = [peer for peer in found if peer.id != self.id]
        dead = await committer.patiently(partial(committer.database.dead, [peer.id for peer in peers])) if peers else []
        for engine in dead:
            await committer.write(partial(engines.bury, engine=engine))
        await self._expire_frozen([peer for peer in peers if peer.id not in dead])
        self.has_peers = len(peers) > len(dead)
        return len(found) > len(peers)

    async def _expire_frozen(self, peers: list[engines.Peer]) -> None:
        now, known = time.monotonic(), self._silences
        self._silences = {it.renewal: known.get(it.renewal) or Silence(it.lease / SECOND, now) for it in peers}
        late = [peer for peer in peers if self._silences[peer.renewal].is_late(now)]
        if late:
            await self.renew()  # This shows that the database takes writes.
        now = time.monotonic()
        for peer in late:
            silence = self._silences[peer.renewal]
            silence.note_own_write(now)
            if silence.is_too_long(now):
                await self._committer.write(partial(engines.expire, peer=peer), urgent=True)
