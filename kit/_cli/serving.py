"""Commands that run until they are stopped."""

import asyncio
import importlib.util
import ipaddress
import logging
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from .._engine.engine import Engine
from .._model.errors import UsageError, missing_extra
from .._operator import admin
from ..ui import dashboard
from . import terminal
from .loading import engine_for
from .options import Create, Database, OptionalDatabase, Target

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def worker(target: Target, db: OptionalDatabase = None, create: Create = False) -> None:
    """Serve workflows until SIGTERM or Ctrl-C. Running steps get time to finish, and no run is cancelled."""
    engine = engine_for(target, db, create)
    terminal.start_logging(logging.INFO)
    try:
        asyncio.run(_work(engine))
    except asyncio.CancelledError:
        terminal.note("Stopped without waiting. The steps that were under way will run again.")
        raise typer.Exit(terminal.Exit.NO) from None


async def ui(
    db: Database,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
) -> None:
    """Serve the dashboard, and print a link that opens it."""
    if missing := [name for name in ("jinja2", "starlette", "uvicorn") if importlib.util.find_spec(name) is None]:
        raise missing_extra("the dashboard", missing[0], "ui")
    import uvicorn

    from .login import token_gate

    terminal.start_logging(logging.WARNING)
    token = secrets.token_urlsafe(24)
    async with admin.client(db) as engine:
        with _listen(host, port) as listener:
            address, port = listener.getsockname()[:2]
            app = dashboard(engine, authorize=token_gate(token, cookie=f"kit-token-{port}"))
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=3))
            for number in _STOP_SIGNALS:  # Uvicorn raises the signal again once it has stopped.
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            if not ipaddress.ip_address(address).is_loopback:
                terminal.note("Other machines can reach this address, and nothing is encrypted. Prefer an SSH tunnel.")
            terminal.note(f"The dashboard of {admin.label(engine)} is at this link, until Ctrl-C:")
            terminal.say(f"http://{f'[{host}]' if ':' in host else host}:{port}/?token={token}")
            await server.serve([listener])


async def _work(engine: Engine) -> None:
    with _stop_event() as stop:
        async with engine:
            terminal.note(f"Serving {', '.join(admin.workflows(engine))} on {admin.label(engine)}.")
            await stop.wait()
            terminal.note("Stopping when the running steps have finished. Signal again to stop now.")


@contextmanager
def _stop_event() -> Iterator[asyncio.Event]:
    """Set by the first SIGTERM or SIGINT. A second one cancels the calling task."""
    stop, task, loop = asyncio.Event(), asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None

    def on_signal(*_: object) -> None:
        loop.call_soon_threadsafe(lambda: task.cancel() if stop.is_set() else stop.set())

    # Not the loop's add_signal_handler, which Windows lacks.
    replaced = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host") from None
