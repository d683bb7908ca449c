"""The strict equality of the value rule: same types, same order, same zone, and NaN equals NaN."""

from array import array
from collections import deque
from collections.abc import Collection, Iterable
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from itertools import chain, compress
from operator import attrgetter
from reprlib import repr as brief
from typing import Any

from .. import limits
from .shapes import MODEL_SLOTS, NO_DEFAULT, SCALARS, Refusal, fields_of, is_model, type_name
from .tagged import Fields, too_deep

_PLAINLY_EQUAL = frozenset({type(None), bool, int, str, bytes})
_MANY = 12


def check_same(given: Any, back: Any, depth: int = 0) -> None:
    """Raise `Refusal` unless `back` is what was `given`."""
    kind = type(given)
    if kind is not type(back):
        if kind is int and type(back) is float and given == back:
            return
        name, other = type_name(kind), "dict" if type(back) is Fields else type_name(type(back))
        untyped = type(back) in SCALARS or type(back) in (list, dict, Fields)
        fix = (
            f"annotate it as {name}, or convert it first" if untyped else f"make it a {other}, or annotate it as {name}"
        )
        raise Refusal(f"this {name} would come back as {other}; {fix}")
    if kind in _PLAINLY_EQUAL:
        same = given == back
    elif kind is float or kind is Decimal or kind is complex:
        same = (kind is float and given == back != 0) or repr(given) == repr(back)
    elif kind is datetime or kind is time:
        same = given.tzinfo == back.tzinfo and _reading(given) == _reading(back)
        same = same and (type(given.tzinfo) is not timezone or given.tzname() in (back.tzname(), _unnamed(given)))
    elif depth >= limits.NESTING:
        raise too_deep()
    elif isinstance(given, list | tuple | deque):
        if same := len(given) == len(back):
            _check_each(range(len(given)), given, back, "[{}]", depth)
    elif isinstance(given, dict):
        if same := len(given) == len(back):
            _check_each(given, given, back, " (the key {!r})", depth)
            _check_each(given, given.values(), back.values(), "[{!r}]", depth)
    elif isinstance(given, set | frozenset):
        if same := len(given) == len(back):
            twins = {member: member for member in back}
            _check_each(given, given, [_twin(member, twins) for member in given], " (the member {!r})", depth)
    elif (fields := fields_of(kind)) is not None:
        ours, theirs = _state(given, fields), _state(back, fields)
        if lost := ours.keys() - theirs.keys():
            raise Refusal("it is not a field, so it would be lost; declare it").within(f".{min(lost)}")
        _check_each(ours, ours.values(), [theirs[name] for name in ours], ".{}", depth)
        same = True
    else:
        same = given == back
    if not same:
        shown = f"this {type_name(kind)} would come back changed"
        if brief(given) != brief(back):  # A secret, for one, shows as asterisks either way.
            shown = f"{brief(given)} would come back changed, as {brief(back)}"
        raise Refusal(f"{shown}; use plain data instead")


def _check_each(places: Iterable[Any], given: Collection[Any], back: Iterable[Any], step: str, depth: int) -> None:
    if len(given) >= _MANY and _all_same(list(given), list(back), depth + 1):
        return
    for place, ours, theirs in zip(places, given, back):  # noqa: B905 (lengths are checked)
        kind = type(ours)
        if kind is type(theirs) and (kind in _PLAINLY_EQUAL or (kind is float and ours)) and ours == theirs:
            continue
        try:
            check_same(ours, theirs, depth + 1)
        except Refusal as refusal:
            raise refusal.within(step.format(place)) from None


def _all_same(given: list[Any], back: list[Any], depth: int) -> bool:
    """The same test on many pairs at once, a type at a time, so that the loops are the interpreter's own.

    It cannot say where a difference is. After False, `check_same` takes the pairs one by one.
    """
    kinds = list(map(type, given))
    distinct = set(kinds)
    if kinds != list(map(type, back)):
        return False
    if distinct <= _PLAINLY_EQUAL:
        return given == back
    if len(distinct) == 1:
        return _all_same_of(kinds[0], given, back, depth)
    for group in [distinct & _PLAINLY_EQUAL, *({kind} for kind in distinct - _PLAINLY_EQUAL)]:
        chosen = list(map(group.__contains__, kinds))
        if not _all_same(list(compress(given, chosen)), list(compress(back, chosen)), depth):
            return False
    return True


def _all_same_of(kind: type, given: list[Any], back: list[Any], depth: int) -> bool:
    if kind is float:
        return array("d", given).tobytes() == array("d", back).tobytes()
    if depth >= limits.NESTING:
        return False
    if kind in (list, tuple, dict):
        views: tuple[Any, ...] = (iter, dict.values) if kind is dict else (iter,)
        return list(map(len, given)) == list(map(len, back)) and all(
            _all_same(_joined(map(view, given)), _joined(map(view, back)), depth + 1) for view in views
        )
    try:
        names = [field.name for field in fields_of(kind) or ()]
        if names and not (hasattr(given[0], "__dict__") and set(_joined(map(vars, given))).difference(names)):
            getters = map(attrgetter, [*names, *MODEL_SLOTS] if is_model(kind) else names)
            return all(_all_same(list(map(get, given)), list(map(get, back)), depth + 1) for get in getters)
        for ours, theirs in zip(given, back, strict=True):
            check_same(ours, theirs, depth)
    except (Refusal, AttributeError):
        return False
    return True


def _joined(parts: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(parts))


def _unnamed(clock: datetime | time) -> str | None:
    return timezone(clock.utcoffset() or timedelta()).tzname(None)


def _reading(clock: datetime | time) -> tuple[Any, ...]:
    return clock.replace(tzinfo=None), clock.fold, clock.utcoffset()


def _twin(member: Any, twins: dict[Any, Any]) -> Any:
    if member in twins:
        return twins[member]
    # NaN equals nothing, and a member that changed type may not equal its former self.
    return next((twin for twin in twins if repr(twin) == repr(member)), next(iter(twins)))


def _state(value: Any, fields: Iterable[Any]) -> dict[str, Any]:
    kind = type(value)
    state = {field.name: getattr(value, field.name, NO_DEFAULT) for field in fields}
    attributes = getattr(value, "__dict__", {})
    if not attributes.keys() <= state.keys():
        for name, attribute in attributes.items():
            if name != "__orig_class__" and not isinstance(getattr(kind, name, None), cached_property):
                state[name] = attribute
    if is_model(kind):
        state |= value.__pydantic_extra__ or {}
        state |= value.__pydantic_private__ or {}
    return state
