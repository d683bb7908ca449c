"""One annotation's encoder and decoder.

Encoding decodes what it wrote and compares, so a value that would change is refused before it is stored.
Decoding runs users' validators, so it gets an empty `Context`, to give the same value wherever it happens.
The first byte of a payload says which encoding follows.
"""

import re
from contextvars import Context
from functools import cached_property
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from .. import limits
from ..errors import PayloadError
from . import models, tagged
from .compare import check_same
from .renames import check_none_misspelt, check_none_renamed
from .shapes import SCALARS, Refusal, omits_defaults, type_name

_NATIVE, _TAGGED, _JSON, _MEMBER = b"n", b"t", b"j", b"u"
_pack = msgspec.msgpack.Encoder().encode
_untyped_json = msgspec.json.Decoder(float_hook=str).decode  # A Decimal may be too large for a float.


class Codec:
    def __init__(self, annotation: Any, subject: str) -> None:
        self.annotation = annotation
        self.subject = subject
        """What the values are, for messages: "the result of charge()"."""
        self._constraints = models.constraint_check(annotation)
        self._trusted = {kind for kind in SCALARS if annotation is Any or annotation is kind}
        self._is_scalar = len(self._trusted) == 1

    @cached_property
    def label(self) -> str:
        """The annotation's name, without modules, so that moving a class does not change it."""
        plain = get_origin(self.annotation) is None
        return re.sub(r"(\w+\.|<locals>\.)+", "", type_name(self.annotation) if plain else repr(self.annotation))

    @property
    def alternatives(self) -> list[Any]:
        """Annotations that msgspec accepts and that together mean this one."""
        return [member.annotation for member in self._members.values()] or [self.annotation]

    def encode(self, value: Any) -> bytes:
        return self.round_trip(value)[0]

    def round_trip(self, value: Any) -> tuple[bytes, Any]:
        """The payload, and what it decodes to."""
        try:
            payload, back = self._encode(value)
        except Refusal as refusal:
            path = refusal.path if len(refusal.path) < 120 else refusal.path[:120] + "..."
            raise PayloadError(f"{self.subject}, at ${path}: {refusal.problem}") from None
        if len(payload) > limits.PAYLOAD_BYTES:
            raise PayloadError(
                f"{self.subject} takes {len(payload):,} bytes, over the limit of {limits.PAYLOAD_BYTES:,}; "
                "put it in a file or an object store and pass its name"
            )
        if self._constraints is not None:
            self._check_constraints(back)
        return payload, back

    def decode(self, payload: bytes, check_names: bool = True) -> Any:
        try:
            if self._is_scalar and payload[:1] == _NATIVE:  # It has no validator, no fields and no constraint.
                return self._native.decode(memoryview(payload)[1:])
            value = self._decode(payload, check_names and self.annotation is not Any)
        except PayloadError:
            raise
        except Exception as error:  # Users' validators may raise anything.
            raise PayloadError(f"{self.subject} does not fit {self.label}: {error}") from None
        if self._constraints is not None:
            self._check_constraints(value)
        return value

    def _check_constraints(self, value: Any) -> None:
        assert self._constraints is not None
        try:
            self._constraints(value)
        except ValueError as error:
            raise PayloadError(f"{self.subject} breaks a constraint of its annotation: {error}") from None

    def _encode(self, value: Any) -> tuple[bytes, Any]:
        if self._members:
            return self._encode_member(value)
        try:
            if self._omits_defaults:
                raise Refusal("a field that is left out would change with its default")
            payload, back = _NATIVE + _pack(value), value
            if type(value) not in self._trusted:
                check_same(value, back := self._decode(payload))
        except PayloadError:
            raise
        except Exception:  # The tagged encoding either keeps the value or says what is wrong.
            payload = _TAGGED + tagged.pack(value)
            check_same(value, back := self._check_fits(payload))
        return payload, back

    def _check_fits(self, payload: bytes) -> Any:
        try:
            return self._decode(payload)
        except Exception as error:
            raise PayloadError(
                f"{self.subject} does not fit {self.label}: {error}; correct the value or its annotation"
            ) from None

    def _decode(self, payload: bytes, old: bool = False) -> Any:
        """An `old` payload may have been written for an earlier version of the annotation."""
        encoding = payload[:1]
        body = payload[1:] if len(payload) < 4096 else memoryview(payload)[1:]
        if encoding == _NATIVE and not self._members:
            value = Context().run(self._native.decode, body)
            if old and type(value) not in SCALARS and not _packs_to(value, payload):
                check_none_renamed(value, tagged.unpack(body))
            return value
        if encoding == _MEMBER:
            label, inner = tagged.unpack(body)
            return (self._members[label] if self._members else self)._decode(inner, old)
        if self._members:
            value = self._decode_any_member(payload)
        elif encoding == _TAGGED:
            stored = tagged.unpack(body)
            value = Context().run(msgspec.convert, stored, self.annotation, dec_hook=models.from_stored)
            if old:
                check_none_renamed(value, stored)
        elif encoding == _JSON:
            value = Context().run(msgspec.json.decode, body, type=self.annotation, dec_hook=models.from_json)
        else:
            raise ValueError("the stored bytes are damaged")
        if encoding == _JSON and old and type(value) not in SCALARS:
            check_none_misspelt(value, _untyped_json(body))
        return value

    @cached_property
    def _native(self) -> msgspec.msgpack.Decoder[Any]:
        try:
            return msgspec.msgpack.Decoder(self.annotation, dec_hook=models.from_stored)
        except (TypeError, NameError) as error:
            raise PayloadError(f"{self.subject} has an annotation that msgspec cannot use: {error}") from None

    @cached_property
    def _omits_defaults(self) -> bool:
        return omits_defaults(self.annotation)

    @cached_property
    def _members(self) -> "dict[str, Codec]":
        """The members of a union that msgspec cannot tell apart, such as one of two dataclasses."""
        if get_origin(self.annotation) not in (Union, UnionType):
            return {}
        try:
            msgspec.msgpack.Decoder(self.annotation)
        except TypeError:
            members = [Codec(member, self.subject) for member in get_args(self.annotation)]
            return {member.label: member for member in members}
        return {}

    def _encode_member(self, value: Any) -> tuple[bytes, Any]:
        likeliest_first = sorted(self._members.values(), key=lambda m: m.annotation is not type(value))
        problems: list[Exception] = []
        for member in likeliest_first:
            try:
                payload, back = member._encode(value)
                return _MEMBER + _pack([member.label, payload]), back
            except (Refusal, PayloadError) as problem:
                problems.append(problem)
        raise problems[0]

    def _decode_any_member(self, payload: bytes) -> Any:
        fitting = {}
        for label, member in self._members.items():
            try:
                # A misspelt key must not hand the value to another member.
                fitting[label] = member.decode(payload, check_names=payload[:1] != _JSON)
            except PayloadError:
                continue
        if len(fitting) != 1:
            raise ValueError(f"it could be {' or '.join(fitting)}" if fitting else "it fits no member")
        return fitting.popitem()[1]


def _packs_to(value: Any, payload: bytes) -> bool:
    try:
        return _NATIVE + _pack(value) == payload
    except TypeError:  # Today's type holds something that needs the tagged encoding.
        return False


UNTYPED = Codec(Any, "the value")


def json_payload(text: bytes) -> bytes:
    """A payload from a sender that has no types. The receiver's annotation gives it its meaning."""
    return _JSON + text


def plain(payload: bytes) -> Any:
    """A payload as plain data, for display. Bytes that cannot be read are shown as they are."""
    try:
        return UNTYPED.decode(payload) if payload else None
    except PayloadError:
        return payload
