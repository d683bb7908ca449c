"""Noticing a renamed or misspelt field that has a default, which it would otherwise take without a word."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import msgspec

from .shapes import SCALARS, fields_of, is_model, type_name

_SEQUENCES = (list, tuple)
_Keys: TypeAlias = tuple[tuple[str, str], ...]
"""Each field's name, once with each key that can stand for it."""


class _Check(NamedTuple):
    keys_of: Callable[[Any], _Keys]
    judge: Callable[[Any, frozenset[str], frozenset[str]], None]
    """Is given a class, the keys that an object of it dropped, and the keys of the fields that it was not given."""


def check_none_renamed(value: Any, stored: Any) -> None:
    """Raise if `value` both dropped a field of the `stored` data and has one that was not stored."""
    _walk(value, stored, _Check(_stored_keys, _refuse_rename))


def check_none_misspelt(value: Any, given: Any) -> None:
    """JSON often has more keys than a class wants, so raise only for one that resembles an absent field."""
    _walk(value, given, _Check(_json_keys, _refuse_misspelling))


@lru_cache(maxsize=1024)
def _stored_keys(kind: Any) -> _Keys:
    return tuple((field.name, field.stored_name) for field in fields_of(kind) or ())


@lru_cache(maxsize=1024)
def _json_keys(kind: Any) -> _Keys:
    if not hasattr(kind, "__pydantic_fields__"):
        return _stored_keys(kind)
    config = getattr(kind, "model_config", None)
    by_name = config is None or config.get("populate_by_name") or config.get("validate_by_name")
    keys = []
    for name, field in kind.__pydantic_fields__.items():
        alias = field.validation_alias or name
        keys += [(name, getattr(choice, "path", [choice])[0]) for choice in getattr(alias, "choices", [alias])]
        keys += [(name, name)] if by_name and alias != name else []
    return tuple(keys)


def _refuse_rename(kind: Any, dropped: frozenset[str], absent: frozenset[str]) -> None:
    raise ValueError(
        f"the stored field {min(dropped)!r} of {type_name(kind)} is gone and {min(absent)!r} "
        "is new, which looks like a rename; keep the old field while runs still hold it"
    )


@lru_cache(maxsize=256)  # The items of a list mostly have the same keys.
def _refuse_misspelling(kind: Any, dropped: frozenset[str], absent: frozenset[str]) -> None:
    for key, field in product(sorted(dropped), sorted(absent)):
        if _is_slip(key, field):
            raise ValueError(f"{type_name(kind)} has no field {key!r}; write {field!r}, or give that as well")


def _is_slip(key: str, field: str) -> bool:
    """Whether they differ only in case and separators, and by one letter added, lost or swapped with the next."""
    short, long = sorted((re.sub(r"[\W_]", "", name).lower() for name in (key, field)), key=len)
    if short == long or len(short) < 4 or len(long) > len(short) + 1:
        return short == long
    at = next((index for index, letter in enumerate(short) if letter != long[index]), len(short))
    if len(long) > len(short):
        return long[at].isalpha() and long[at + 1 :] == short[at:]
    return long[at : at + 2].isalpha() and long[at : at + 2][::-1] + long[at + 2 :] == short[at:]


def _walk(value: Any, stored: Any, check: _Check) -> None:
    for inner, inner_stored in _checked_parts(value, stored, check):
        if type(inner_stored) not in SCALARS:
            _walk(inner, inner_stored, check)


def _checked_parts(value: Any, stored: Any, check: _Check) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if isinstance(value, _SEQUENCES) and isinstance(stored, _SEQUENCES):
        return zip(value, stored, strict=False)
    if is_model(kind) and kind.__pydantic_root_model__:
        return [(value.root, stored)]
    if not isinstance(stored, dict):
        return ()
    if isinstance(value, dict):
        if len(value) == len(stored):  # Decoding may have changed the type of the keys.
            return zip(value.values(), stored.values(), strict=True)
        return [(item, stored[key]) for key, item in value.items() if key in stored]
    keys = check.keys_of(kind)
    parts = [(getattr(value, name, None), stored[key]) for name, key in keys if key in stored]
    if len(parts) < len(keys) and (dropped := stored.keys() - {key for _, key in keys} - _kept_beside_fields(value)):
        given = {name for name, key in keys if key in stored}
        check.judge(kind, frozenset(dropped), frozenset(key for name, key in keys if name not in given))
    return parts


def _kept_beside_fields(value: Any) -> set[str | None]:
    if isinstance(value, msgspec.Struct):
        return {value.__struct_config__.tag_field}
    return set(value.__pydantic_extra__ or ()) if is_model(type(value)) else set()
