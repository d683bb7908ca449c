"""Counting what kit asks of a database, which unlike time does not depend on the machine."""

from collections import Counter
from contextlib import contextmanager

import pytest

from kit._store.postgres.sql import PostgresSql
from kit._store.sqlite_sql import Connection


@contextmanager
def counting():
    """Gives the counts of "queries", of the "rows" that they return, and of the "bytes" written in bulk."""
    counts = Counter()

    def counted_fetch(fetch):
        async def counted(sql, query, *parameters):
            rows = await fetch(sql, query, *parameters)
            counts.update(queries=1, rows=len(rows))
            return rows

        return counted

    def counted_write(write):
        async def counted(sql, changes):
            values = (value for rows in changes.values() for row in rows for value in row)
            size = sum(len(value) for value in values if isinstance(value, bytes))
            counts["bytes"] += size
            counts["bytes at once"] = max(counts["bytes at once"], size)
            await write(sql, changes)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for driver in (Connection, PostgresSql):
            patch.setattr(driver, "fetch", counted_fetch(driver.fetch))
            patch.setattr(driver, "write", counted_write(driver.write))
        yield counts
