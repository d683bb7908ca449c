"""Reading the text that names a database. No message quotes that text, since it may hold a password."""

import os
import re
from typing import Protocol, TypeAlias, runtime_checkable
from urllib.parse import parse_qsl, unquote

from .._model.errors import UsageError

MEMORY = ":memory:"
_EXPECTED = "a path, ':memory:', a sqlite:/// URL or a postgresql:// URL"
_POSTGRES_URL = re.compile(r"postgres(ql)?(\+\w+)?://(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_SQLITE_URL = re.compile(r"sqlite(\+aiosqlite|\+pysqlite)?://(?P<path>[^?]*)\??(?P<query>.*)", re.IGNORECASE)
_SQLITE_DRIVERS_OPTIONS = {"cached_statements", "check_same_thread", "detect_types", "isolation_level", "timeout"}
"""These tune a connection of Python's sqlite3, and say nothing about the database. kit tunes its own."""
_DRIVE = re.compile(r"^[A-Za-z]:(?=[/\\])[/\\]+")
_NOT_PATHS = {
    r"^\s*$": "it is empty",
    r"^[\w ]+=|(password|pwd)\s*=": "it looks like name=value settings",
    r"^(\$|%\w+%)|\$\{": "it looks like a variable that was not expanded",
    r"^[\s'\"`]|[\s'\"`]$|[\x00-\x1f]": "it has quotes or space around it, or a control character in it",
    r"^([a-z][\w+]*)?:|:/|:[^/\\]*@|\?\w+=": "it looks like a URL of another kind",
    r"^[\w.\[\]:-]+:\d+(/|$)": "it looks like a host and a port",
    r"^\{\s*['\"{]": "it looks like JSON or a template",
}


@runtime_checkable
class SqlAlchemyUrl(Protocol):
    def render_as_string(self, hide_password: bool) -> str: ...


Location: TypeAlias = str | os.PathLike[str] | SqlAlchemyUrl


def text_of(location: Location) -> str:
    if isinstance(location, SqlAlchemyUrl):
        return location.render_as_string(hide_password=False)
    if isinstance(location, str | os.PathLike) and isinstance(text := os.fspath(location), str):
        return text
    raise UsageError(f"the database must be {_EXPECTED}, not an object of type {type(location).__name__}")


def postgres_url(text: str) -> str | None:
    """The URL in its plain form, whichever driver it names. None if `text` is no PostgreSQL URL."""
    found = _POSTGRES_URL.fullmatch(_unwrapped(text))
    return f"postgresql://{found['rest']}" if found else None


def sqlite_path(text: str) -> str:
    """The path that `text` is or that its URL holds, or `MEMORY`."""
    url = _SQLITE_URL.fullmatch(_unwrapped(text))
    path = _path_in(url) if url else text
    if path != MEMORY and (reason := why_not_a_path(path)):
        raise UsageError(
            f"cannot use this as a database: {reason}. Give {_EXPECTED}; if it is a file's name, put ./ before it"
        )
    return path


def why_not_a_path(text: str) -> str | None:
    """Almost any text is a legal file name, so a mistake would otherwise become a new, empty database."""
    text = _DRIVE.sub("/", text)
    return next((reason for pattern, reason in _NOT_PATHS.items() if re.search(pattern, text, re.IGNORECASE)), None)


def _unwrapped(text: str) -> str:
    """Without the space and quotes that a URL brings along from a shell or an .env file."""
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", text.strip())


def _path_in(url: re.Match[str]) -> str:
    path = unquote(url["path"])
    if path in ("", "/", MEMORY):
        return MEMORY
    if not path.startswith("/"):
        raise UsageError(
            "a SQLite URL has no host; write sqlite:///relative.db or sqlite:////absolute.db, or a postgresql:// URL"
        )
    for name, _ in parse_qsl(url["query"], keep_blank_values=True):
        if name not in _SQLITE_DRIVERS_OPTIONS:
            raise UsageError(f"kit cannot honour the SQLite URL's {name}=; give {_EXPECTED}, without it")
    return path.removeprefix("/")
