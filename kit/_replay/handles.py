"""A callback that a run's loop is to call."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

import msgspec


class Handle(msgspec.Struct, eq=False):
    callback: Callable[..., object]
    args: tuple[Any, ...]
    context: Context
    live: bool = True

    def cancel(self) -> None:
        self.live = False

    def cancelled(self) -> bool:
        return not self.live
