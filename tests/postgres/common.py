from ..support.sql import query
from ..support.workflows import job


async def writers_settings(engine, url, *names):
    """The values of the server's settings inside one of the engine's transactions."""
    values = ", ".join(f"current_setting('{name}', true)" for name in names)
    await query(url, f"ALTER TABLE kit_receipts ADD COLUMN settings text[] DEFAULT ARRAY[{values}]")
    await engine.start(job())
    ((settings,),) = await query(url, "SELECT settings FROM kit_receipts")
    return settings
