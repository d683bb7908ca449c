"""Fingerprints tell whether a call has the arguments that it had before.

They leave out what may change harmlessly between processes and deploys: the order of sets, dicts and
keywords, the names of data classes, and whatever is at its default. They are part of the storage format.
"""

import copy
from collections import deque
from enum import Enum
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from .. import limits
from .shapes import NO_DEFAULT, SCALARS, Refusal, fields_of, is_model
from .standard import LEAVES
from .tagged import is_native, too_deep

_VERSION = b"kit-1"
_OPAQUE, _SET, _MAP = 100, 101, 102
_pack = msgspec.msgpack.Encoder().encode
_pack_sorted = msgspec.msgpack.Encoder(order="deterministic").encode
_blank = blake2b(digest_size=12, person=_VERSION)


class Arguments:
    """A call's arguments, by name. Those that hold no data, such as a client, count by their type."""

    __slots__ = ("_opaque", "fingerprint", "values")

    def __init__(self, values: dict[str, Any], defaults: dict[str, Any], receiver: str | None = None) -> None:
        self.values = values
        self._opaque: dict[int, Any] = {}
        digest = _blank.copy()
        digest.update(self._canonical_bytes(defaults, receiver))
        self.fingerprint = digest.digest()

    def copied(self) -> dict[str, Any]:
        """The values, with the data among them copied and everything else shared."""
        if SCALARS.issuperset(map(type, self.values.values())):
            return self.values
        return copy.deepcopy(self.values, dict(self._opaque))

    def _canonical_bytes(self, defaults: dict[str, Any], receiver: str | None) -> bytes:
        if not defaults and SCALARS.issuperset(map(type, self.values.values())):
            try:
                return _pack_sorted(self.values)
            except (OverflowError, UnicodeError):
                pass
        canonical = {}
        for name, value in self.values.items():
            try:
                form = self._by_type(value) if name == receiver else self._canonical(value, 0)
                if not self._is_default(value, form, defaults.get(name, NO_DEFAULT)):
                    canonical[name] = form
            except Refusal:
                canonical[name] = self._by_type(value)
        return _pack_sorted(canonical)

    def _canonical(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float or kind is bytes or is_native(value):
            return value
        if kind in LEAVES:
            return self._leaf(value, kind)
        if (depth := depth + 1) > limits.NESTING:
            raise too_deep()
        if isinstance(value, Enum):
            return self._canonical(value.value, depth)
        if isinstance(value, list | tuple | deque):
            return [self._canonical(item, depth) for item in value]
        if isinstance(value, dict):
            if all(type(key) is str and is_native(key) for key in value):
                return {key: self._canonical(item, depth) for key, item in value.items()}
            return self._unordered(_MAP, value.items(), depth)
        if isinstance(value, set | frozenset):
            return self._unordered(_SET, value, depth)
        if (fields := fields_of(kind)) is not None:
            canonical = self._canonical(value.model_extra or {}, depth) if is_model(kind) else {}
            for name, _, default in fields:
                form = self._canonical(item := getattr(value, name, None), depth)
                if not self._is_default(item, form, default):
                    canonical[name] = form
            return canonical
        for base in (float, bytes, *LEAVES):
            if isinstance(value, base):
                return self._leaf(value, base)
        if kind.__module__.startswith("pydantic.networks"):
            return str(value)
        return self._by_type(value)

    def _leaf(self, value: Any, kind: type) -> Any:
        if kind not in LEAVES:
            return kind(value)
        try:
            return Ext(LEAVES[kind].tag, _pack(LEAVES[kind].take_apart(value)))
        except Refusal:  # A time in another library's zone still has an offset.
            return str(value)

    def _unordered(self, tag: int, members: Any, depth: int) -> Ext:
        return Ext(tag, b"".join(sorted(_pack_sorted(self._canonical(member, depth)) for member in members)))

    def _is_default(self, value: Any, form: Any, default: Any) -> bool:
        return type(value) is type(default) and _pack_sorted(form) == _pack_sorted(self._canonical(default, 0))

    def _by_type(self, value: Any) -> Ext:
        self._opaque[id(value)] = value
        return Ext(_OPAQUE, type(value).__name__.encode())
