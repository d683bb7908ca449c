"""The tables, the format version and its migrations. `docs/storage.md` describes them for users."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from .._model.errors import StorageError
from .seam import Bulk, ColumnType, Sql

FORMAT = 2


async def _from_format_1(sql: Sql) -> None:
    """Format 2 also adds fields to the records, whose defaults are what format 1 meant."""
    for column in ("replied_at", "unkeyed"):
        await sql.fetch(f"ALTER TABLE kit_keys ADD COLUMN {_column(sql, column, KEYS.columns[column])}")
    await sql.fetch("UPDATE kit_keys SET replied_at = 0 WHERE name LIKE 'request %' AND reply IS NULL")
    for table in (AWAITERS, RELEASES):
        await _create_table(sql, table)
    await sql.fetch("DROP INDEX kit_runs_closed")
    for index in _INDEXES:
        if index.split()[1] in ("kit_runs_closed", "kit_runs_kept", "kit_keys_replied", "kit_keys_unkeyed"):
            await sql.fetch(f"CREATE {index}")


MIGRATIONS: dict[int, Callable[[Sql], Coroutine[Any, Any, None]]] = {1: _from_format_1}
"""For each earlier format, the step to the next one."""


class Table(NamedTuple):
    name: str
    key: tuple[str, ...]
    columns: dict[str, ColumnType]

    def insert(self, on_conflict: str = "") -> Bulk:
        return Bulk(self.name, tuple(self.columns.items()), on_conflict)

    def upsert(self, *changing: str) -> Bulk:
        changing = changing or tuple(name for name in self.columns if name not in self.key)
        assignments = ", ".join(f"{name} = excluded.{name}" for name in changing)
        return self.insert(f"ON CONFLICT ({', '.join(self.key)}) DO UPDATE SET {assignments}")

    def delete(self, *by: str) -> Bulk:
        return Bulk(self.name, tuple((name, self.columns[name]) for name in by or self.key), delete=True)


def _table(name: str, key: str, /, **columns: ColumnType) -> Table:
    return Table(name, tuple(key.split()), columns)


RUNS = _table(
    "kit_runs",
    "pk",
    pk="bigint",
    id="text",
    workflow="text",
    queue="text",
    queue_key="text",
    priority="bigint",
    parent="text",
    created_at="bigint",
    status="text",
    seed="text",
    version="bigint",
    owner="bigint",
    epoch="bigint",
    wake_at="bigint",
    gate="bigint",
    queued_at="bigint",
    inbox_seq="bigint",
    closed_at="bigint",
    details="bytea",
)
JOURNAL = _table("kit_journal", "run seq", run="bigint", seq="bigint", turn="bytea")
ENDINGS = _table("kit_endings", "run", run="bigint", ending="bytea")
INBOX = _table("kit_inbox", "run seq", run="bigint", seq="bigint", at="bigint", name="text", event="bytea")
KEYS = _table(
    "kit_keys",
    "run name key",
    run="bigint",
    name="text",
    key="text",
    reply="bytea",
    replied_at="bigint",
    unkeyed="bigint",
)
AWAITERS = _table("kit_awaiters", "run seq", run="bigint", seq="bigint", run_id="text", seed="text", call_id="text")
FEEDS = _table(
    "kit_feeds", "run name seq", run="bigint", name="text", seq="bigint", turn="bigint", attempt="bigint", value="bytea"
)
STARTS = _table("kit_starts", "queue seq", queue="text", seq="bigint", at="bigint")
SCHEDULES = _table("kit_schedules", "name", name="text", workflow="text", wake_at="bigint", schedule="bytea")
ENGINES = _table("kit_engines", "id", id="bigint", expires_at="bigint", serves="bytea")
RELEASES = _table("kit_releases", "parent", parent="text", at="bigint")
PARTS_OF_A_RUN = (JOURNAL, ENDINGS, INBOX, KEYS, AWAITERS, FEEDS)
TABLES = (RUNS, *PARTS_OF_A_RUN, STARTS, SCHEDULES, ENGINES, RELEASES)

# The numbers are those of `Gate`. A query uses a partial index only if it repeats the condition as written.
_INDEXES = (
    "UNIQUE INDEX kit_runs_id ON kit_runs (id)",
    "INDEX kit_runs_status ON kit_runs (status, pk)",
    "INDEX kit_runs_workflow ON kit_runs (workflow, status, pk)",
    "INDEX kit_runs_parent ON kit_runs (parent, pk) WHERE parent IS NOT NULL",
    "INDEX kit_runs_owner ON kit_runs (owner, queue) WHERE owner IS NOT NULL",
    "INDEX kit_runs_closed ON kit_runs (closed_at) WHERE closed_at IS NOT NULL AND gate IS NULL",
    "INDEX kit_runs_kept ON kit_runs (parent, gate) WHERE gate = 4",
    "INDEX kit_runs_wake ON kit_runs (queue, workflow, wake_at) WHERE wake_at IS NOT NULL",
    "INDEX kit_runs_ready ON kit_runs (queue, workflow, priority DESC, queued_at, pk) WHERE gate = 2",
    "INDEX kit_runs_line ON kit_runs (queue, queue_key, gate DESC, queued_at, pk) "
    "WHERE gate < 3 AND queue_key IS NOT NULL",
    "INDEX kit_runs_slots ON kit_runs (queue, queue_key) WHERE gate = 3",
    "INDEX kit_keys_replied ON kit_keys (replied_at, key) WHERE replied_at IS NOT NULL",
    "INDEX kit_keys_unkeyed ON kit_keys (run, unkeyed) WHERE unkeyed = 1",
)
_POSTGRES_ONLY = (
    "CREATE SEQUENCE kit_run_pks",
    "CREATE TABLE kit_receipts (writer bigint PRIMARY KEY, commits bigint, at timestamptz DEFAULT now())",
)
_SQLITE_TYPES = {"bigint": "INTEGER", "text": "TEXT", "bytea": "BLOB"}


async def stored_format(sql: Sql, label: str) -> int:
    """The database's format, or 0 if it has no kit tables yet."""
    if sql.dialect == "sqlite":
        exists = await sql.fetch("SELECT 1 FROM sqlite_master WHERE name = 'kit_format'")
    else:
        exists = await sql.fetch(
            "SELECT 1 FROM pg_tables WHERE tablename = 'kit_format' AND schemaname = current_schema()"
        )
    version: int = (await sql.fetch("SELECT version FROM kit_format"))[0][0] if exists else 0
    if version > FORMAT:
        raise StorageError(f"{label} has format {version}, newer than this kit's {FORMAT}; upgrade kit")
    return version


async def migrate(sql: Sql, label: str) -> None:
    """Bring the database to today's format. The caller's transaction must shut out other migrators."""
    version = await stored_format(sql, label)
    if version == 0:
        await _create(sql)
    elif version < FORMAT:
        for step in range(version, FORMAT):
            await MIGRATIONS[step](sql)
        await sql.fetch("UPDATE kit_format SET version = ?", FORMAT)


async def _create(sql: Sql) -> None:
    sqlite = sql.dialect == "sqlite"
    for table in TABLES:
        await _create_table(sql, table)
    for statement in (*(f"CREATE {index}" for index in _INDEXES), *(() if sqlite else _POSTGRES_ONLY)):
        await sql.fetch(statement)
    await sql.fetch("CREATE TABLE kit_format (version bigint NOT NULL)")
    await sql.fetch("INSERT INTO kit_format VALUES (?)", FORMAT)


async def _create_table(sql: Sql, table: Table) -> None:
    columns = ", ".join(_column(sql, name, kind) for name, kind in table.columns.items())
    await sql.fetch(f"CREATE TABLE {table.name} ({columns}, PRIMARY KEY ({', '.join(table.key)}))")


def _column(sql: Sql, name: str, kind: ColumnType) -> str:
    return f"{name} {_SQLITE_TYPES[kind] if sql.dialect == 'sqlite' else kind}"
