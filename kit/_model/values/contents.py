"""What an object holds at one moment, to tell later whether it has changed."""

import sys
from collections import deque
from collections.abc import Container, Iterator, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from .shapes import SCALARS, fields_of
from .standard import LEAVES

_IMMUTABLE = (*(SCALARS | LEAVES.keys() - {bytearray}), Enum)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, bytearray)
_ABSENT = object()
_ORDER = "the order of its keys"


class TooLarge(Exception):
    pass


class Place(NamedTuple):
    holder: object
    parent: str | None
    parts: dict[Any, Any]
    """Each attribute or item: its value if that is immutable, and otherwise its type."""


class Contents(dict[str, Place]):
    """All that can be reached from `roots` through data and the application's objects, by its path.

    Objects of libraries, such as clients, are not looked into or counted. Nor are those whose id is in `skipped`.
    Nothing here uses `isinstance`, which would make a lazy proxy load what it stands for.
    """

    def __init__(self, roots: Sequence[Any], package: str, skipped: Container[int], most: int | None) -> None:
        self.size = 0
        seen = set()
        unvisited: list[tuple[str, str | None, Any]]
        unvisited = [(f"{index}:{type(it).__name__}", None, it) for index, it in enumerate(roots)]
        for path, parent, holder in unvisited:
            if id(holder) in seen or id(holder) in skipped or not _can_look_into(holder, package):
                continue
            seen.add(id(holder))
            self.size += len(holder) if type(holder) in _CONTAINERS else 1
            if most is not None and self.size > most:
                raise TooLarge
            parts: dict[Any, Any] = {}
            for key, part in _parts(holder).items():
                if issubclass(type(part), _IMMUTABLE):
                    parts[key] = part
                elif _can_look_into(part, package):
                    parts[key] = type(part)
                    unvisited.append((path + _step(holder, key), path, part))
            if issubclass(type(holder), dict) and len(holder) > 1:
                parts[_ORDER] = list(holder)
            self[path] = Place(holder, parent, parts)

    def leads_through(self, path: str | None, ids: Container[int]) -> bool:
        while path is not None and id(self[path].holder) not in ids:
            path = self[path].parent
        return path is not None

    def changes_since(self, before: "Contents") -> Iterator[tuple[str, Any]]:
        """The path of each holder that has changed, with each key at which it has."""
        for path, (holder, _, parts) in self.items():
            if (earlier := before[path].parts if path in before else {}) != parts:
                # An attribute that now holds a client, where it held None, is a connection made on first use.
                gone = [key for key in earlier if key not in parts and not hasattr(holder, str(key))]
                yield from ((path, key) for key in (*parts, *gone) if not self.agrees(before, path, key))

    def agrees(self, other: "Contents", path: str, key: Any) -> bool:
        ours, theirs = (it[path].parts.get(key, _ABSENT) if path in it else _ABSENT for it in (self, other))
        return ours is theirs or bool(ours == theirs)

    def describe(self, path: str, key: Any) -> str:
        return path.partition(":")[2] + _step(self[path].holder, key)


def identical_parts(ours: Sequence[object], theirs: Sequence[object], package: str) -> Iterator[object]:
    """The outermost objects that both hold, in the same place."""
    seen, pairs = set(), list(zip(ours, theirs, strict=False))
    for one, other in pairs:
        if id(one) in seen or type(one) is not type(other) or not _can_look_into(one, package):
            continue
        seen.add(id(one))
        if one is other:
            yield one
        else:
            twins = _parts(other)
            pairs += [(part, twins[key]) for key, part in _parts(one).items() if key in twins]


def _step(holder: object, key: Any) -> str:
    return f"[{key!r}]" if issubclass(type(holder), _CONTAINERS) else f".{key}"


def _parts(holder: Any) -> dict[Any, Any]:
    kind: Any = type(holder)
    if issubclass(kind, dict):
        return dict(holder)
    if issubclass(kind, set | frozenset):
        return dict.fromkeys(list(holder), True)
    if issubclass(kind, _CONTAINERS):
        return {0: bytes(holder)} if issubclass(kind, bytearray) else dict(enumerate(list(holder)))
    parts = getattr(holder, "__dict__", {}) | {name: getattr(holder, name, None) for name in _slots(kind)}
    return {name: it for name, it in parts.items() if type(getattr(kind, name, None)) is not cached_property}


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, it in members if isinstance(it, MemberDescriptorType) and not name.endswith("__")]


def _can_look_into(it: object, package: str) -> bool:
    kind: Any = type(it)
    return issubclass(kind, _CONTAINERS) or _is_data_or_the_applications(kind, package)


@lru_cache(maxsize=1024)
def _is_data_or_the_applications(kind: Any, package: str) -> bool:
    top = str(kind.__module__).partition(".")[0]
    if issubclass(kind, (type, ModuleType, *_IMMUTABLE)):
        return False
    if top == package or fields_of(kind) is not None or kind.__name__ == "SimpleNamespace":
        return True
    installed = "-packages" in str(getattr(sys.modules.get(top), "__file__", ""))
    return not (installed or top == "kit" or (top in sys.stdlib_module_names and top != "__main__"))
