"""A time zone that only some hosts have."""

import tempfile
import zoneinfo
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from kit.testing import Sandbox

from . import DAY

RARE_ZONE = "Atlantis"


@contextmanager
def rare_zone_installed():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, RARE_ZONE).write_bytes(files("tzdata").joinpath("zoneinfo/UTC").read_bytes())
        zoneinfo.reset_tzpath([folder])
        try:
            yield
        finally:
            zoneinfo.reset_tzpath()
            zoneinfo.ZoneInfo.clear_cache(only_keys=[RARE_ZONE])


async def strand_a_schedule(database, call):
    """Leave a schedule named "nightly" that came due on a host without its zone."""
    async with Sandbox([call.workflow], database=database) as box:
        with rare_zone_installed():
            await box.engine.schedule("nightly", call, cron="@daily", tz=RARE_ZONE)
        await box.advance(DAY)
