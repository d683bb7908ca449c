"""What a run waits for, as data and in words."""

from typing import Literal, TypeAlias

from .records import CallKind, Record
from .times import to_text

WaitKind: TypeAlias = (
    CallKind
    | Literal["signal", "request", "due", "retry", "more", "nothing"]
    | Literal["thread", "slot", "concurrency", "overrun", "trial"]
    | Literal["resume", "key", "queue", "delay", "attempt", "engine", "unserved", "text"]
)
_PHRASES: dict[WaitKind, str] = {
    # The calls that it has made
    "step": "step {name}",
    "timer": "a {name} timer",
    "child": "child {name} {target!r}",
    "start": "child {name} {target!r}",
    "send": "a send of {name!r} to {target!r}",
    "cancel": "a cancel of {target!r}",
    "stop": "a cancel of {name}",
    "patch": "patch {name!r}",
    # Input and time
    "signal": "signal {name!r}",
    "request": "request {name!r}",
    "due": "a timer at {at}",
    "retry": "a retry at {at}",
    "more": "more",
    "nothing": "nothing but a cancel, at {name}",
    # Room in its engine
    "thread": "a thread for step {name} (max_threads=)",
    "slot": "room for step {name} (max_steps=)",
    "concurrency": "its turn at step {name} (concurrency=)",
    "overrun": "the thread of step {name}, which has passed its timeout",
    "trial": "its turn among the runs that were executing in repeated crashes",
    # Its queue, an engine or an operator
    "resume": "resume",
    "key": "earlier runs with the key {name!r} in queue {target!r}",
    "queue": "its turn in queue {target!r}",
    "delay": "its start at {at}",
    "attempt": "its retry at {at}",
    "engine": "an engine",
    "unserved": "no live engine serves workflow {name!r} on queue {target!r}",
    "text": "{name}",
}


class Wait(Record):
    """`target` is another run or a queue. The kind "text" is what format 1 stored, which was only words."""

    kind: WaitKind
    name: str = ""
    target: str = ""
    at: int = 0

    def __str__(self) -> str:
        return _PHRASES[self.kind].format(name=self.name, target=self.target, at=self.at and to_text(self.at))


Waits: TypeAlias = tuple[Wait, ...]


def in_words(waits: Waits) -> str | None:
    text = ""
    for wait in waits:
        text += ("; " if wait.kind == "unserved" else ", ") + str(wait)
    return text[2:] or None
