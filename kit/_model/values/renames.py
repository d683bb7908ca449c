"""Noticing a renamed or misspelt field that has a default, which it would otherwise take without a word."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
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
    if is_model(kind := type(value)):
        dropped -= {
            field.validation_alias for field in kind.model_fields.values() if type(field.validation_alias) is str
        }
        absent -= value.__pydantic_fields_set__
    keys = {key.lower(): key for key in sorted(dropped)}
    for field in sorted(absent):
        for alike in get_close_matches(field.lower(), keys, n=1, cutoff=0.8):
            raise ValueError(f"{type_name(kind)} has no field {keys[alike]!r}; write {field!r}, or give that as well")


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
