"""Reaching into either kind of database from outside kit, as an operator's shell would."""

import itertools
import re
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager


def is_postgres(database):
    return "://" in database


@asynccontextmanager
async def outside_connection(database):
    """Gives `await execute(query, *parameters)`, which returns tuples."""
    if not is_postgres(database):
        with closing(sqlite3.connect(database, isolation_level=None, timeout=30)) as connection:

            async def execute(query, *parameters):
                return connection.execute(query, parameters).fetchall()

            yield execute
        return
    import asyncpg

    url, *schema = re.split(r"[?&]schema=", database)
    connection = await asyncpg.connect(url, server_settings={"search_path": schema[0] if schema else "kit"})

    async def execute(query, *parameters):
        numbers = itertools.count(1)
        rows = await connection.fetch(re.sub(r"\?", lambda _: f"${next(numbers)}", query), *parameters)
        return [tuple(row) for row in rows]

    try:
        yield execute
    finally:
        await connection.close()


async def query(database, text, *parameters):
    async with outside_connection(database) as execute:
        return await execute(text, *parameters)


@contextmanager
def writers_turn(path):
    """Holds the lock by which kit's writers take turns on a SQLite file."""
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield
