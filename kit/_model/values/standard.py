"""The standard types that MessagePack would lose, each as a tagged value that needs no annotation."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from .shapes import Refusal


class Form(NamedTuple):
    """`tag` is part of the storage format."""

    tag: int
    take_apart: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _zone_parts(zone: tzinfo | None) -> Any:
    if zone is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key is not None:
        return zone.key
    # pydantic parses offsets into a class of its own, which equals the standard one.
    if isinstance(zone, timezone) or type(zone).__name__ == "TzInfo":
        offset = zone.utcoffset(None) or timedelta()
        named = isinstance(zone, timezone) and zone.tzname(None) != timezone(offset).tzname(None)
        return [offset // timedelta(microseconds=1), *([zone.tzname(None)] if named else [])]
    raise Refusal(f"the time zone {zone!r} cannot be stored; use zoneinfo.ZoneInfo or datetime.timezone")


def _zone(parts: Any) -> tzinfo | None:
    if isinstance(parts, list):
        return timezone(timedelta(microseconds=parts[0]), *parts[1:])
    return None if parts is None else ZoneInfo(parts)


def _clock_form(tag: int, kind: type[datetime] | type[time]) -> Form:
    return Form(
        tag,
        lambda it: [it.replace(tzinfo=None).isoformat(), it.fold, _zone_parts(it.tzinfo)],
        lambda parts: kind.fromisoformat(parts[0]).replace(fold=parts[1], tzinfo=_zone(parts[2])),
    )


LEAVES: dict[type, Form] = {
    int: Form(1, hex, lambda text: int(text, 16)),
    str: Form(2, lambda it: it.encode(errors="surrogatepass"), lambda raw: raw.decode(errors="surrogatepass")),
    bytearray: Form(3, bytes, bytearray),
    datetime: _clock_form(4, datetime),
    time: _clock_form(5, time),
    date: Form(6, date.isoformat, date.fromisoformat),
    timedelta: Form(7, lambda it: [it.days, it.seconds, it.microseconds], lambda parts: timedelta(*parts)),
    Decimal: Form(8, str, Decimal),
    UUID: Form(9, str, UUID),
    complex: Form(10, lambda it: [it.real, it.imag], lambda parts: complex(*parts)),
    Fraction: Form(11, str, Fraction),
    range: Form(12, lambda it: [it.start, it.stop, it.step], lambda parts: range(*parts)),
    PosixPath: Form(13, bytes, lambda raw: PosixPath(raw.decode(errors="surrogateescape"))),
    PurePosixPath: Form(14, str, PurePosixPath),
    PureWindowsPath: Form(15, str, PureWindowsPath),
    IPv4Address: Form(16, str, IPv4Address),
    IPv6Address: Form(17, str, IPv6Address),
    IPv4Network: Form(18, str, IPv4Network),
    IPv6Network: Form(19, str, IPv6Network),
    ZoneInfo: Form(20, _zone_parts, _zone),
    timezone: Form(21, _zone_parts, _zone),
    WindowsPath: Form(22, str, WindowsPath),
}

CONTAINERS: dict[type, Form] = {
    tuple: Form(40, list, tuple),
    set: Form(41, list, set),
    frozenset: Form(42, list, frozenset),
    deque: Form(43, lambda it: [list(it), it.maxlen], lambda parts: deque(*parts)),
    OrderedDict: Form(44, dict, OrderedDict),
    Counter: Form(45, dict, Counter),
}
