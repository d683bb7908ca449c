"""Fingerprints tell whether a call has the arguments that it had before.

They leave out what may change harmlessly between processes and deploys: the order of sets, dicts and
keywords, the names of data classes, and whatever is at its default. They are part of the storage format.
"""

from collections import deque
from enum import Enum
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from .. import limits
from .shapes import NO_DEFAULT, SCALARS, Field, Refusal, fields_of, is_model
from .standard import LEAVES
from .tagged import is_native, too_deep

_VERSION = b"kit-1"
_OPAQUE, _SET, _MAP = 100, 101, 102
_SEQUENCES = (list, tuple, deque)
_ONLY_TEXT = frozenset({str})
_pack = msgspec.msgpack.Encoder().encode
_pack_sorted = msgspec.msgpack.Encoder(order="deterministic").encode
_blank = blake2b(digest_size=12, person=_VERSION)


class Arguments(msgspec.Struct, eq=False, gc=False):
    """A call's arguments, by name. Those that hold no data, such as a client, count by their type."""

    values: dict[str, Any]
    _defaults: dict[str, Any]
    _receiver: str | None = None
    has_opaque: bool = False
    """Whether the fingerprint, once taken, counted anything by its type alone."""
    _as_is: frozenset[type] = SCALARS

    def fingerprint(self) -> bytes:
        try:
            scalar = not self._defaults and self._all_scalar()
            canonical = _pack_sorted(self.values if scalar else self._canonical_arguments())
        except (OverflowError, UnicodeError):  # So rare that each int and str is looked at only now.
            self._as_is = SCALARS - {int, str}
            canonical = _pack_sorted(self._canonical_arguments())
        digest = _blank.copy()
        digest.update(canonical)
        return digest.digest()

    def _all_scalar(self) -> bool:
        for value in self.values.values():  # noqa: SIM110 (a third of the time of `all`)
            if type(value) not in SCALARS:
                return False
        return True

    def _canonical_arguments(self) -> dict[str, Any]:
        canonical = {}
        for name, value in self.values.items():
            try:
                form = self._by_type(value) if name == self._receiver else self._canonical(value, 0)
                if not self._is_default(value, form, self._defaults.get(name, NO_DEFAULT)):
                    canonical[name] = form
            except Refusal:
                canonical[name] = self._by_type(value)
        return canonical

    def _canonical(self, value: Any, depth: int) -> Any:
        kind, as_is = type(value), self._as_is
        if kind in as_is:
            return value
        if kind in LEAVES:
            return value if is_native(value) else self._leaf(value, kind)
        if (depth := depth + 1) > limits.NESTING:
            raise too_deep()
        if kind is not list and kind is not dict and (fields := fields_of(kind)) is not None:
            return self._fields(value, fields, depth)
        if isinstance(value, dict):
            if not (_ONLY_TEXT.issuperset(map(type, value)) and (str in as_is or all(map(is_native, value)))):
                return self._unordered(_MAP, value.items(), depth)
            return {key: it if type(it) in as_is else self._canonical(it, depth) for key, it in value.items()}
        if isinstance(value, _SEQUENCES):
            if kind is list and as_is.issuperset(map(type, value)):
                return value
            return [self._canonical(item, depth) for item in value]
        if isinstance(value, Enum):
            return self._canonical(value.value, depth)
        if isinstance(value, set | frozenset):
            return self._unordered(_SET, value, depth)
        for base in (float, bytes, *LEAVES):
            if isinstance(value, base):
                return self._leaf(value, base)
        if kind.__module__.startswith("pydantic.networks"):
            return str(value)
        return self._by_type(value)

    def _fields(self, value: Any, fields: tuple[Field, ...], depth: int) -> dict[str, Any]:
        extra = value.__pydantic_extra__ if is_model(type(value)) else None
        canonical, as_is = self._canonical(extra, depth) if extra else {}, self._as_is
        for name, _, default in fields:
            if (item := getattr(value, name, None)) is not default:
                form = item if type(item) in as_is else self._canonical(item, depth)
                if default is NO_DEFAULT or not self._is_default(item, form, default):
                    canonical[name] = form
        return canonical

    def _leaf(self, value: Any, kind: type) -> Any:
        if kind not in LEAVES:
            return kind(value)
        try:
            return Ext(LEAVES[kind].tag, _pack(LEAVES[kind].take_apart(value)))
        except (Refusal, UnicodeError):  # A time in another library's zone, or a path that is not text.
            return ascii(str(value))

    def _unordered(self, tag: int, members: Any, depth: int) -> Ext:
        return Ext(tag, b"".join(sorted([_pack_sorted(self._canonical(member, depth)) for member in members])))

    def _is_default(self, value: Any, form: Any, default: Any) -> bool:
        if type(value) is not type(default) or (type(value) is list and len(value) != len(default)):
            return False
        return _pack_sorted(form) == _pack_sorted(self._canonical(default, 0))

    def _by_type(self, value: Any) -> Ext:
        self.has_opaque = True
        return Ext(_OPAQUE, type(value).__name__.encode())
