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


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        self._signature = inspect.signature(function)
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        self._locals = _defining_scope(function)
        self.parameters = self._signature.parameters
        listed = list(self.parameters.values())
        self.defaults = {p.name: p.default for p in listed if p.default is not p.empty}
        self._plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in listed)
        self._names = list(self.parameters)
        self._plain_counts = set(range(len(listed) - len(self.defaults), len(listed) + 1) if self._plain else ())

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

    def unbind(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # By position where it can, since a decorator's wrapper may name its parameters differently.
        if self._plain and list(arguments) == self._names[: len(arguments)]:
            return tuple(arguments.values()), {}
        return self.by_position(self.defaults | arguments)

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
        return Codec(self._resolve(self._signature.return_annotation), f"the result of {self._name}()")

    @cached_property
    def arguments(self) -> dict[str, Codec]:
        return {
            name: Codec(self._parameter_type(parameter), f"argument {name!r} of {self._name}()")
            for name, parameter in self.parameters.items()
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


def _defining_scope(function: Callable[..., Any]) -> dict[str, Any]:
    """The classes in the function body that is defining `function`, for annotations that name them."""
    outer, nested, _ = getattr(function, "__qualname__", "").rpartition(".<locals>.")
    frame = sys._getframe() if nested else None
    while frame is not None and frame.f_code.co_qualname != outer:
        frame = frame.f_back
    return {} if frame is None else {k: v for k, v in frame.f_locals.items() if callable(v)}
