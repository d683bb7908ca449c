"""Moving a stopped SQLite database into an empty PostgreSQL one."""

from functools import partial
from typing import Any

from .._model.errors import StorageError, UsageError
from . import engines
from .schema import RUNS, TABLES, Table
from .seam import Database, Refused, Rows, Sql

_PAGE_ROWS = 2000
_PAGE_BYTES = 32 * 1024 * 1024


async def copy(source: Database, target: Database) -> int:
    """Copy everything in one transaction, which is undone if the source changes meanwhile."""
    version = await source.read(_data_version)

    async def check_stopped() -> None:
        registered = [peer.id for peer in await source.read(engines.peers)]
        if await source.read(_data_version) != version or len(await source.dead(registered)) < len(registered):
            raise UsageError(f"{source.label} is in use; stop its engines and clients, then copy it")

    async def fill(sql: Sql) -> int:
        await sql.fetch("LOCK TABLE kit_runs, kit_schedules IN EXCLUSIVE MODE")
        if await sql.fetch("SELECT 1 FROM kit_runs UNION ALL SELECT 1 FROM kit_schedules LIMIT 1"):
            raise UsageError(f"{target.label} already holds runs or schedules; copy into an empty database")
        for table in TABLES:
            after = 0
            while page := await source.read(partial(_page, table=table, after=after)):
                await sql.write({table.insert(): [row[1:] for row in page]})
                after = page[-1][0]
        await check_stopped()
        await sql.fetch("SELECT setval('kit_run_pks', (SELECT coalesce(max(pk), 0) + 1 FROM kit_runs))")
        sql.announce()
        return int((await sql.fetch(f"SELECT count(*) FROM {RUNS.name}"))[0][0])

    await check_stopped()
    try:
        return await target.transact(fill)
    except Refused as refusal:
        raise StorageError(f"cannot copy to {target.label}: {refusal}") from None


async def _data_version(sql: Sql) -> Rows:
    return await sql.fetch("PRAGMA data_version")


async def _page(sql: Sql, table: Table, after: int) -> Rows:
    blobs = " + ".join(f"coalesce(length({name}), 0)" for name, kind in table.columns.items() if kind == "bytea")
    rest = f"FROM {table.name} WHERE rowid > ? ORDER BY rowid LIMIT ?"
    count = total = 0
    size: Any
    for (size,) in await sql.fetch(f"SELECT {blobs or 0} {rest}", after, _PAGE_ROWS):
        if total < _PAGE_BYTES:
            count, total = count + 1, total + size
    return await sql.fetch(f"SELECT rowid, {', '.join(table.columns)} {rest}", after, count)
