"""What is stored: the events of a run, the calls that it issued, and how it ended.

Records are stored as MessagePack arrays, so their tags and the order of their fields are part of the
format. A new field goes last and has a default.
"""

from enum import StrEnum
from hashlib import blake2b
from typing import Literal, TypeAlias

import msgspec


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TERMINATED = "terminated"
    TIMED_OUT = "timed_out"

    @property
    def closed(self) -> bool:
        return self in _CLOSED


_CLOSED = {Status.COMPLETED, Status.FAILED, Status.CANCELLED, Status.TERMINATED, Status.TIMED_OUT}
OPEN = tuple(status for status in Status if not status.closed)
HALTED = (Status.PAUSED, Status.BLOCKED)

ClosePolicy: TypeAlias = Literal["terminate", "cancel", "abandon"]
CallKind: TypeAlias = Literal["step", "timer", "child", "start", "send", "cancel", "stop", "patch"]
ClassName: TypeAlias = tuple[str, str]
"""A module and a qualified name."""
ALL_POSITIONAL = 255
"""Format 1 did not record how a workflow's arguments were given, and passed them all by position."""


class Record(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Part(Record):
    """One argument or attribute of an exception: a value, a member of an enum, or another exception."""

    value: bytes = b""
    enum: ClassName | None = None
    failure: "Failure | None" = None


class Failure(Record):
    """An exception. `classes` is its class and then its bases; `args` is None if they cannot be stored."""

    classes: list[ClassName]
    message: str
    traceback: str = ""
    args: list[Part] | None = None
    attributes: dict[str, Part] = {}
    members: "list[Failure]" = []

    @property
    def summary(self) -> str:
        name = self.classes[0][1].rpartition(".")[2]
        return f"{name}: {self.message}" if self.message else name


class Ending(Record):
    """How a run, a step or a request ended."""

    status: Status
    value: bytes = b""
    failure: Failure | None = None


class Created(Record, tag=0):
    """The first record of every history. Keys, ids and random numbers derive from `seed`."""

    workflow: str
    arguments: dict[str, bytes]
    seed: str
    positional: int | None = ALL_POSITIONAL


class Started(Record, tag=1):
    timeout: int | None = None


class Done(Record, tag=2):
    """A call ended. For a step, `attempt` is the last attempt made, and `began` is when it began."""

    call: str
    ending: Ending
    attempt: int = 0
    began: int = 0


class Retrying(Record, tag=3):
    """An attempt of a step failed, and another is due at `retry_at`, after the policy's `wait`."""

    call: str
    failure: Failure
    attempt: int
    began: int
    retry_at: int
    wait: int = 0


class Fired(Record, tag=4):
    call: str


class Message(Record, tag=5):
    """A signal, or with a `reply_key` a request. `sent_as` names the type that the sender checked."""

    name: str
    value: bytes
    sent_as: str
    reply_key: str | None = None
    number: int = 0
    sent_at: int = 0

    @property
    def channel(self) -> tuple[str, bool]:
        return self.name, self.reply_key is not None


class SetAside(Record, tag=6):
    """A message that was kept from the workflow because it has the wrong type."""

    message: Message
    reason: str


class Cancelled(Record, tag=7):
    timed_out: bool = False


class Resumed(Record, tag=8):
    """The turns from `since` up to this one led to `failure`, and no longer count."""

    since: int
    failure: Failure | None


class Forked(Record, tag=9):
    source: str
    seed: str


class Linked(Record, tag=10):
    """The run that `kit.start` asked for exists. `own` is false if it was there before."""

    call: str
    own: bool


class FailureUndone(Record, tag=11):
    """A `resume` has undone a child's failure. The call ends with it again unless that child can be resumed too."""

    call: str
    ending: Ending


Event: TypeAlias = (
    Created
    | Started
    | Done
    | Retrying
    | Fired
    | Message
    | SetAside
    | Cancelled
    | Resumed
    | Forked
    | Linked
    | FailureUndone
)


class Issued(Record):
    """A call that workflow code made. Replay must make an equal one in the same turn.

    `id` is the path of the calling task and the call's number in that task. A "stop" withdraws the call
    with the same id. `target` is the other run, for calls that have one.
    """

    id: str
    kind: CallKind
    name: str
    fingerprint: bytes = b""
    target: str = ""


class Turn(Record):
    """One event, and the calls that the workflow made before it was idle again.

    `at` never decreases; `lead` is how far that has put it ahead of a wall clock that was set back.
    `seen` is the number of the last item that had reached the run's inbox.
    """

    at: int
    event: Event
    calls: list[Issued] = []
    seen: int = 0
    ended: bool = False
    lead: int = 0


encode = msgspec.msgpack.Encoder().encode
decode_turn = msgspec.msgpack.Decoder(Turn).decode
decode_event = msgspec.msgpack.Decoder(Event).decode
decode_ending = msgspec.msgpack.Decoder(Ending).decode


def derive(seed: str, purpose: str) -> str:
    """128 bits, in hex, that are as unpredictable as `seed` and differ for each `purpose`."""
    return blake2b(f"{seed}/{purpose}".encode(), digest_size=16).hexdigest()


def standing_turns(turns: list[Turn], first_seq: int = 0) -> list[tuple[int, Turn]]:
    """Number the turns, and leave out those that a later `Resumed` supersedes."""
    standing: list[tuple[int, Turn]] = []
    for numbered in enumerate(turns, first_seq):
        if type(event := numbered[1].event) is Resumed:
            while standing and standing[-1][0] >= event.since:
                standing.pop()
        standing.append(numbered)
    return standing
