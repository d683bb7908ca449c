"""Today's kit against a database in the first format."""

import shutil

import kit

from ..fixtures import format_1
from ..support.sql import query


async def test_every_kind_of_wait_resumes(sqlite_path):
    shutil.copyfile(format_1.PATH, sqlite_path)
    async with kit.Engine(sqlite_path) as client:
        statuses = {info.status for info in await client.list()}
    assert statuses == {"pending", "running", "waiting", "paused", "blocked", "completed"}
    await format_1.resume_and_check(sqlite_path)


async def test_its_schema_once_migrated_is_that_of_a_new_database(sqlite_path, tmp_path):
    async def schema_of(path):
        async with kit.Engine(path):
            pass
        indexes = await query(path, "SELECT name, sql FROM sqlite_master WHERE type = 'index' ORDER BY name")
        columns = "SELECT t.name, c.* FROM sqlite_master AS t, pragma_table_info(t.name) AS c ORDER BY 1, 2"
        return indexes, await query(path, columns)

    shutil.copyfile(format_1.PATH, sqlite_path)
    assert await schema_of(sqlite_path) == await schema_of(str(tmp_path / "new.db"))
