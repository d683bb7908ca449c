"""Choosing the driver for what the user typed."""

import os

from .._model.errors import UsageError
from .seam import Database, Durability
from .sqlite import Sqlite


def database_at(location: str | os.PathLike[str], durability: Durability, lease: int, create: bool) -> Database:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip():
        raise UsageError("the database must be a path, ':memory:' or a postgresql:// URL")
    scheme, is_url, _ = text.strip().partition(":/")
    if not is_url:
        return Sqlite(text, durability, create)
    if scheme not in ("postgresql", "postgres") or not text.strip().startswith(f"{scheme}://"):
        raise UsageError(f"cannot use a {scheme[:30]!r} URL; give a plain path for SQLite, or a postgresql:// URL")
    try:
        from .postgres import Postgres
    except ModuleNotFoundError as error:
        raise UsageError(f"PostgreSQL needs {error.name}; install durable-kit[postgres]") from None
    return Postgres(text.strip(), durability, lease, create)
