"""The tagged encoding, for values that msgspec's own would change.

Standard types describe themselves. Users' classes are reduced to their fields, and only an annotation
turns those back into objects, so stored data never names code to run.
"""

import sys
from enum import Enum
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from .. import limits
from .shapes import Refusal, fields_of, is_model, type_name
from .standard import CONTAINERS, LEAVES

_FIELDS_TAG = 60
_PAIRS_TAG = 61
_REBUILD = {form.tag: form.rebuild for form in (*LEAVES.values(), *CONTAINERS.values())}
_REBUILD[_PAIRS_TAG] = lambda parts: dict(zip(*parts, strict=True))
_pack = msgspec.msgpack.Encoder().encode


class Fields(dict[str, Any]):
    """An object's fields. Hashable, because the object may have been a key or in a set."""

    unset: list[str]
    """The fields that a pydantic model was not given."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def too_deep() -> Refusal:
    return Refusal(f"it contains itself or is nested over {limits.NESTING} levels deep; flatten it")


def pack(value: Any) -> bytes:
    return _pack(_reduce(value, 0, False))


def _unpack_tagged(tag: int, raw: memoryview) -> Any:
    parts = unpack(raw)
    if tag != _FIELDS_TAG:
        return _REBUILD[tag](parts)
    fields = Fields(parts[0])
    fields.unset = parts[1]
    return fields


unpack = msgspec.msgpack.Decoder(ext_hook=_unpack_tagged).decode


def _reduce(value: Any, depth: int, in_model: bool) -> Any:
    kind = type(value)
    if value is None or kind is bool or kind is float or kind is bytes or is_native(value):
        return value
    if leaf := LEAVES.get(kind):
        return Ext(leaf.tag, _pack(leaf.take_apart(value)))
    if depth >= limits.NESTING:
        raise too_deep()
    if kind is list:
        return _reduce_each(enumerate(value), "[{}]", depth, in_model)
    if kind is dict:
        keys = [_reduce(key, depth + 1, in_model) for key in value]
        items = _reduce_each(value.items(), "[{!r}]", depth, in_model)
        if Ext in map(type, keys):  # A tagged value is not hashable.
            return Ext(_PAIRS_TAG, _pack([keys, items]))
        return dict(zip(keys, items, strict=True))
    if container := CONTAINERS.get(tuple if isinstance(value, tuple) else kind):
        return Ext(container.tag, _pack(_reduce(container.take_apart(value), depth, in_model)))
    if isinstance(value, Enum):
        return _reduce(value.value, depth + 1, in_model)
    if fields_of(kind) is not None:
        return _reduce_object(value, depth, in_model or is_model(kind))
    if in_model:
        return _reduce_by_pydantic(value)
    raise Refusal(
        f"a {type_name(kind)} cannot be stored; use standard types, or an annotated Struct, dataclass, "
        "attrs class or pydantic model"
    )


def is_native(value: Any) -> bool:
    """Whether this is a string or integer that MessagePack can hold."""
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return type(value) is str and (value.isascii() or value.encode(errors="ignore").decode() == value)


def _reduce_each(entries: Any, step: str, depth: int, in_model: bool) -> list[Any]:
    reduced = []
    for place, value in entries:
        try:
            reduced.append(_reduce(value, depth + 1, in_model))
        except Refusal as refusal:
            raise refusal.within(step.format(place)) from None
    return reduced


def _reduce_object(value: Any, depth: int, in_model: bool) -> Any:
    kind = type(value)
    present = [f for f in fields_of(kind) or () if getattr(value, f.name, msgspec.UNSET) is not msgspec.UNSET]
    entries = [(f.stored_name, getattr(value, f.name)) for f in present]
    unset = []
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        if config.tag_field is not None:
            entries.insert(0, (config.tag_field, config.tag))
        if config.array_like:
            return _reduce(tuple(item for _, item in entries), depth, in_model)
    elif is_model(kind):
        if kind.__pydantic_root_model__:
            return _reduce(value.root, depth + 1, True)
        entries += (value.model_extra or {}).items()
        unset = [f.name for f in present if f.name not in value.model_fields_set]
    fields = dict(zip(dict(entries), _reduce_each(entries, ".{}", depth, in_model), strict=True))
    return Ext(_FIELDS_TAG, _pack([fields, unset]))


def _reduce_by_pydantic(value: Any) -> Any:
    """pydantic's own types, such as URLs. The codec checks that they come back whole."""
    try:
        return sys.modules["pydantic_core"].to_jsonable_python(value, fallback=str)
    except ValueError as error:
        raise Refusal(f"pydantic cannot store a {type_name(type(value))}: {error}") from None
