"""The arguments and options that several commands share."""

import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from .._model.errors import UsageError
from .._model.records import Status

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DATABASE = typer.Option("--db", envvar="KIT_DB", metavar="DATABASE", help="A SQLite file or a postgresql:// URL.")

Database = Annotated[str, _DATABASE]
OptionalDatabase = Annotated[str | None, _DATABASE]
Create = Annotated[bool, typer.Option("--create", help="Create the database if it is not there.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Statuses = Annotated[
    list[Status] | None,
    typer.Option("--status", "-s", metavar="STATUS", help=f"Only these; repeat it for several: {', '.join(Status)}."),
]
OfWorkflow = Annotated[str | None, typer.Option("--workflow", "-w", metavar="NAME", help="Only runs of this workflow.")]
OfParent = Annotated[str | None, typer.Option("--parent", metavar="ID", help="Only the children of this run.")]
Target = Annotated[
    str,
    typer.Argument(metavar="MODULE:ATTRIBUTE", help="A workflow, a list of workflows, or a kit.Engine not yet opened."),
]


def duration_option(help: str) -> Any:
    return typer.Option(parser=_duration, metavar="DURATION", help=help)


def _duration(given: str) -> timedelta:
    # A bare number is refused: `--older-than 30` could as well mean days as seconds.
    if not (found := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhdw])", given)):
        raise typer.BadParameter(f"{given!r} is not a duration; write a number and a unit, such as 90s, 15m, 12h or 7d")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def json_argument(what: str) -> Any:
    return typer.Argument(metavar="JSON", help=f"{what}: JSON, @FILE to read a file, or - for standard input.")


def read_json(given: str) -> str:
    """The text that a JSON argument stands for. No JSON starts with "@" or is only "-"."""
    if given != "-" and not given.startswith("@"):
        return given
    source = "standard input" if given == "-" else given[1:]
    try:
        return (sys.stdin.buffer.read() if given == "-" else Path(source).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(f"{source} is not UTF-8 ({error}); save it as UTF-8") from None
