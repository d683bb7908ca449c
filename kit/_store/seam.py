"""What a database has to provide.

Queries are written once, in PostgreSQL's dialect with `?` for parameters; the SQLite driver rewrites the
few forms that differ. Work is a coroutine function that awaits nothing but its `Sql`. SQLite never
suspends it, so a whole transaction is one trip to its thread. Work may be run again, so it must not change
its arguments.
"""

from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]
Work: TypeAlias = Callable[["Sql"], Coroutine[Any, Any, T]]
Durability: TypeAlias = Literal["full", "process"]
ColumnType: TypeAlias = Literal["bigint", "text", "bytea"]


class Unavailable(Exception):
    """A fault that may pass, such as a busy or full disk or a lost connection. Nothing was committed."""


class Exhausted(Unavailable):
    """The database ran out of space, memory or time for this work, so less work may succeed at once."""


class Refused(Exception):
    """The database would not take this write, and the message says why. Nothing was committed."""


class Bulk(NamedTuple):
    """A write of many rows: an insert, with what to do on a conflict, or a delete by `columns`."""

    table: str
    columns: tuple[tuple[str, ColumnType], ...]
    on_conflict: str = ""
    delete: bool = False

    @property
    def names(self) -> str:
        return ", ".join(name for name, _ in self.columns)


class Sql(Protocol):
    dialect: Literal["sqlite", "postgres"]

    async def fetch(self, query: str, *parameters: Any) -> Rows: ...

    async def write(self, changes: dict[Bulk, list[Sequence[Any]]]) -> None:
        """Apply the changes, which must not depend on each other's order."""

    async def unused_pks(self, wanted: int) -> Iterator[int]:
        """At least `wanted` rising primary keys for new runs."""

    async def lock(self, name: str) -> None:
        """Keep out other transactions that lock `name`, until this one ends."""

    async def shared_time(self) -> int:
        """The wall clock of the database's host. All engines see the same one, but it can jump."""

    def memo(self) -> dict[str, Any]:
        """A dict for the transaction's use, kept for as long as nothing but this connection's commits happen."""

    def announce(self) -> None:
        """Make other engines look for work once this transaction commits."""


class Database(Protocol):
    """Raises `Unavailable` for faults that may pass, and `StorageError` for those that will not."""

    label: str
    """Names the database in messages. Holds no password."""

    async def open(self, on_change: Callable[[], None]) -> None:
        """Connect and migrate. `on_change` is called soon after another connection commits."""

    async def close(self) -> None: ...

    async def transact(self, work: Work[T]) -> T:
        """Run `work` atomically and durably, or raise `Refused`. One call at a time."""

    async def read(self, work: Work[T], snapshot: bool = False) -> T:
        """Run `work`, which only reads. With `snapshot`, all its queries see the same state."""

    async def hold(self, engine: int) -> None:
        """Take a lock that shows the engine to be alive, and that its death releases. May be repeated."""

    async def release(self, engine: int) -> None: ...

    async def dead(self, engines: list[int]) -> list[int]:
        """Those whose lock nobody holds."""

    async def backup(self, path: str) -> None: ...
