"""What a turn asks of the world outside its run. Effects commit together with the turn."""

from typing import Literal, TypeAlias

from . import limits
from .errors import UsageError
from .records import ALL_POSITIONAL, ClosePolicy, Ending, Message, Record
from .times import Duration, optional_span, span

DEFAULT_QUEUE = "default"
IfClosed: TypeAlias = Literal["join", "restart"]


class Invocation(Record):
    """A workflow and its encoded arguments. Equal calls have equal fingerprints."""

    workflow: str
    arguments: dict[str, bytes]
    fingerprint: bytes
    positional: int | None = ALL_POSITIONAL
    """How many of the arguments were given by position; None if they came as JSON."""


class StartOptions(Record):
    restart: bool = False
    timeout: int | None = None
    queue: str | None = None
    queue_key: str | None = None
    priority: int = 0
    delay: int = 0

    @classmethod
    def checked(
        cls,
        if_closed: IfClosed = "join",
        timeout: Duration | None = None,
        queue: str | None = None,
        queue_key: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
    ) -> "StartOptions":
        limits.check_choice("if_closed", if_closed, "join", "restart")
        if not isinstance(priority, int) or abs(priority) >= limits.PRIORITY:
            raise UsageError(f"priority must be a whole number within ±2**31, not {priority!r}")
        return cls(
            if_closed == "restart",
            optional_span(timeout, "timeout"),
            None if queue is None else limits.check_name("a queue's name", queue),
            None if queue_key is None else limits.check_name("queue_key", queue_key),
            int(priority),
            0 if delay is None else max(0, span(delay, "delay")),
        )


class KeyedMessage(Record):
    """A message on its way. A run takes each `key` of one name once."""

    message: Message
    key: str | None = None


class StartChild(Record):
    """With `confirm`, the parent is sent `Linked` as well as the child's ending."""

    call: str
    run_id: str
    seed: str
    invocation: Invocation
    options: StartOptions
    policy: ClosePolicy = "terminate"
    confirm: bool = False
    keyed: KeyedMessage | None = None
    definition: object = None
    """The workflow that was called, which the engine checks against the one that it serves."""


class Send(Record):
    call: str
    run_id: str
    keyed: KeyedMessage


class CancelRun(Record):
    """With no `call`, nobody waits to hear that it was done."""

    call: str | None
    run_id: str


class ResumeChild(Record):
    """`otherwise` ends the call if the child cannot be resumed, or if it is no longer `wanted`."""

    call: str
    run_id: str
    otherwise: Ending
    wanted: bool


class Abandon(Record):
    run_id: str


class Publish(Record):
    """`attempt` is that of the publishing step, or 0 from workflow code."""

    feed: str
    value: bytes
    turn: int
    attempt: int = 0


class Reply(Record):
    name: str
    key: str
    ending: Ending


Effect: TypeAlias = StartChild | Send | CancelRun | ResumeChild | Abandon | Publish | Reply
