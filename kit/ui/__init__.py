"""The dashboard. Importing this package does not need the ui extra; `dashboard` says so if that is missing."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from .._engine.engine import Engine
from .._model.errors import UsageError, missing_extra

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import ASGIApp

__all__ = ["Authorize", "dashboard"]

Authorize: TypeAlias = Callable[["Request"], "bool | Response | Awaitable[bool | Response]"]


def dashboard(engine: Engine, authorize: Authorize) -> "ASGIApp":
    """An ASGI app that shows and repairs the runs of `engine`. Mount it under any prefix.

    `authorize` is given every Starlette `Request`. It returns True to allow it, or a `Response` to send
    instead, such as a redirect to a login page. Anything else refuses it.
    """
    if not isinstance(engine, Engine):
        raise UsageError(f"dashboard() takes a kit.Engine, not a {type(engine).__name__}")
    if not callable(authorize):
        raise UsageError("authorize= takes a function that is given the request, and returns True to allow it")
    try:
        from ._app import create_app
    except ModuleNotFoundError as error:
        raise missing_extra("the dashboard", error.name, "ui") from None
    return create_app(engine, authorize)
