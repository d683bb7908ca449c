"""A step's own copy of its arguments: data is copied, and anything else, such as a client, is shared.

No constructor runs, since a `__post_init__` that ran twice could change the value.
"""

import copy
from collections import deque
from typing import Any

import msgspec

from ..errors import PayloadError
from .shapes import MODEL_SLOTS, SCALARS, fields_of, is_model


class Given(msgspec.Struct, frozen=True, eq=False, gc=False):
    """A step's arguments, in the form in which they were given."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shared: tuple[Any, ...] = ()
    """The objects among them that the step shares with its caller: a method's `self`, then all that is not data."""
    is_method_call: bool = False

    def call(self, function: Any) -> Any:
        """A decorator that is a descriptor, as wrapt's are, learns of the instance only by being bound to it."""
        if self.is_method_call and hasattr(function, "__get__"):
            return function.__get__(self.args[0], type(self.args[0]))(*self.args[1:], **self.kwargs)
        return function(*self.args, **self.kwargs)

    def copied(self) -> "Given":
        for value in self.args:
            if type(value) not in SCALARS:
                break
        else:
            if not self.kwargs:
                return self
        copies = {id(it): it for it in self.shared}
        try:
            args, kwargs = copy_data(self.args, copies), copy_data(self.kwargs, copies)
        except RecursionError:
            raise PayloadError("a step's argument is nested too deeply to copy; flatten it") from None
        return Given(
            args,
            kwargs,
            tuple([it for key, it in copies.items() if key == id(it) and type(it) is not tuple]),
            self.is_method_call,
        )


def copy_data(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` maps the id of each thing seen to its copy, which keeps shared parts and cycles as they are."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if (key := id(value)) in copies:
        return copies[key]
    if kind is list or kind is dict:
        twin = copies[key] = value.copy()
        for place, item in enumerate(value) if kind is list else value.items():
            if type(item) not in SCALARS:
                twin[place] = copy_data(item, copies)
    elif kind is tuple:
        twin = copies[key] = tuple([copy_data(item, copies) for item in value])
    elif (fields := fields_of(kind)) is not None:
        twin = copies[key] = copy.copy(value)
        attributes = getattr(twin, "__dict__", {})
        for name, item in attributes.items():
            if type(item) not in SCALARS:
                attributes[name] = copy_data(item, copies)
        assign = msgspec.structs.force_setattr if isinstance(value, msgspec.Struct) else object.__setattr__
        for name in MODEL_SLOTS if is_model(kind) else [it.name for it in fields if it.name not in attributes]:
            if type(item := getattr(value, name, None)) not in SCALARS:
                assign(twin, name, copy_data(item, copies))
    elif isinstance(value, set | bytearray):
        twin = copies[key] = copy.copy(value)
    elif isinstance(value, list | tuple | deque | dict):
        # Only the class knows how to make another. It is handed the items ready-made.
        items = [*value, *value.values()] if isinstance(value, dict) else value
        twin = copies[key] = copy.deepcopy(value, {id(item): copy_data(item, copies) for item in items})
    else:
        twin = copies[key] = value
    return twin
