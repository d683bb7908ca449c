"""How to look inside the kinds of class that hold data."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

NO_DEFAULT: Any = object()
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
MODEL_SLOTS = ("__pydantic_extra__", "__pydantic_private__")
"""Where a pydantic model keeps what is not a field."""


class Field(NamedTuple):
    name: str
    stored_name: str
    default: Any


class Refusal(Exception):
    """A value cannot be kept. The path to it is collected as this unwinds."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def within(self, step: str) -> "Refusal":
        self.path = step + self.path
        return self


def is_model(kind: Any) -> bool:
    """Whether this is a pydantic model class, found out without importing pydantic."""
    return hasattr(kind, "__pydantic_root_model__")


def _fields_of(kind: Any) -> tuple[Field, ...] | None:
    """The fields of a Struct, dataclass, attrs class or pydantic model; None for any other class."""
    if issubclass(kind, msgspec.Struct):
        names = kind.__struct_fields__
        defaults = (msgspec.NODEFAULT,) * len(names) + kind.__struct_defaults__
        return tuple(map(_field, names, kind.__struct_encode_fields__, defaults[len(defaults) - len(names) :]))
    if dataclasses.is_dataclass(kind):
        return tuple(_field(f.name, f.name, f.default, f.default_factory) for f in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(_field(a.name, a.name, a.default) for a in kind.__attrs_attrs__)
    if is_model(kind):
        return tuple(_field(n, n, f.default, f.default_factory) for n, f in kind.model_fields.items())
    return None


fields_of: Callable[[type], tuple[Field, ...] | None] = lru_cache(maxsize=1024)(_fields_of)


def _field(name: str, stored_name: str, default: Any, factory: Callable[[], Any] | Any = None) -> Field:
    factory = getattr(default, "factory", factory)
    # Only these factories are known to give the same value each time.
    if factory in (list, dict, set, tuple, frozenset):
        default = factory()
    elif callable(factory) or default is msgspec.NODEFAULT or default is dataclasses.MISSING:
        default = NO_DEFAULT
    return Field(name, stored_name, default)


def omits_defaults(annotation: Any) -> bool:
    """Whether the annotation holds, at any depth, a Struct with `omit_defaults=True`."""
    parts: list[Any] = [msgspec.inspect.type_info(annotation)]
    seen = set()
    for part in parts:
        if isinstance(part, msgspec.inspect.StructType) and part.cls.__struct_config__.omit_defaults:
            return True
        if isinstance(part, tuple):
            parts += part
        elif isinstance(part, msgspec.inspect.Type | msgspec.inspect.Field) and id(part) not in seen:
            seen.add(id(part))
            parts += msgspec.structs.astuple(part)
    return False


def type_name(kind: Any) -> str:
    return kind.__name__ if type(kind) is type or hasattr(kind, "__mro__") else repr(kind)
