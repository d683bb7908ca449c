"""Choosing the driver for what the user typed."""

from .._model.errors import missing_extra
from .locations import Location, postgres_url, sqlite_path, text_of
from .seam import Database, Durability
from .sqlite import Sqlite


def database_at(location: Location, durability: Durability, lease: int, create: bool) -> Database:
    text = text_of(location)
    if (url := postgres_url(text)) is None:
        return Sqlite(sqlite_path(text), durability, create)
    try:
        from .postgres.database import Postgres
    except ModuleNotFoundError as error:
        raise missing_extra("PostgreSQL", error.name, "postgres") from None
    return Postgres(url, durability, lease, create)
