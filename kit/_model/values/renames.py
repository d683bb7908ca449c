"""Noticing a renamed or misspelt field that has a default, which it would otherwise take without a word."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from .shapes import SCALARS, fields_of, is_model, type_name

_SEQUENCES = (list, tuple)
_Judge: TypeAlias = Callable[[Any, set[str], set[str]], None]
"""Is given an object, the keys that it dropped and the fields that it was not given."""


def check_none_renamed(value: Any, stored: Any) -> None:
    """Raise if `value` both dropped a field of the `stored` data and has one that was not stored."""
    _walk(value, stored, _refuse_rename)


def check_none_misspelt(value: Any, given: Any) -> None:
    """JSON often has more keys than a class wants, so raise only for one that resembles an absent field."""
    _walk(value, given, _refuse_misspelling)


def _refuse_rename(value: Any, dropped: set[str], absent: set[str]) -> None:
    raise ValueError(
        f"the stored field {min(dropped)!r} of {type_name(type(value))} is gone and {min(absent)!r} "
        "is new, which looks like a rename; keep the old field while runs still hold it"
    )


def _refuse_misspelling(value: Any, dropped: set[str], absent: set[str]) -> None:
    kind: type = type(value)
    if is_model(kind):
        absent -= value.__pydantic_fields_set__
    if found := _misspelling(kind, frozenset(dropped), frozenset(absent)):
        raise ValueError(f"{type_name(kind)} has no field {found[0]!r}; write {found[1]!r}, or give that as well")


@lru_cache(maxsize=256)
def _misspelling(kind: Any, dropped: frozenset[str], absent: frozenset[str]) -> tuple[str, str] | None:
    aliases = {name: it.validation_alias for name, it in kind.model_fields.items()} if is_model(kind) else {}
    wanted = [key for name in sorted(absent) if type(key := aliases.get(name) or name) is str]
    unknown = sorted(dropped.difference(alias for alias in aliases.values() if type(alias) is str))
    return next(((key, field) for field in wanted for key in unknown if _is_slip(key, field)), None)


def _is_slip(key: str, field: str) -> bool:
    """Whether they differ only in case and separators, and by one letter added, lost or swapped with the next."""
    short, long = sorted((re.sub(r"[\W_]", "", name).lower() for name in (key, field)), key=len)
    if short == long or len(short) < 4 or len(long) > len(short) + 1:
        return short == long
    at = next((index for index, letter in enumerate(short) if letter != long[index]), len(short))
    if len(long) > len(short):
        return long[at].isalpha() and long[at + 1 :] == short[at:]
    return long[at : at + 2].isalpha() and long[at : at + 2][::-1] + long[at + 2 :] == short[at:]


def _walk(value: Any, stored: Any, judge: _Judge) -> None:
    for inner, inner_stored in _checked_parts(value, stored, judge):
        if type(inner_stored) not in SCALARS:
            _walk(inner, inner_stored, judge)


def _checked_parts(value: Any, stored: Any, judge: _Judge) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if isinstance(value, _SEQUENCES) and isinstance(stored, _SEQUENCES):
        return zip(value, stored, strict=False)
    if is_model(kind) and kind.__pydantic_root_model__:
        return [(value.root, stored)]
    if not isinstance(stored, dict):
        return ()
    if isinstance(value, dict):
        return zip(value.values(), stored.values(), strict=True) if len(value) == len(stored) else ()
    fields = fields_of(kind) or ()
    parts = [(getattr(value, name, None), stored[key]) for name, key, _ in fields if key in stored]
    if len(parts) < len(fields):
        known = {field.stored_name for field in fields}
        if dropped := stored.keys() - known - _kept_beside_fields(value):
            judge(value, dropped, known - stored.keys())
    return parts


def _kept_beside_fields(value: Any) -> set[str | None]:
    if isinstance(value, msgspec.Struct):
        return {value.__struct_config__.tag_field}
    return set(value.__pydantic_extra__ or ()) if is_model(type(value)) else set()
