"""The list of commands, and how their errors become messages and exit codes."""

import asyncio
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from .._model.errors import Error, InboxFull, RunClosed, RunExists, RunNotFound, StorageError
from . import checking, inspecting, serving, steering, terminal, upkeep
from .terminal import Exit

_COMMANDS: dict[str, list[Callable[..., Any]]] = {
    "Look": [inspecting.list_, inspecting.show, inspecting.export, inspecting.schedules, inspecting.queues, serving.ui],
    "Steer and repair": [
        steering.start, steering.send, steering.cancel, steering.terminate,
        steering.pause, steering.resume, steering.fork,
    ],
    "Run your code": [serving.worker, checking.check],
    "Look after the database": [upkeep.prune, upkeep.backup, upkeep.copy],
}  # fmt: skip


def run(arguments: list[str]) -> int:
    terminal.prepare()
    try:
        return _app()(arguments or ["--help"], prog_name="kit", standalone_mode=False) or Exit.OK
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        advice = f"See `{context.command_path if context else 'kit'} --help`."
        if arguments[0].startswith("--db"):
            advice = "Put --db after the command, as in `kit list --db app.db`."
        terminal.complain(error.format_message(), advice)
        return Exit.USAGE
    except typer.Abort:
        terminal.complain("not confirmed, so nothing was changed", "In a script, add --yes.")
        return Exit.NO
    except (Error, OSError) as error:
        terminal.complain(str(error))
        return _exit_code(error)


def _exit_code(error: Exception) -> Exit:
    match error:
        case RunNotFound():
            return Exit.NOT_FOUND
        case RunExists() | RunClosed() | InboxFull():
            return Exit.CONFLICT
        case StorageError():
            return Exit.DATABASE
    return Exit.USAGE


def _app() -> typer.Typer:
    # Typer's own tracebacks can show local variables, and so the database's password.
    app = typer.Typer(
        help="See and repair durable workflow runs. Name the database with --db or KIT_DB.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for group, commands in _COMMANDS.items():
        for command in commands:
            app.command(command.__name__.rstrip("_"), rich_help_panel=group)(_blocking(command))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(f"kit {version('durable-kit')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show kit's version and exit.")] = False,
) -> None:
    """Typer takes the options that go before a command from this signature."""


def _blocking(command: Callable[..., Any]) -> Callable[..., Any]:
    """Commands that ask a question are synchronous, so that Ctrl-C ends the question."""
    if not inspect.iscoroutinefunction(command):
        return command
    return wraps(command)(lambda **options: asyncio.run(command(**options)))
