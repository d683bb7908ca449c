"""The tagged encoding, for values that msgspec's own would change.

Standard types describe themselves. Users' classes are reduced to their fields, and only an annotation
turns those back into objects, so stored data never names code to run.
"""

import inspect
import sys
from collections.abc import Iterable
from enum import Enum
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.msgpack import Ext

from .. import limits
from .shapes import SCALARS, Field, Refusal, fields_of, is_model, type_name
from .standard import CONTAINERS, LEAVES

_FIELDS_TAG = 60
_PAIRS_TAG = 61
_REBUILD = {form.tag: form.rebuild for form in (*LEAVES.values(), *CONTAINERS.values())}
_REBUILD[_PAIRS_TAG] = lambda parts: dict(zip(*parts, strict=True))
_pack = msgspec.msgpack.Encoder().encode


class Fields(dict[str, Any]):
    """An object's fields. Hashable, because the object may have been a key or in a set."""

    __slots__ = ("unset",)

    unset: list[str]
    """The fields that a pydantic model was not given."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def too_deep() -> Refusal:
    return Refusal(f"it contains itself or is nested over {limits.NESTING} levels deep; flatten it")


def pack(value: Any) -> bytes:
    try:
        return _pack(_Reducer(SCALARS).reduce(value, 0, False))
    except (OverflowError, UnicodeError):  # So rare that each int and str is looked at only now.
        return _pack(_Reducer(SCALARS - {int, str}).reduce(value, 0, False))


def _unpack_tagged(tag: int, raw: memoryview) -> Any:
    parts = unpack(raw)
    if tag != _FIELDS_TAG:
        return _REBUILD[tag](parts)
    fields = Fields(parts[0])
    fields.unset = parts[1]
    return fields


unpack = msgspec.msgpack.Decoder(ext_hook=_unpack_tagged).decode


class _Reducer:
    """Turns a value into what MessagePack can hold. It takes the types in `as_is` to be that already."""

    def __init__(self, as_is: frozenset[type]) -> None:
        self._as_is = as_is

    def reduce(self, value: Any, depth: int, in_model: bool) -> Any:
        kind = type(value)
        if kind in self._as_is:
            return value
        if leaf := LEAVES.get(kind):
            return value if is_native(value) else Ext(leaf.tag, _pack(leaf.take_apart(value)))
        if depth >= limits.NESTING:
            raise too_deep()
        if kind is list:
            if self._as_is.issuperset(map(type, value)):
                return value
            return self._each(value.copy(), enumerate(value), "[{}]", depth, in_model)
        if kind is dict:
            items = self._each(value.copy(), value.items(), "[{!r}]", depth, in_model)
            if self._as_is.issuperset(map(type, value)):
                return items
            # As pairs, since a tagged value is not hashable.
            return Ext(_PAIRS_TAG, _pack([self.reduce(list(value), depth, in_model), list(items.values())]))
        if isinstance(value, Enum):
            return self.reduce(value.value, depth + 1, in_model)
        if container := CONTAINERS.get(tuple if isinstance(value, tuple) else kind):
            return Ext(container.tag, _pack(self.reduce(container.take_apart(value), depth, in_model)))
        if (fields := fields_of(kind)) is not None:
            return self._object(value, fields, depth, in_model)
        if inspect.isawaitable(value):
            raise Refusal(f"{value!r} is still to be awaited; put `await` before the call")
        if in_model:
            return _reduce_by_pydantic(value)
        raise Refusal(
            f"a {type_name(kind)} cannot be stored; use standard types, or an annotated Struct, dataclass, "
            "attrs class or pydantic model"
        )

    def _each(self, into: Any, entries: Iterable[tuple[Any, Any]], step: str, depth: int, in_model: bool) -> Any:
        as_is = self._as_is
        for place, value in entries:
            if type(value) not in as_is:
                try:
                    into[place] = self.reduce(value, depth + 1, in_model)
                except Refusal as refusal:
                    raise refusal.within(step.format(place)) from None
        return into

    def _object(self, value: Any, fields: tuple[Field, ...], depth: int, in_model: bool) -> Any:
        entries = {stored: it for name, stored, _ in fields if (it := getattr(value, name, UNSET)) is not UNSET}
        unset = []
        if is_model(type(value)):
            if value.__pydantic_root_model__:
                return self.reduce(value.root, depth + 1, True)
            unset, in_model = sorted(entries.keys() - value.__pydantic_fields_set__), True
            entries |= value.__pydantic_extra__ or {}
        elif isinstance(value, msgspec.Struct):
            config = value.__struct_config__
            if config.tag_field is not None:
                entries = {config.tag_field: config.tag} | entries
            if config.array_like:
                return self.reduce(tuple(entries.values()), depth, in_model)
        return Ext(_FIELDS_TAG, _pack([self._each(entries, entries.items(), ".{}", depth, in_model), unset]))


def is_native(value: Any) -> bool:
    """Whether this is a string or integer that MessagePack can hold."""
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return type(value) is str and (value.isascii() or value.encode(errors="ignore").decode() == value)


def _reduce_by_pydantic(value: Any) -> Any:
    """pydantic's own types, such as URLs. The codec checks that they come back whole."""
    try:
        return sys.modules["pydantic_core"].to_jsonable_python(value, fallback=str)
    except ValueError as error:
        raise Refusal(f"pydantic cannot store a {type_name(type(value))}: {error}") from None
