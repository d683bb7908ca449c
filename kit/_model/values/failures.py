"""Exceptions as records, and back.

A class is only ever looked up among those already loaded, and is rebuilt without calling its
constructor, so reading a record imports and runs nothing.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, reduce
from operator import or_
from types import MemberDescriptorType
from typing import Any, TypeVar, cast

from ..errors import PayloadError, RunCancelled, RunTerminated, RunTimedOut, StandInError
from ..limits import printable
from ..records import ClassName, Ending, Failure, Part, Status
from . import tracebacks
from .codec import UNTYPED

T = TypeVar("T")

_MOST_TEXT = 100_000
_MOST_NESTING = 20
_MAIN_MODULES = ("__main__", "__mp_main__")
_NO_RESULT = {
    Status.CANCELLED: (RunCancelled, "was cancelled"),
    Status.TERMINATED: (RunTerminated, "was terminated"),
    Status.TIMED_OUT: (RunTimedOut, "timed out"),
}


def failed(error: BaseException) -> Ending:
    return Ending(Status.FAILED, failure=capture(error))


def error_of(ending: Ending, run_id: str) -> Exception:
    """What to raise at someone who waited for an ending that has no value."""
    if ending.status is Status.FAILED and ending.failure is not None:
        return rebuild(ending.failure)
    kind, what = _NO_RESULT[ending.status]
    return kind(f"run {run_id!r} {what}")


def capture(error: BaseException, depth: int = 0) -> Failure:
    classes = [(k.__module__, k.__qualname__) for k in type(error).__mro__ if issubclass(k, BaseException)]
    if isinstance(error, StandInError) and hasattr(error, "original"):
        module, _, name = error.original.partition(":")
        classes = [(module, name), *classes[2:]]
    trace = "" if depth else tracebacks.describe(error)
    failure = Failure(classes, printable(_text(error)[:_MOST_TEXT]), printable(trace[-_MOST_TEXT:]))
    if depth > _MOST_NESTING:
        return failure
    for name, value in _attributes(error):
        with suppress(PayloadError):
            failure.attributes[name] = _part(value, depth)
    if isinstance(error, BaseExceptionGroup):
        failure.args = [_part(error.message, depth)]
        failure.members = [capture(member, depth + 1) for member in error.exceptions]
    elif not isinstance(error, StandInError):  # Without args, it is rebuilt as a stand-in again.
        with suppress(PayloadError):
            failure.args = [_part(argument, depth) for argument in error.args]
    return failure


def rebuild(failure: Failure) -> Exception:
    error = _exact(failure) or _stand_in(failure)
    if failure.traceback:
        BaseException.__setattr__(error, "__cause__", tracebacks.as_cause(failure.traceback))
    return error


def _exact(failure: Failure) -> Exception | None:
    kind = _loaded_class(failure.classes[0], Exception)
    if kind is None or failure.args is None:
        return None
    try:
        args = tuple(map(_value, failure.args))
        if failure.members:
            args += ([rebuild(member) for member in failure.members],)
        error = _allocate(kind, args, failure)
        str(error)  # Fails if it needs an attribute that was not plain.
    except Exception:
        return None
    return error


def _stand_in(failure: Failure) -> Exception:
    """As like the original as can be, since a class that a step imported may not be loaded on replay."""
    args: tuple[Any, ...] = (failure.message,)
    with suppress(LookupError):
        args = args if failure.args is None else tuple(map(_value, failure.args))
    error = _allocate(_stand_in_class(failure.classes[0]), args, failure)
    for base in filter(None, (_loaded_class(name, Exception) for name in failure.classes)):
        if not issubclass(StandInError, base):
            with suppress(Exception):  # Some classes cannot be derived from, or made without arguments.
                error = _allocate(_stand_in_class(failure.classes[0], cast(Any, base)), args, failure)
                break
    # A `CancelledError` or the like always arrives this way, and its name is most of what it says.
    catchable = ("builtins", "Exception") in failure.classes
    vars(error)["original_message"] = failure.message if catchable else failure.summary
    return error


@lru_cache(maxsize=256)
def _stand_in_class(original: ClassName, *bases: Any) -> type[Exception]:
    name = original[1].rpartition(".")[2]
    namespace = {"__module__": "kit", "__qualname__": f"StandInError[{name}]", "original": ":".join(original)}
    return type(name, (StandInError, *bases), namespace)


def _allocate(kind: type[Exception], args: tuple[Any, ...], failure: Failure) -> Exception:
    builtin: Any = kind
    while builtin.__module__ != "builtins":
        builtin = builtin.__base__
    error: Exception = builtin.__new__(kind, *(args if issubclass(kind, BaseExceptionGroup) else ()))
    BaseException.__setattr__(error, "args", args)
    for name, part in failure.attributes.items():
        with suppress(AttributeError, LookupError):  # Read-only, or of an enum that is gone.
            if isinstance(getattr(kind, name, None), MemberDescriptorType):
                BaseException.__setattr__(error, name, _value(part))
            else:
                vars(error)[name] = _value(part)
    return error


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    yield from vars(error).items()
    for kind in type(error).__mro__[:-2]:
        for name, member in vars(kind).items():
            # Slots, and the fields of built-in exceptions, where None means unset. `AttributeError.obj`
            # is whatever object lacked the attribute, which nobody asked to store.
            if isinstance(member, MemberDescriptorType) and (kind, name) != (AttributeError, "obj"):
                value = getattr(error, name, member)
                if value is not member and (value is not None or kind.__module__ != "builtins"):
                    yield name, value


def _part(value: Any, depth: int) -> Part:
    if isinstance(value, Exception):
        return Part(failure=capture(value, depth + 1))
    if isinstance(value, Enum):
        return Part(UNTYPED.encode(value.name), (type(value).__module__, type(value).__qualname__))
    return Part(UNTYPED.encode(value))


def _value(part: Part) -> Any:
    if part.failure is not None:
        return rebuild(part.failure)
    value = UNTYPED.decode(part.value)
    if part.enum is None:
        return value
    members = getattr(_loaded_class(part.enum, Enum), "__members__", {})
    return members[value] if value in members else reduce(or_, (members[flag] for flag in str(value).split("|")))


def _loaded_class(name: ClassName, root: type[T]) -> type[T] | None:
    module, qualname = name
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found if issubclass(found, root) else None
    # It was defined in a function, or in a script that one process runs and another imports.
    found, unvisited = None, [root]
    for kind in unvisited:
        unvisited += type.__subclasses__(kind)
        if kind.__qualname__ != qualname:
            continue
        if kind.__module__ == module or module in _MAIN_MODULES or kind.__module__ in _MAIN_MODULES:
            found = kind
    return found  # type: ignore[no-any-return]


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"
