"""Guarantee 1: whatever the API has acknowledged survives a kill or a power cut."""

import os
import signal

import pytest

import kit

from ..support.sql import query
from ..support.workflows import collect, number
from .faults import table_refuses_rows


async def act_and_die(database, ledger, action):
    async with kit.Engine(database) as client:
        if action == "start":
            await client.start(collect(1), id="new")
        else:
            run = await client.get("old")
            await (run.send(number, 7) if action == "signal" else run.cancel())
        os.kill(os.getpid(), signal.SIGKILL)  # With no await first, so that a write that was left for later is lost.


@pytest.mark.parametrize("action", ["start", "signal", "cancel"])
async def test_it_survives_a_kill_that_comes_at_once(database, spawn, action):
    async with kit.Engine(database) as client:
        old = await client.start(collect(1), id="old")
        process = spawn(act_and_die, database, action=action)
        assert await process.exit_code() == -signal.SIGKILL, process.errors
        stored = {
            "start": "new" in [info.id for info in await client.list()],
            "signal": [it.value for it in await old.history() if it.unread] == [7],
            "cancel": (await old.info()).status == "cancelled",
        }
    assert [name for name in stored if stored[name]] == [action], f"the acknowledged {action} was lost"


async def test_a_write_that_fails_is_not_acknowledged(database):
    async with kit.Engine(database) as client, table_refuses_rows(database, "kit_runs"):
        with pytest.raises(kit.StorageError, match="refused"):
            await client.start(collect(1))
        assert await client.list() == []


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ("FULL", 1)), ({"durability": "process"}, ("NORMAL", 0))], ids=["default", "process"]
)
async def test_sqlite_syncs_each_commit_unless_told_otherwise(sqlite_path, options, expected):
    """A test cannot cut the power. A trigger runs on kit's own connection, so it can report that one's settings."""
    async with kit.Engine(sqlite_path, **options) as client:
        await query(sqlite_path, "CREATE TABLE settings (synchronous, fullfsync)")
        await query(
            sqlite_path,
            """CREATE TRIGGER report AFTER INSERT ON kit_runs BEGIN
                INSERT INTO settings SELECT * FROM pragma_synchronous, pragma_fullfsync;
            END""",
        )
        await client.start(collect(1))
    ((level, fullfsync),) = await query(sqlite_path, "SELECT DISTINCT * FROM settings")
    synchronous = ["OFF", "NORMAL", "FULL", "EXTRA"][level]
    assert (synchronous, fullfsync) == expected, f"it commits with {synchronous=} and {fullfsync=}"
