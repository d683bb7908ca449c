"""Names, times and values as text that is safe to show, in a page or a terminal."""

import base64
import dataclasses
import itertools
import json
import math
import re
from collections import deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import msgspec

from .._engine.client.info import RunInfo, RunReport, ScheduleInfo, public

# Control characters, line separators, marks that reorder text, and surrogates, which cannot be encoded.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
_LONGEST_INT_BITS = 14_000
"""Python refuses to write an integer of over 4,300 decimal digits."""


class Excerpt(NamedTuple):
    text: str
    cut: bool


def inert(text: str, keep: str = "") -> str:
    """Spell out, as JSON would, the characters that act on a display, except those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else json.dumps(found[0])[1:-1], text)


def duration(length: timedelta) -> str:
    seconds = max(0.0, length.total_seconds())
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s".replace(".0s", "s")
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(when: datetime, now: datetime) -> str:
    if (distance := abs(now - when)) < timedelta(seconds=1):
        return "just now"
    rough = duration(timedelta(seconds=int(distance.total_seconds())))
    return f"{rough} ago" if when < now else f"in {rough}"


def stamp(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def excerpt(text: str, most: int | None) -> Excerpt:
    return Excerpt(text[:most], most is not None and len(text) > most)


def value_text(value: Any, most: int | None = None, indent: int | None = 2) -> Excerpt:
    """The value as JSON, up to `most` characters. The parts beyond those are never visited."""
    return excerpt(json.dumps(jsonable(value, most), indent=indent, ensure_ascii=False), most)


def jsonable(value: Any, most: int | None = None) -> Any:
    """What strict JSON can hold; `docs/cli.md` has the rules. With `most`, only enough for that many characters."""
    allowance: Iterator[int] = itertools.count() if most is None else iter(range(most))

    def convert(it: Any) -> Any:
        match it:
            case str():
                return it[:most]
            case int() if it.bit_length() > _LONGEST_INT_BITS:
                return hex(it)
            case float() if not math.isfinite(it):
                return json.dumps(it)
            case None | int() | float():
                return it
            case bytes() | bytearray():
                return base64.b64encode(it[:most]).decode()
            case msgspec.Struct():
                return convert(msgspec.structs.asdict(it))
            case RunReport():
                return convert(public(it))
            case RunInfo() | ScheduleInfo():
                return convert(dataclasses.asdict(it))
            case dict():
                pairs = [[convert(key), convert(item)] for (key, item), _ in zip(it.items(), allowance, strict=False)]
                named = {key if isinstance(key, str) else json.dumps(key): item for key, item in pairs}
                return named if len(named) == len(pairs) else pairs  # Or 1 and "1" would lose one of the two.
            case list() | tuple() | deque() | set() | frozenset():
                items = [convert(item) for item, _ in zip(it, allowance, strict=False)]
                return sorted(items, key=_set_order) if isinstance(it, set | frozenset) else items
            case date() | time():
                return it.isoformat()
            case timedelta():
                return msgspec.to_builtins(it)
        return str(it)

    return convert(value)


def _set_order(item: Any) -> tuple[bool, Any]:
    return (False, item) if isinstance(item, int | float) else (True, json.dumps(item))
