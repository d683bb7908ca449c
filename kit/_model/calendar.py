"""When a schedule ticks."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, tzinfo
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from .errors import UsageError
from .records import Record
from .times import NEVER, SECOND, Duration, instant, optional_span, to_datetime

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Calendar(Record):
    cron: str | None
    every: int | None
    tz: str

    @classmethod
    def checked(cls, cron: str | None, every: Duration | None, tz: str | ZoneInfo, now: int) -> "Calendar":
        if (cron is None) == (every is None):
            raise UsageError("a schedule takes either cron= or every=")
        calendar = cls(cron and " ".join(str(cron).split()), optional_span(every, "every"), str(tz))
        if not _is_known(calendar.tz):
            raise UsageError(f"unknown time zone {tz!r}; use an IANA name such as 'Europe/Paris'")
        # cronsim takes a first field of seconds, but then skips and doubles ticks when the clocks change.
        if len(fields := (calendar.cron or "").split()) == 6:
            raise UsageError(
                f"cron expression {cron!r} has six fields, and kit takes five: minute, hour, day, month, weekday. "
                f"Write {' '.join(fields[1:])!r} if the first is seconds, or {' '.join(fields[:5])!r} if the last is "
                "one too many. To tick more than once a minute, use every="
            )
        try:
            never = calendar.after(now) >= NEVER
        except CronSimError as error:
            raise UsageError(f"cron expression {cron!r}: {error}; write it like '30 9 * * MON-FRI'") from None
        if never:
            raise UsageError(f"the schedule {cron or every!r} would never tick")
        return calendar

    @property
    def works_here(self) -> bool:
        """False on a host that lacks its zone. An interval needs none."""
        return self.cron is None or _is_known(self.tz)

    def after(self, moment: int) -> int:
        """The first tick after `moment`, which for an interval is taken to be a tick."""
        return next(self._ticks_after(moment), NEVER)

    def latest(self, first: int, until: int, count: int) -> list[int]:
        """The last `count` ticks from the tick `first` to `until`, found without visiting all the others."""
        reach = self.every or 60 * SECOND
        while True:
            skipped = max(0, until - first - reach * count)
            start = first + skipped - skipped % (self.every or 1)
            found = deque([first] if start == first else [], maxlen=count)
            found += takewhile(lambda tick: tick <= until, self._ticks_after(start))
            if len(found) == count or start == first:
                return list(found)
            reach *= 8

    def _ticks_after(self, moment: int) -> Iterator[int]:
        if self.every is not None:
            yield from range(moment + self.every, NEVER, self.every)
            return
        expression = _NICKNAMES.get(str(self.cron).lower(), str(self.cron))
        for local in CronSim(expression, to_datetime(moment).astimezone(_zone(self.tz))):
            # In the repeated autumn hour cronsim can give an instant that is past.
            if (tick := instant(local)) > moment:
                yield (moment := tick)


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def _is_known(zone_name: str) -> bool:
    try:
        _zone(zone_name)
    except (KeyError, ValueError, OSError):
        return False
    return True
