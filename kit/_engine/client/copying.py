"""`kit.copy_database`."""

from contextlib import AsyncExitStack

from ..._model.errors import UsageError
from ..._model.times import SECOND
from ..._store import copying
from ..._store.databases import database_at
from ..._store.locations import Location
from ..._store.sqlite import Sqlite


async def copy_database(source: Location, target: Location) -> int:
    """Copy a stopped SQLite database, open runs included, into an empty PostgreSQL one.

    Returns the number of runs. The source is left as it is; do not start engines on both.
    """
    old, new = (database_at(source, "full", 0, create=False), database_at(target, "full", 3600 * SECOND, create=True))
    if not isinstance(old, Sqlite) or isinstance(new, Sqlite):
        raise UsageError("the source must be the path of a SQLite database, and the target a postgresql:// URL")
    async with AsyncExitStack() as stack:
        for database in (old, new):
            stack.push_async_callback(database.close)
            await database.open(lambda: None)
        return await copying.copy(old, new)
