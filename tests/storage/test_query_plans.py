"""No query costs more as runs pile up: SQLite's plan for each one that kit makes uses an index."""

import re
import sqlite3
from contextlib import closing

import kit
from kit._operator import admin
from kit._store import sqlite_sql

from ..fixtures import format_1
from ..fixtures.format_1 import progress, waits, word

# These have a row for each engine or schedule, or just one. The last is a to-do list that is read from its head.
SMALL_TABLES = {"kit_engines", "kit_schedules", "kit_format", "kit_releases"}


async def operate(database):
    async with format_1.sandbox(database, "later", seed=2, retention=format_1.HOUR) as box:
        engine = box.engine
        parent = await box.start(waits("child"), id="parent")
        async with kit.Engine(database) as client:
            await (await client.get("parent")).send(word, "unread")
        for filters in ({}, {"status": "waiting"}, {"workflow": waits}, {"workflow": waits, "status": "failed"}):
            await engine.list(**filters)
            await engine.list(**filters, parent="parent", after="parent")
        await parent.latest(progress)
        await admin.counts(engine)
        await admin.counts(engine, "waits")
        await admin.queues(engine)
        await engine.schedules()
        await engine.unschedule("daily")
        await box.crash()
        await parent.terminate()
        await (await box.start(waits("signal"), id="parent", if_closed="restart")).cancel()
        await box.advance(9 * format_1.HOUR)
        assert await engine.list() == []


async def test_every_query_uses_an_index(sqlite_path, tmp_path, monkeypatch):
    statements, execute = {}, sqlite_sql._execute

    def recording(connection, statement, parameters=()):
        statements[statement] = parameters
        return execute(connection, statement, parameters)

    monkeypatch.setattr(sqlite_sql, "_execute", recording)
    await format_1.make(str(tmp_path / "scratch.db"), sqlite_path)
    await format_1.resume_and_check(sqlite_path)
    await operate(sqlite_path)
    queries = {it: given for it, given in statements.items() if re.match(r"\s*(SELECT|INSERT|UPDATE|DELETE)", it)}
    assert len(queries) > 60
    with closing(sqlite3.connect(sqlite_path)) as connection:
        partial = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE sql LIKE '% WHERE %'")}
        scans = [
            (" ".join(statement.split())[-150:], step)
            for statement, parameters in queries.items()
            for *_, step in connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
            if is_a_scan(step, partial)
        ]
    assert scans == []


def is_a_scan(step, partial_indexes):
    """A walk of a partial index visits only the open runs that the query is about."""
    found = re.match(r"SCAN (?:TABLE )?(kit_\w+|elder)(?:.* INDEX (\w+))?", step)
    return "AUTOMATIC" in step or bool(found and found[1] not in SMALL_TABLES and found[2] not in partial_indexes)
