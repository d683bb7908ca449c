"""Inside kit, every time and duration is a whole number of microseconds."""

from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from .errors import UsageError

Duration: TypeAlias = int | float | timedelta

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

NEVER = (datetime(9999, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND
"""A time that does not come. Later times, infinity among them, are cut down to it."""


def span(duration: Duration, what: str = "a duration") -> int:
    if isinstance(duration, timedelta):
        return max(-NEVER, min(duration // _MICROSECOND, NEVER))
    if isinstance(duration, bool) or not isinstance(duration, int | float) or duration != duration:
        raise UsageError(f"{what} must be a number of seconds or a timedelta, not {duration!r}")
    return round(max(-NEVER, min(duration * SECOND, NEVER)))


def positive_span(duration: Duration, what: str) -> int:
    if (length := span(duration, what)) <= 0:
        raise UsageError(f"{what} must be longer than zero, not {duration!r}")
    return length


def optional_span(duration: Duration | None, what: str) -> int | None:
    return None if duration is None else positive_span(duration, what)


def instant(when: datetime, what: str = "a time") -> int:
    if not isinstance(when, datetime) or when.utcoffset() is None:
        raise UsageError(f"{what} must be a datetime with a time zone, such as tzinfo=UTC, not {when!r}")
    return min((when - _EPOCH) // _MICROSECOND, NEVER)


def to_datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=max(0, min(at, NEVER)))


def to_text(at: int) -> str:
    return to_datetime(at).isoformat(timespec="seconds")
