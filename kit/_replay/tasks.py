"""Tasks and futures that behave the same on every replay.

asyncio iterates over sets of them, so they hash by their place in the run instead of by address.
"""

import asyncio
import random
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator
from itertools import takewhile
from typing import Any, Generic, TypeVar

from .._model.records import derive
from . import hooks

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_HASHES = 2**61 - 1


class Branch:
    """A task's place in its run, and the counters that name what it does.

    A path is the creator's path and the spawn number, so it does not depend on how tasks interleave.
    """

    __slots__ = ("calls", "draws", "parent", "path", "random", "rank", "spawns", "tasks", "timers", "values")

    def __init__(self, path: str, rank: int, parent: "Branch | None" = None) -> None:
        self.path = path
        self.rank = rank
        self.parent = parent
        self.tasks: tuple[Task[Any], ...] = ()
        """Its task while that lives, then any that `wait_for` runs in that task's stead on Python 3.11."""
        self.spawns = self.calls = self.timers = self.draws = self.values = 0
        self.random: tuple[str, random.Random] | None = None

    @classmethod
    def root(cls, seed: str) -> "Branch":
        # Ranks differ between runs, because asyncio and anyio keep the tasks of all loops in one table.
        return cls("0", int(derive(seed, "rank")[:15], 16))

    def spawn(self) -> "Branch":
        self.spawns += 1
        return Branch(f"{self.path}.{self.spawns}", (self.rank * 1_000_003 + self.spawns) % _HASHES, self)

    def next_hash(self) -> int:
        """A hash for an object that this task makes."""
        self.values += 1
        return (self.rank * 31 + self.values) % _HASHES


class Task(asyncio.Task[T]):
    __slots__ = ("branch", "handling", "rank")

    cancelled_in: object = None
    """The await at which an anyio scope last cancelled it."""
    cancels_in_place = 0
    blocks: "tuple[dict[Task[Any], None], ...]" = ()
    """Those that the tasks it starts will join."""
    _careless_groups: tuple[asyncio.TaskGroup, ...] = ()

    def __init__(self, coroutine: Coroutine[Any, Any, T], branch: Branch, loop: Any, name: str, context: Any) -> None:
        self.branch = branch
        self.rank = branch.rank
        self.handling = True
        """Whether it was handling an exception at its last wait, or has been cancelled since."""
        super().__init__(coroutine, loop=loop, name=name, context=context)

    def __hash__(self) -> int:
        return self.rank

    def elders(self) -> "Iterator[Task[Any]]":
        """Those that are still there, of the task that started it and every task above that one."""
        yield from takewhile(lambda task: task is not self, self.branch.tasks)
        branch = self.branch.parent
        while branch is not None:
            yield from branch.tasks
            branch = branch.parent

    def is_cleaning_up(self) -> bool:
        """`cancelling()` alone can be stale: a swallowed cancel leaves it raised, and so can `TaskGroup`."""
        return self.handling and self.cancelling() > sum(map(hooks.has_emptied, self._careless_groups))

    def cancel(self, msg: Any = None) -> bool:
        self.handling = True
        if group := hooks.group_that_will_not_uncancel(sys._getframe(1)):
            self._careless_groups += (group,)
        if not hooks.is_anyio_cancel(msg):
            return super().cancel(msg)
        with self.get_loop().scopes.cancelling(self):  # type: ignore[attr-defined]
            return super().cancel(msg)


class Future(asyncio.Future[T]):
    rank = 0

    def __hash__(self) -> int:
        return self.rank


class GatheringFuture(Future[T], hooks.GatheringFuture):  # type: ignore[misc]
    """What `asyncio.gather` returns, which may be passed on to `wait` or `as_completed`."""


class PatientFuture(asyncio.Future[T]):
    """Cancelling it is a request: the await ends, as cancelled, only when the work behind it has stopped."""

    on_cancel: Callable[[], bool] | None = None
    """Asks the work to stop, and says whether to wait for that. Without one, there is no wait."""
    _request: tuple[Any] | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if self._request is None:
            self._request = (msg,)
            if not self._stop_work():
                return super().cancel(msg)
        elif hooks.is_anyio_cancel(self._request[0]):
            self._request = (msg,)  # An anyio scope swallows its own cancel, but must not swallow another.
        if self.get_loop().is_closed():
            return super().cancel(msg)
        return True

    def _stop_work(self) -> bool:
        return self.on_cancel is not None and self.on_cancel()

    def settle(self, value: T, error: BaseException | None = None) -> None:
        if self.done():
            return
        if self._request is not None:
            super().cancel(self._request[0])
        elif error is None:
            self.set_result(value)
        else:
            self.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


class Deferred(Coroutine[Any, Any, T_co], Generic[T_co]):
    """A call that does nothing until it is awaited. Unlike a coroutine, it hashes the same on replay."""

    used = True
    """A subclass clears this once it is whole, and warns if it is dropped that way."""
    _coroutine: Coroutine[Any, Any, T_co] | None = None
    _hash: int | None = None

    async def perform(self) -> T_co:
        raise NotImplementedError

    def coroutine(self) -> Coroutine[Any, Any, T_co]:
        self.used = True
        if self._coroutine is None:
            self._coroutine = self.perform()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, T_co]:
        return (yield from self.coroutine().__await__())

    def send(self, value: Any, /) -> Any:
        return self.coroutine().send(value)

    def throw(self, *error: Any) -> Any:
        return self.coroutine().throw(*error)

    def close(self) -> None:
        self.coroutine().close()

    def __hash__(self) -> int:
        if self._hash is None:
            branch = getattr(hooks.running_loop(), "branch", None)
            self._hash = id(self) >> 4 if branch is None else branch().next_hash()
        return self._hash
