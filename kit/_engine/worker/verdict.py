"""What an attempt's value or exception means: the end of its step, or another attempt."""

import contextvars
import logging
from contextlib import suppress
from typing import Any

from ..._authoring.steps import Step
from ..._model.incidents import Incident
from ..._model.records import Done, Ending, Retrying, Status
from ..._model.retry import Again, RetryPolicy, Trial
from ..._model.times import NEVER, SECOND
from ..._model.values import failures
from ..._model.values.tracebacks import from_users_frame
from ..._replay.calls import PendingStep
from .step_machine import STOPPED

log = logging.getLogger("kit")
_COMPLETED = Status.COMPLETED  # Looking up an enum's member is slow on 3.11.


class Verdict:
    __slots__ = ("_checked", "_number", "_pending", "_run_id", "_step", "_trial", "began", "given")

    def __init__(self, pending: PendingStep, run_id: str, began: int) -> None:
        self.began = began
        self._pending = pending
        self._step: Step = pending.definition
        self._run_id = run_id
        self._number = pending.tries.count + 1
        self.given = pending.given if self._step.retry is None else pending.given.copied()
        """The arguments. The next attempt must not see what this one does to them."""
        self._trial: Trial | None = None
        self._checked: tuple[Any, Ending] | None = None

    def begin(self, policy: RetryPolicy) -> None:
        """If the policy's `before` raises, there is no trial, and so that error ends the step as in tenacity."""
        trial = Trial(policy, self._pending.tries, self._step.function, self.given.args, self.given.kwargs)
        trial.begin()
        self._trial = trial

    def check_early(self, value: Any) -> None:
        """In a step's thread, a large value does not hold up the host.

        If this fails, perhaps only because a task changed the value meanwhile, the check on the loop decides.
        """
        with suppress(Exception):
            self._checked = value, self._completed(value)

    def stopped(self) -> Done:
        return Done(self._pending.issued.id, STOPPED, self._number, self.began)

    def of(self, value: Any, error: BaseException | None, now: int, may_retry: bool) -> Done | Retrying:
        call = self._pending.issued.id
        try:
            if self._trial is not None and may_retry:
                value = self._trial.judge(value, error, now - (self._pending.tries.first_began or self.began))
            elif error is not None:
                raise error
            if type(value) is not Again:
                return Done(call, self._completed(value), self._number, self.began)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as final:
            self._pending.incident = Incident(from_users_frame(final), contextvars.copy_context())
            self.log(logging.INFO, "failed, and its workflow gets the error", final)
            return Done(call, failures.failed(final), self._number, self.began)
        cause = ValueError("the retry policy rejected the result") if error is None else from_users_frame(error)
        failure = failures.capture(cause)
        self.log(logging.WARNING, f"failed, and is tried again in {value.wait / SECOND:g} s: {failure.summary}", error)
        return Retrying(call, failure, self._number, self.began, min(now + value.wait, NEVER), value.wait)

    def log(self, level: int, news: str, error: BaseException | None = None) -> None:
        values = self._step.name, self._run_id, self._number, news
        log.log(level, "step %s of run %r, in attempt %d, %s", *values, exc_info=error, extra={"run_id": self._run_id})

    def _completed(self, value: Any) -> Ending:
        if self._checked is not None and self._checked[0] is value:
            return self._checked[1]
        payload, decoded = self._step.signature.result.round_trip(value)
        if decoded is not value:  # The workflow must not get the step's own object, since replay would not.
            self._pending.decoded = payload, decoded
        return Ending(_COMPLETED, payload)
