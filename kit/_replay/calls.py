"""Calls that a workflow has made and that have not ended yet."""

from collections.abc import Callable
from typing import Any

from .._model.records import Issued
from .._model.values.codec import Codec
from .tasks import Branch, PatientFuture


class Pending:
    """`future` gets the value, decoded by `codec`. For `kit.start`, `linked` is settled before that."""

    linked: PatientFuture[None] | None = None
    own = True
    stopping = False

    def __init__(self, issued: Issued, branch: Branch, future: PatientFuture[Any], codec: Codec | None) -> None:
        self.issued = issued
        self.branch = branch
        self.future = future
        self.codec = codec

    def describe(self) -> str:
        return describe(self.issued)


class PendingStep(Pending):
    """`definition` and `arguments` are for whoever executes the step; the core does not look at them."""

    definition: Any
    arguments: dict[str, Any]
    attempts = first_began = retry_at = 0

    def forget_attempts(self) -> None:
        self.attempts = self.first_began = self.retry_at = 0


_PHRASES: dict[str, Callable[[Issued], str]] = {
    "step": lambda call: f"step {call.name}",
    "timer": lambda call: f"a {call.name} timer",
    "child": lambda call: f"child {call.name} {call.target!r}",
    "start": lambda call: f"child {call.name} {call.target!r}",
    "send": lambda call: f"a send of {call.name!r} to {call.target!r}",
    "cancel": lambda call: f"a cancel of {call.target!r}",
    "stop": lambda call: f"a cancel of {call.name}",
    "patch": lambda call: f"patch {call.name!r}",
}


def describe(call: Issued) -> str:
    return _PHRASES[call.kind](call)
