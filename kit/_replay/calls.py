"""Calls that a workflow has made and that have not ended yet."""

from typing import Any

import msgspec

from .._model.incidents import Incident
from .._model.records import Issued
from .._model.retry import Tries
from .._model.values.codec import Codec
from .._model.values.copies import Given
from .._model.waits import Wait
from .tasks import Branch, PatientFuture


class Pending(msgspec.Struct, eq=False):
    """`future` gets the value, decoded by `codec`. For `kit.start`, `linked` is settled before that."""

    issued: Issued
    branch: Branch
    future: PatientFuture[Any]
    codec: Codec | None
    linked: PatientFuture[None] | None = None
    own: bool = True
    stopping: bool = False
    decoded: tuple[bytes, Any] | None = None
    """A payload that was made in this process and what it decodes to, which spares decoding it again."""

    def value_of(self, payload: bytes) -> Any:
        if (known := self.decoded) is not None and known[0] is payload:
            self.decoded = None
            return known[1]
        return None if self.codec is None else self.codec.decode(payload)


class PendingStep(Pending):
    """`definition` and `given` are for whoever executes the step; the core does not look at them."""

    definition: Any = None
    given: Given = Given((), {})
    tries: Tries = Tries()
    retry_at: int = 0
    incident: Incident | None = None
    """The exception of its last attempt, if that was made in this process."""

    def forget_attempts(self) -> None:
        self.tries, self.retry_at = Tries(), 0


def wait_for(call: Issued) -> Wait:
    return Wait(call.kind, call.name, call.target)
