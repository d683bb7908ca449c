"""`kit.start`, and the handle that it returns."""

from typing import Any, Generic, TypeVar, overload

from .._model import limits
from .._model.effects import CancelRun, IfClosed, StartOptions
from .._model.records import ClosePolicy, Issued
from .._model.times import Duration
from .._replay.calls import Pending
from .._replay.execution import Execution
from .._replay.tasks import PatientFuture
from .context import durable
from .messages import Signal, send, starting_message
from .workflows import Call, take_call

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class Child(Generic[R_co]):
    """A run that a workflow started or joined."""

    def __init__(self, execution: Execution, pending: Pending, policy: ClosePolicy) -> None:
        self.id = pending.issued.target
        self._execution = execution
        self._pending = pending
        self._policy = policy

    async def result(self) -> R_co:
        """Giving up this wait leaves the child alone, unless the parent itself is being cancelled."""
        ended = self._pending.future
        if not ended.done():
            await durable("child.result()")
            waiter: PatientFuture[None] = PatientFuture(loop=self._execution.loop)
            waiter.on_cancel = self._cancel_with_parent
            ended.add_done_callback(lambda _: waiter.settle(None))
            await waiter
        return ended.result()  # type: ignore[no-any-return]

    @overload
    async def send(self, signal: Signal[None], *, idempotency_key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: Signal[T], value: T, idempotency_key: str | None = None) -> None: ...
    async def send(self, signal: Signal[Any], value: Any = None, idempotency_key: str | None = None) -> None:
        await send(self.id, signal, value, idempotency_key)

    async def cancel(self) -> None:
        """Ask the child to cancel. `result` waits for its clean-up."""
        execution = await durable("child.cancel()")
        self._pending.stopping = True
        branch, call = execution.next_call()
        issued = Issued(call, "cancel", self._pending.issued.name, target=self.id)
        await execution.issue(branch, issued, CancelRun(call, self.id)).future

    def _cancel_with_parent(self) -> bool:
        if self._execution.cancelling and self._pending.own and self._policy != "abandon":
            return self._execution.stop(self._pending, CancelRun(None, self.id))
        return False

    def __repr__(self) -> str:
        return f"<child {self.id!r}>"


async def start(
    call: Call[T],
    on_parent_close: ClosePolicy = "terminate",
    *,
    id: str | None = None,
    if_closed: IfClosed = "join",
    timeout: Duration | None = None,
    queue: str | None = None,
    queue_key: str | None = None,
    priority: int = 0,
    delay: Duration | None = None,
    signal: tuple[Any, ...] | None = None,
) -> Child[T]:
    """Start a child, which exists durably once this returns. The options are those of `Engine.start`."""
    call = take_call(call, "kit.start()")
    execution = await durable("kit.start()", "use engine.start()")
    limits.check_choice("on_parent_close", on_parent_close, "terminate", "cancel", "abandon")
    options = StartOptions.checked(if_closed, timeout, queue, queue_key, priority, delay)
    run_id = None if id is None else limits.check_name("a run's id", id)
    pending = call.issue(execution, run_id, options, on_parent_close, starting_message(signal))
    pending.linked = PatientFuture(loop=execution.loop)
    await pending.linked
    return Child(execution, pending, on_parent_close)
