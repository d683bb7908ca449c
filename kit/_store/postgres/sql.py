"""The `Sql` seam on one asyncpg connection."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

from ..seam import Bulk, Rows


class PostgresSql:
    dialect: Literal["sqlite", "postgres"] = "postgres"

    def __init__(self, connection: Any, schema_name: str) -> None:
        self.connection = connection
        self.announced = self.wrote = False
        self._schema = schema_name
        self._locked: set[str] = set()

    async def fetch(self, query: str, *parameters: Any) -> Rows:
        self.wrote = self.wrote or not query.lstrip().startswith("SELECT")
        return await self.connection.fetch(_numbered(query), *parameters)  # type: ignore[no-any-return]

    async def write(self, changes: dict[Bulk, list[Sequence[Any]]]) -> None:
        columns = [column for rows in changes.values() for column in zip(*rows, strict=True)]
        await self.fetch(_statement(tuple(changes)), *columns)

    async def unused_pks(self, wanted: int) -> Iterator[int]:
        found = await self.fetch("SELECT nextval('kit_run_pks') FROM generate_series(1, ?)", wanted)
        return iter(sorted(pk for (pk,) in found))

    async def lock(self, name: str) -> None:
        if name not in self._locked:
            self._locked.add(name)
            await self.fetch("SELECT pg_advisory_xact_lock(hashtext(?), hashtext(?))", self._schema, name)

    async def shared_time(self) -> int:
        return int((await self.fetch("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"))[0][0])

    def memo(self) -> dict[str, Any]:
        return {}  # Other writers may be at work at any time.

    def announce(self) -> None:
        self.announced = True


@lru_cache(maxsize=512)
def _numbered(query: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", query)


@lru_cache(maxsize=512)
def _statement(bulks: tuple[Bulk, ...]) -> str:
    """All of a flush as one statement, and so one round trip."""
    parts = []
    for bulk in bulks:
        rows = f"SELECT * FROM unnest({', '.join(f'?::{kind}[]' for _, kind in bulk.columns)})"
        if bulk.delete:
            parts.append(f"DELETE FROM {bulk.table} WHERE ({bulk.names}) IN ({rows})")
        else:
            parts.append(f"INSERT INTO {bulk.table} ({bulk.names}) {rows} {bulk.on_conflict}")
    return "WITH " + ", ".join(f"part{index} AS ({part})" for index, part in enumerate(parts)) + " SELECT"
