"""Noticing a renamed field that has a default, which would otherwise take that default without a word."""

from collections.abc import Iterable
from typing import Any

import msgspec

from .shapes import SCALARS, fields_of, is_model, type_name

_SEQUENCES = (list, tuple)


def check_none_renamed(value: Any, stored: Any) -> None:
    """Raise if `value` both dropped a field of the `stored` data and has one that was not stored."""
    for inner, inner_stored in _checked_parts(value, stored):
        if type(inner_stored) not in SCALARS:
            check_none_renamed(inner, inner_stored)


def _checked_parts(value: Any, stored: Any) -> Iterable[tuple[Any, Any]]:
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
            raise ValueError(
                f"the stored field {min(dropped)!r} of {type_name(kind)} is gone and {min(known - stored.keys())!r} "
                "is new, which looks like a rename; keep the old field while runs still hold it"
            )
    return parts


def _kept_beside_fields(value: Any) -> set[str | None]:
    if isinstance(value, msgspec.Struct):
        return {value.__struct_config__.tag_field}
    return set(value.__pydantic_extra__ or ()) if is_model(type(value)) else set()
