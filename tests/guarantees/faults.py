"""Making a database refuse writes, from outside kit."""

import asyncio
import logging
from contextlib import asynccontextmanager, contextmanager

from ..support.sql import is_postgres, outside_connection


@asynccontextmanager
async def table_refuses_rows(database, table):
    """PostgreSQL refuses as late as it can, at the COMMIT itself. SQLite has no such triggers."""
    async with outside_connection(database) as execute:
        if is_postgres(database):
            await execute("CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'refused'; END$$")
            await execute(
                f"CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON {table} INITIALLY DEFERRED "
                "FOR EACH ROW EXECUTE FUNCTION fail()"
            )
        else:
            await execute(f"CREATE TRIGGER refuse BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'refused'); END")
        try:
            yield
        finally:
            await execute("DROP FUNCTION fail CASCADE" if is_postgres(database) else "DROP TRIGGER refuse")


@contextmanager
def retry_warning():
    """Gives a future that is done once kit has said that it will try a write again."""
    warned = asyncio.get_running_loop().create_future()

    class Listener(logging.Handler):
        def emit(self, record):
            if "trying again" in record.getMessage() and not warned.done():
                warned.set_result(None)

    logger, listener = logging.getLogger("kit"), Listener()
    logger.addHandler(listener)
    try:
        yield warned
    finally:
        logger.removeHandler(listener)
