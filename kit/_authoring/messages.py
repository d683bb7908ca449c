"""Signals and requests into a run, and feeds out of it."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from .._model import limits
from .._model.effects import KeyedMessage, Publish, Reply, Send
from .._model.errors import PayloadError, ReceiveTimeout, UsageError
from .._model.records import Ending, Issued, Message, Status
from .._model.times import SECOND, Duration, span
from .._model.values import failures
from .._model.values.codec import Codec
from .._model.values.fingerprints import Arguments
from .._replay.channels import Channel, ChannelKey
from .._replay.execution import Execution, current_execution
from .context import durable, require_workflow
from .sleeping import release
from .step_scope import step_scope

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
In = TypeVar("In")
Out = TypeVar("Out")


class Signal(Generic[T]):
    """A typed message into a run. With no type, it carries no value."""

    @overload
    def __init__(self: "Signal[None]", name: str, type: None = None) -> None: ...
    @overload
    def __init__(self, name: str, type: "TypeForm[T]") -> None: ...
    def __init__(self, name: str, type: Any = None) -> None:
        self.name = limits.check_name("a signal's name", name)
        self.codec = Codec(type, f"the value of signal {name!r}")

    async def receive(self, timeout: Duration | None = None) -> T:
        """The oldest unread value. A wait that expires or is cancelled consumes nothing."""
        return (await _receive((self.name, False), self.codec, timeout))[1]  # type: ignore[no-any-return]

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        return await self.receive()

    def __repr__(self) -> str:
        return f"<signal {self.name}>"


def keyed_message(signal: object, value: Any = None, key: str | None = None) -> KeyedMessage:
    if not isinstance(signal, Signal):
        raise UsageError(f"expected a kit.Signal, not {signal!r}; define one with kit.Signal(name, type)")
    key = None if key is None else limits.check_name("an idempotency key", key)
    return KeyedMessage(Message(signal.name, signal.codec.encode(value), signal.codec.label), key)


def starting_message(signal: object) -> KeyedMessage | None:
    """The `signal=` option of a start."""
    if signal is None:
        return None
    if not isinstance(signal, tuple) or not 1 <= len(signal) <= 3:
        raise UsageError(f"signal= takes (signal, value) or (signal, value, idempotency_key), not {signal!r}")
    return keyed_message(*signal)


@overload
async def send(run_id: str, signal: Signal[None], *, idempotency_key: str | None = None) -> None: ...
@overload
async def send(run_id: str, signal: Signal[T], value: T, idempotency_key: str | None = None) -> None: ...
async def send(run_id: str, signal: Signal[Any], value: Any = None, idempotency_key: str | None = None) -> None:
    """Signal another run, exactly once. Raises `RunNotFound` or `RunClosed` if it cannot take the signal."""
    execution = await durable("kit.send()", "use run.send()")
    keyed = keyed_message(signal, value, idempotency_key)
    limits.check_name("a run's id", run_id)
    branch, call = execution.next_call()
    issued = Issued(call, "send", signal.name, Arguments({"value": value}, {}).fingerprint(), run_id)
    await execution.issue(branch, issued, Send(call, run_id, keyed)).future


class Feed(Generic[T]):
    """Typed values out of a run: progress, state, tokens."""

    @overload
    def __init__(self: "Feed[None]", name: str, type: None) -> None: ...
    @overload
    def __init__(self, name: str, type: "TypeForm[T]") -> None: ...
    def __init__(self, name: str, type: Any) -> None:
        self.name = limits.check_name("a feed's name", name)
        self.codec = Codec(type, f"the value of feed {name!r}")

    def publish(self, value: T) -> None:
        """Outside any run, as in a step that a test calls directly, this only checks the value."""
        payload = self.codec.encode(value)
        if execution := current_execution():
            execution.emit(Publish(self.name, payload, execution.seq))
        elif scope := step_scope.get():
            scope.publish(self.name, payload)

    def __repr__(self) -> str:
        return f"<feed {self.name}>"


class Request(Generic[In, Out]):
    """A message into a run that gets a reply."""

    @overload
    def __init__(self: "Request[None, None]", name: str, in_type: None, out_type: None) -> None: ...
    @overload
    def __init__(self: "Request[None, T]", name: str, in_type: None, out_type: "TypeForm[T]") -> None: ...
    @overload
    def __init__(self: "Request[T, None]", name: str, in_type: "TypeForm[T]", out_type: None) -> None: ...
    @overload
    def __init__(self, name: str, in_type: "TypeForm[In]", out_type: "TypeForm[Out]") -> None: ...
    def __init__(self, name: str, in_type: Any, out_type: Any) -> None:
        self.name = limits.check_name("a request's name", name)
        self.codec = Codec(in_type, f"the value of request {name!r}")
        self.reply_codec = Codec(out_type, f"the reply to request {name!r}")

    async def receive(self, timeout: Duration | None = None) -> "Question[In, Out]":
        """The oldest unread request."""
        message, value = await _receive((self.name, True), self.codec, timeout)
        return Question(self, message.reply_key or "", value)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> "Question[In, Out]":
        return await self.receive()

    def __repr__(self) -> str:
        return f"<request {self.name}>"


class Question(Generic[In, Out]):
    """One received request. Answer it once, with `reply` or `reject`."""

    def __init__(self, request: Request[In, Out], key: str, value: In) -> None:
        self.value = value
        self._request = request
        self._key = key
        self._answered = False

    def reply(self, value: Out) -> None:
        self._answer(Ending(Status.COMPLETED, self._request.reply_codec.encode(value)))

    def reject(self, exception: Exception) -> None:
        """Make `ask` raise `exception`. The run goes on."""
        if not isinstance(exception, Exception):
            raise UsageError(f"reject() takes an exception, such as ValueError(...), not {exception!r}")
        self._answer(failures.failed(exception))

    def _answer(self, ending: Ending) -> None:
        if self._answered:
            raise UsageError(f"this {self._request.name!r} request has already been answered")
        require_workflow("answering a request").emit(Reply(self._request.name, self._key, ending))
        self._answered = True


async def _receive(key: ChannelKey, codec: Codec, timeout: Duration | None) -> tuple[Message, Any]:
    execution = await durable("receive()")
    length = None if timeout is None else span(timeout, "timeout")
    channel = execution.channels.setdefault(key, Channel())
    try:
        if not channel.buffer and not await _arrival(execution, key, codec, length):
            raise ReceiveTimeout(f"nothing arrived for {key[0]!r} within {(length or 0) / SECOND:g} seconds")
        message, decoded_by, value = channel.buffer.popleft()
    finally:
        if not channel.buffer and not channel.receivers:  # A run may go through any number of names.
            del execution.channels[key]
    try:
        return message, value if decoded_by is codec else codec.decode(message.value)
    except PayloadError as error:
        raise execution.block(f"{error}. Use one type for each name, then resume the run.") from None


async def _arrival(execution: Execution, key: ChannelKey, codec: Codec, timeout: int | None) -> bool:
    """Wait until the buffer holds something. Returns False if the timeout comes first."""
    channel, expired = execution.channels[key], False
    waiter: asyncio.Future[None]

    def expire() -> None:
        nonlocal expired
        expired = True
        release(waiter)

    timer = None if timeout is None else execution.loop.call_later(timeout / SECOND, expire)
    try:
        while not channel.buffer and not expired:
            waiter = execution.loop.create_future()
            channel.receivers[waiter] = codec
            execution.output.awaited.append(key)
            try:
                await waiter
            except BaseException:
                channel.wake()  # If this task had been woken, the value goes to the next.
                raise
            finally:
                del channel.receivers[waiter]
    finally:
        if timer is not None:
            timer.cancel()
    return bool(channel.buffer)
