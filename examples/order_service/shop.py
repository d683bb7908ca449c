"""Stands in for the warehouse, the payment provider and the carrier."""

import sqlite3
from contextlib import closing
from pathlib import Path


class Shop:
    """Like a real provider, it does the work of each idempotency key once, however often it is asked."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def perform(self, action: str, order_id: str, idempotency_key: str) -> None:
        self._execute("INSERT OR IGNORE INTO actions VALUES (?, ?, ?)", idempotency_key, order_id, action)

    def actions(self, order_id: str) -> list[str]:
        rows = self._execute("SELECT action FROM actions WHERE order_id = ? ORDER BY rowid", order_id)
        return [action for (action,) in rows]

    def _execute(self, statement: str, *values: str) -> list[tuple[str]]:
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS actions (key TEXT PRIMARY KEY, order_id TEXT, action TEXT)")
            return connection.execute(statement, values).fetchall()
