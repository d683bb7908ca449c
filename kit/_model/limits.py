"""The limits on size. `docs/guarantees.md` states them for users."""

from .errors import UsageError

PAYLOAD_BYTES = 128 * 1024 * 1024
NESTING = 100
NAME_BYTES = 1000
UNREAD_SIGNALS = 100_000
HISTORY = 500_000
CALLBACKS_PER_TURN = 2_000_000
PRIORITY = 2**31


def check_name(what: str, name: object) -> str:
    """Return `name` if both databases can store and index it."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"{what} must be a non-empty string, not {name!r}")
    if (size := len(name.encode(errors="replace"))) > NAME_BYTES:
        raise UsageError(f"{what} takes {size:,} bytes; shorten it to {NAME_BYTES:,} or fewer")
    if not name.isprintable() and printable(name) != name:
        raise UsageError(f"{what} {name!r} holds a NUL or a lone surrogate; remove it")
    return name


def check_count(what: str, count: object, least: int = 1) -> None:
    if count is not None:
        require_count(what, count, least)


def require_count(what: str, count: object, least: int = 1) -> None:
    if type(count) is not int or count < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {count!r}")


def check_choice(what: str, choice: object, *choices: str) -> None:
    if choice not in choices:
        raise UsageError(f"{what} must be one of {', '.join(map(repr, choices))}, not {choice!r}")


def printable(text: str) -> str:
    """Escape the two things that stored text cannot hold."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
