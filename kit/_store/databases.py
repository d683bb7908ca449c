"""Choosing the driver for what the user typed."""

import os
import re

from .._model.errors import UsageError, missing_extra
from .seam import Database, Durability
from .sqlite import Sqlite

_CONNECTION_STRING = re.compile(r":/|^\s*(postgres(ql)?:|(host|dbname|user|password)=)")


def database_at(location: str | os.PathLike[str], durability: Durability, lease: int, create: bool) -> Database:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        raise UsageError("the database must be a path, ':memory:' or a postgresql:// URL")
    if not _CONNECTION_STRING.search(text):
        return Sqlite(text, durability, create)
    if not text.strip().startswith(("postgresql://", "postgres://")):  # Not quoted: it may hold a password.
        raise UsageError("cannot use this kind of address; give a plain path for SQLite, or a postgresql:// URL")
    try:
        from .postgres.database import Postgres
    except ModuleNotFoundError as error:
        raise missing_extra("PostgreSQL", error.name, "postgres") from None
    return Postgres(text.strip(), durability, lease, create)
