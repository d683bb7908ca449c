"""All output. Text reaches Rich only as `Text`, with its control characters spelled out, so it is never markup."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from .._model.records import Status
from .._operator.text import inert, jsonable

out = Console(soft_wrap=True)
err = Console(soft_wrap=True, stderr=True)

_PASSWORD = re.compile(r"(:/+[^:/\s]*:).*(?=@)|((?:password|pwd)\s*=\s*)(?:'.*'|\S+)", re.IGNORECASE)
_COLOURS = {
    Status.RUNNING: "blue",
    Status.WAITING: "cyan",
    Status.PAUSED: "yellow",
    Status.BLOCKED: "bold magenta",
    Status.COMPLETED: "green",
    Status.FAILED: "bold red",
    Status.TIMED_OUT: "red",
}
_NARROWEST_LAST_COLUMN = 30


class Exit(IntEnum):
    OK = 0
    NO = 1
    """The command worked, and its answer is no."""
    USAGE = 2
    NOT_FOUND = 3
    CONFLICT = 4
    DATABASE = 5


class _InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record), keep="\n")


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def start_logging(level: int) -> None:
    """Does nothing if the user's module has set logging up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level, handlers=[handler])


def text(content: str | Text, style: str = "") -> Text:
    return content if isinstance(content, Text) else Text(inert(content), style)


def status(it: Status) -> Text:
    return Text(it.value, _COLOURS.get(it, "dim"))


def say(*parts: str | Text) -> None:
    out.print(Text().join(map(text, parts)))


def note(message: str) -> None:
    """For the person, not for the next program in a pipe."""
    err.print(text(message, "dim"))


def complain(message: str, advice: str | None = None) -> None:
    """A message may quote an argument, and that may be a database's URL given in the wrong place."""
    err.print(Text.assemble(("error: ", "bold red"), inert(_PASSWORD.sub(r"\1\2***", message))))
    if advice:
        note(advice)


def heading(title: str) -> None:
    out.print()
    say(text(title, "bold"))


def block(content: str) -> None:
    """Indented, so that no line of it can pass for one of ours."""
    for line in content.rstrip("\n").split("\n"):
        say("  ", line)


def table(header: Sequence[str], rows: Iterable[Sequence[str | Text]], crop: bool = True) -> None:
    """One line a row, with ids whole, so that they can be copied. A terminal crops only the last column."""
    lines = [[text(cell) for cell in row] for row in rows]
    if header:
        lines.insert(0, [text(title, "dim") for title in header])
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)][:-1]
    room = max(out.width - sum(widths) - 2 * len(widths), _NARROWEST_LAST_COLUMN)
    for *cells, last in lines:
        for cell, width in zip(cells, widths, strict=True):
            cell.pad_right(width - cell.cell_len)
        if crop and out.is_terminal:
            last.truncate(room, overflow="ellipsis")
        line = Text("  ").join([*cells, last])
        line.rstrip()
        out.print(line)


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))


def report(as_json: bool, value: Any, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def confirm(question: str) -> None:
    """Raises `typer.Abort` unless the answer is yes. Standard output is left to the result."""
    err.print(text(f"{question} [y/N] "), end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise typer.Abort
