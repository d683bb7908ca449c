"""What an object holds at one moment, to tell later whether it has changed."""

import sys
from collections import deque
from collections.abc import Container, Iterator, Sequence
from enum import Enum
from functools import lru_cache
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from .shapes import SCALARS, fields_of
from .standard import LEAVES

_IMMUTABLE = SCALARS | LEAVES.keys() - {bytearray}
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, bytearray)
_ABSENT = object()


class Place(NamedTuple):
    holder: object
    parts: dict[Any, Any]
    """Each attribute or item: its value if that is immutable, and otherwise its type."""


class Contents(dict[str, Place]):
    """All that can be reached from `roots` through data and the application's objects, by its path.

    Objects of libraries, such as clients, are not looked into or counted. Nor are those whose id is in `skipped`.
    """

    def __init__(self, roots: Sequence[object], package: str, skipped: Container[int]) -> None:
        self.size = 0
        seen, unvisited = set(), [(f"{index}:{type(it).__name__}", it) for index, it in enumerate(roots)]
        for path, holder in unvisited:
            if id(holder) in seen or id(holder) in skipped or not _can_look_into(holder, package):
                continue
            seen.add(id(holder))
            parts = {}
            for key, part in _parts(holder):
                if type(part) in _IMMUTABLE or isinstance(part, Enum):
                    parts[key] = part
                elif _can_look_into(part, package):
                    parts[key] = type(part)
                    unvisited.append((path + _step(holder, key), part))
            self[path] = Place(holder, parts)
            self.size += len(parts)

    def changes_since(self, before: "Contents") -> Iterator[tuple[str, Any]]:
        """The path of each holder that has changed, with each key at which it has."""
        for path, (holder, parts) in self.items():
            if (earlier := before[path].parts if path in before else {}) != parts:
                # An attribute that now holds a client, where it held None, is a connection made on first use.
                gone = [key for key in earlier if key not in parts and not hasattr(holder, str(key))]
                yield from ((path, key) for key in (*parts, *gone) if not self.agrees(before, path, key))

    def agrees(self, other: "Contents", path: str, key: Any) -> bool:
        ours, theirs = (it[path].parts.get(key, _ABSENT) if path in it else _ABSENT for it in (self, other))
        return ours is theirs or bool(ours == theirs)

    def describe(self, path: str, key: Any) -> str:
        return path.partition(":")[2] + _step(self[path].holder, key)


def _step(holder: object, key: Any) -> str:
    return f"[{key!r}]" if isinstance(holder, _CONTAINERS) else f".{key}"


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return list(holder.items())
    if isinstance(holder, set | frozenset):
        return [(member, True) for member in list(holder)]
    if isinstance(holder, _CONTAINERS):
        return [(0, bytes(holder))] if isinstance(holder, bytearray) else list(enumerate(list(holder)))
    kind: type = type(holder)
    slots = [(name, getattr(holder, name, None)) for name in _slots(kind)]
    return [*getattr(holder, "__dict__", {}).items(), *slots]


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, it in members if isinstance(it, MemberDescriptorType) and not name.endswith("__")]


def _can_look_into(it: object, package: str) -> bool:
    kind: type = type(it)
    return isinstance(it, _CONTAINERS) or _is_data_or_the_applications(kind, package)


@lru_cache(maxsize=1024)
def _is_data_or_the_applications(kind: type, package: str) -> bool:
    top = str(kind.__module__).partition(".")[0]
    if issubclass(kind, type | ModuleType | Enum):
        return False
    if top == package or fields_of(kind) is not None or kind.__name__ == "SimpleNamespace":
        return True
    installed = "-packages" in str(getattr(sys.modules.get(top), "__file__", ""))
    return not (installed or top == "kit" or (top in sys.stdlib_module_names and top != "__main__"))
