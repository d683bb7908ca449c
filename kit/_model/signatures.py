"""A user function's parameters and annotations."""

import inspect
import sys
import typing
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from .errors import UsageError
from .values.codec import Codec

_Parameter = inspect.Parameter
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        self._signature = signature_of(function)
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        self._locals = _defining_scope(function)
        self.parameters = self._signature.parameters
        listed = list(self.parameters.values())
        self.defaults = {p.name: p.default for p in listed if p.default is not p.empty}
        self._names = list(self.parameters)
        plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in listed)
        self._plain_counts = set(range(len(listed) - len(self.defaults), len(listed) + 1) if plain else ())

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The given arguments by name. Raises `TypeError` as the call itself would."""
        if not kwargs and len(args) in self._plain_counts:
            bound: dict[str, Any] = {}  # Twice as fast as `dict(zip(...))`, for the usual few arguments.
            for value in args:
                bound[self._names[len(bound)]] = value
            return bound
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def unbind(self, arguments: dict[str, Any], positional: int | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Spell out a call that gave `positional` of its arguments by position.

        JSON has no positions, and gives None. Its required arguments then go by position, as most people write them.
        """
        if positional in self._plain_counts and list(arguments) == self._names[:positional]:
            return tuple(arguments.values()), {}
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        # From the last parameter back, since an argument that goes by position forces all before it to.
        for index, (name, parameter) in reversed(list(enumerate(self.parameters.items()))):
            kind, value = parameter.kind, arguments.get(name, parameter.default)
            if name not in arguments and not args:
                continue
            was_positional = name not in self.defaults if positional is None else index < positional
            if kind is parameter.VAR_KEYWORD:
                kwargs = dict(value)
            elif kind is parameter.VAR_POSITIONAL:
                args = list(value)
            elif args or kind is parameter.POSITIONAL_ONLY or (was_positional and kind is not parameter.KEYWORD_ONLY):
                args.insert(0, value)
            else:
                kwargs = {name: value} | kwargs
        return tuple(args), kwargs

    def by_position(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.BoundArguments(self._signature, arguments)
        return bound.args, bound.kwargs

    def missing(self, arguments: dict[str, Any]) -> list[str]:
        return [name for name in self.required if name not in arguments]

    @cached_property
    def required(self) -> list[str]:
        variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        return [n for n, p in self.parameters.items() if n not in self.defaults and p.kind not in variadic]

    # Annotations are resolved on first use, because they may name classes defined further down.

    @cached_property
    def result(self) -> Codec:
        return Codec(self._resolve(signature_of(self._function).return_annotation), f"the result of {self._name}()")

    @cached_property
    def arguments(self) -> dict[str, Codec]:
        return {
            name: Codec(self._parameter_type(parameter), f"argument {name!r} of {self._name}()")
            for name, parameter in signature_of(self._function).parameters.items()
        }

    def _parameter_type(self, parameter: _Parameter) -> Any:
        annotation = self._resolve(parameter.annotation)
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            return tuple[annotation, ...]  # type: ignore[valid-type]
        if parameter.kind is _Parameter.VAR_KEYWORD:
            return dict[str, annotation]  # type: ignore[valid-type]
        return annotation

    def _resolve(self, annotation: Any) -> Any:
        if annotation is _Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            return typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)["it"]
        except NameError as error:
            raise UsageError(
                f"cannot resolve the annotation {annotation!r} of {self._name}(): {error}; "
                "import it at run time, not under TYPE_CHECKING"
            ) from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):  # Reading annotations evaluates them, and their names may not exist yet.
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return _ANYTHING


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def is_decorated(function: Any) -> bool:
    """A decorator shows the signature of what it wraps, though it may add arguments or take some of its own."""
    return hasattr(function, "__wrapped__") or hasattr(function, "__signature__")


def _defining_scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The classes in the function body that is defining `function`, for annotations that name them."""
    outer, nested, _ = getattr(function, "__qualname__", "").rpartition(".<locals>.")
    frame = sys._getframe() if nested else None
    while frame is not None and frame.f_code.co_qualname != outer:
        frame = frame.f_back
    return {} if frame is None else {k: v for k, v in frame.f_locals.items() if callable(v)}
