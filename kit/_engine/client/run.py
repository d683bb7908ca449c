"""`kit.Run`: a handle to one run, from outside it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar, overload

import msgspec

from ..._authoring.messages import Feed, Request, Signal, keyed_message
from ..._authoring.workflows import Workflow, default_id
from ..._model import limits
from ..._model.effects import Invocation, KeyedMessage, StartOptions
from ..._model.errors import RunBlocked, RunClosed, UsageError
from ..._model.records import Ending, Message, Status
from ..._model.times import SECOND, Duration, span
from ..._model.values import failures
from ..._model.values.codec import plain
from ..._store import keys, lifecycle, reads, repairs
from ..._store.keys import Key
from ..._store.rows import RunRow
from ..._store.seam import Sql
from ..._store.transaction import Transaction
from .client import Client
from .history import Checkpoint, History
from .info import RunInfo, RunReport, public, reports
from .notifier import Mark

T = TypeVar("T")
In = TypeVar("In")
R_co = TypeVar("R_co", covariant=True)


class FeedEntry(msgspec.Struct, Generic[T], frozen=True):
    seq: int
    value: T
    attempt: int | None
    """The attempt of the step that published it; None from workflow code."""


class Run(Generic[R_co]):
    def __init__(self, client: Client, id: str, workflow: Workflow[..., R_co] | None) -> None:
        self.id = id
        self._client = client
        self._workflow = workflow
        self._tracker = client.notifier.track(id)

    async def info(self) -> RunInfo:
        return public(await self._report())

    async def result(self, timeout: Duration | None = None) -> R_co:
        """The value, or the workflow's own exception. Giving up the wait never affects the run."""
        self._client.check_usable("run.result()")
        row, ending = await (self._ending() if timeout is None else self._within(timeout, self._ending))
        if ending.status is not Status.COMPLETED:
            raise failures.error_of(ending, self.id)
        workflow = self._workflow
        if workflow is None or workflow.name != row.workflow:  # It may have continued as another workflow.
            workflow = self._client.settings.workflows.get(row.workflow, workflow)
        return workflow.result.decode(ending.value) if workflow else plain(ending.value)  # type: ignore[no-any-return]

    async def history(self) -> History:
        """Its checkpoints in order, then its end if it has closed, then any unread signals."""
        damage: list[str] = []

        async def read(sql: Sql) -> tuple[RunRow, History, list[Message]]:
            row, ending = await reads.run_and_ending(sql, self.id, damaged=damage)
            history = History(self.id, await reads.turns(sql, row.pk, damaged=damage), ending)
            items = await reads.inbox(sql, row.pk, damaged=damage) if row.details.unread else []
            return row, history, [item.event for item in items if isinstance(item.event, Message)]

        self._client.check_usable("run.history()")
        row, history, unread = await self._client.committer.read_snapshot(read)
        for _ in history._fill(row.closed_at, unread):
            await asyncio.sleep(0)
        if damage:
            history.append(Checkpoint(len(history), "damaged", "", (await self.info()).created_at, error=damage[0]))
        return history

    @overload
    async def send(self, signal: Signal[None], *, idempotency_key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: Signal[T], value: T, idempotency_key: str | None = None) -> None: ...
    async def send(self, signal: Signal[Any], value: Any = None, idempotency_key: str | None = None) -> None:
        """Durable once it returns. A key that this signal has had before is dropped, even after the close."""
        keyed = keyed_message(signal, value, idempotency_key)
        await self._write("run.send()", partial(lifecycle.send, keyed=keyed), len(keyed.message.value))

    async def ask(
        self, request: Request[In, T], value: In, timeout: Duration | None = None, idempotency_key: str | None = None
    ) -> T:
        """Send a request and return its reply. Asking again with the same key gives the same reply."""
        if not isinstance(request, Request):
            raise UsageError(f"ask() takes a kit.Request, not {request!r}; send a signal with send()")
        key = self._client.environment.new_seed(None) if idempotency_key is None else idempotency_key
        message = Message(request.name, request.codec.encode(value), request.codec.label, key)
        limits.check_name("an idempotency key", key)
        ending = await self._ask(KeyedMessage(message, idempotency_key), Key.of(request.name, key), timeout)
        if ending.status is not Status.COMPLETED:
            raise failures.error_of(ending, self.id)
        return request.reply_codec.decode(ending.value)  # type: ignore[no-any-return]

    async def latest(self, feed: Feed[T]) -> T | None:
        """The feed's last value, or None before the first."""
        _, entries = await self._read("run.latest()", partial(reads.feed, name=_checked(feed).name, after=None))
        return feed.codec.decode(entries[0][2]) if entries else None

    def stream(self, feed: Feed[T], after: int = 0, follow: bool = True) -> AsyncIterator[FeedEntry[T]]:
        """The feed's entries whose `seq` is over `after`; with `follow`, until the run closes."""
        self._client.check_usable("run.stream()")
        limits.check_count("after", after, least=0)
        return self._stream(_checked(feed), after or 0, follow)

    async def cancel(self) -> None:
        """Raise `CancelledError` in the workflow, once. Does nothing to a closed run."""
        await self._write("run.cancel()", lifecycle.cancel)

    async def terminate(self) -> None:
        """Close it now, with no clean-up. Does nothing to a closed run."""
        await self._write("run.terminate()", lifecycle.terminate)

    async def pause(self) -> None:
        """Start nothing more until `resume`. Steps under way finish, and their outcomes are kept."""
        await self._write("run.pause()", repairs.pause)

    async def resume(self) -> None:
        """Continue a paused, blocked or failed run. A failed step runs again, with the same key."""
        await self._write("run.resume()", repairs.resume)

    async def fork(self, at: int, id: str | None = None) -> "Run[R_co]":
        """A new run with a copy of the history before checkpoint `at`."""
        limits.require_count("at", at, least=0)
        seed = self._client.environment.new_seed(id)
        id = default_id("fork", seed) if id is None else limits.check_name("a run's id", id)
        await self._write("run.fork()", partial(repairs.fork, at=at, fork_id=id, seed=seed))
        return Run(self._client, id, self._workflow)

    async def delete(self) -> None:
        """Remove a closed run."""
        await self._write("run.delete()", repairs.delete)

    def __repr__(self) -> str:
        return f"<run {self.id!r}>"

    async def _report(self) -> RunReport:
        row = await self._read("run.info()", reads.run)
        return (await reports([row], self._client.committer, self._client.environment.now()))[0]

    async def _read(self, what: str, query: Callable[[Sql, str], Awaitable[T]]) -> T:
        self._client.check_usable(what)
        return await self._client.committer.read(query, self.id)

    async def _write(self, what: str, change: Callable[[Transaction, str], Awaitable[T]], size: int = 0) -> T:
        self._client.check_usable(what)
        return await self._client.committer.write(lambda tx: change(tx, self.id), self.id, size=size)

    async def _ending(self) -> tuple[RunRow, Ending]:
        notifier, tracker = self._client.notifier, self._tracker
        woken = False
        while True:
            row, ending, mark = tracker.row, tracker.ending, Mark(tracker.changes, tracker.foreign_changes)
            if ending is not None:  # Since this engine saw it close, another may have resumed or replaced it.
                trusted = woken or (ending.status is Status.COMPLETED and mark == notifier.mark(tracker))
            else:  # If an open row is out of date, the wait below finds out.
                trusted = row is not None and row.closed_at is None and row.status is not Status.BLOCKED
            if row is None or not trusted:
                mark = notifier.mark(tracker)
                row, ending = await self._read("run.result()", reads.run_and_ending)
            if ending is not None:
                return row, ending
            if row.status is Status.BLOCKED:
                raise RunBlocked(f"run {self.id!r} is blocked: {row.details.error}")
            await notifier.wait(tracker, "result", row, mark)
            woken = True

    async def _ask(self, keyed: KeyedMessage, key: Key, timeout: Duration | None) -> Ending:
        mark = self._client.notifier.mark(self._tracker)
        asked, is_new = await self._write("run.ask()", partial(_post_request, keyed=keyed), len(keyed.message.value))
        reply = partial(self._reply, keyed, key, asked, mark if is_new else None)
        try:
            return await (reply() if timeout is None else self._within(timeout, reply))
        finally:
            if keyed.key is None:  # Nobody else knows the key, so nobody can want the reply.
                self._client.committer.submit_rider(partial(keys.discard, pk=asked.pk, key=key))

    async def _reply(self, keyed: KeyedMessage, key: Key, asked: RunRow, mark: Mark | None) -> Ending:
        """`mark` is from a time when the request had no reply. It is None if the request was made before."""
        notifier, row, name = self._client.notifier, asked, keyed.message.name
        while True:
            if mark and row.closed_at is None and (reply := await notifier.wait(self._tracker, key, row, mark)):
                return reply
            mark = notifier.mark(self._tracker)
            row, held, reply = await self._read("run.ask()", partial(reads.reply, key=key))
            if reply is not None:
                return reply
            if not held and keyed.key is None and (row.pk, row.created_at) == (asked.pk, asked.created_at):
                raise TimeoutError(f"the reply of run {self.id!r} to {name!r} lay unread for an hour, and is gone")
            if not held:
                raise RunClosed(f"run {self.id!r} closed and was started anew before its reply to {name!r} was read")
            if row.closed_at is not None:
                raise RunClosed(f"run {self.id!r} is {row.status}, and did not answer {name!r}")

    async def _stream(self, feed: Feed[T], after: int, follow: bool) -> AsyncIterator[FeedEntry[T]]:
        while True:
            mark = self._client.notifier.mark(self._tracker)
            row, entries = await self._read("run.stream()", partial(reads.feed, name=feed.name, after=after))
            for after, attempt, value in entries:
                yield FeedEntry(after, feed.codec.decode(value), attempt or None)
            if entries and after < row.details.feeds.get(feed.name, 0):
                continue
            if not follow or row.closed_at is not None:
                return
            await self._client.notifier.wait(self._tracker, "change", row, mark)

    async def _within(self, timeout: Duration, wait: Callable[[], Awaitable[T]]) -> T:
        seconds = span(timeout, "timeout") / SECOND
        try:
            # However short the timeout, there is time to read an answer that is already stored.
            async with asyncio.timeout(max(seconds, 0.02)):
                return await wait()
        except TimeoutError:
            raise TimeoutError(f"no answer from run {self.id!r} within {seconds:g} seconds; it goes on") from None


async def start_run(
    client: Client,
    invocation: Invocation,
    workflow: Workflow[..., T] | None,
    id: str | None,
    options: StartOptions,
    keyed: KeyedMessage | None = None,
) -> Run[T]:
    seed = client.environment.new_seed(None if id is None else limits.check_name("a run's id", id))
    run = Run(client, id or default_id(invocation.workflow, seed), workflow)  # First, so that it sees the commit.
    trace: dict[str, str] = {}
    size = sum(map(len, invocation.arguments.values())) + (len(keyed.message.value) if keyed else 0)
    with client.telemetry.starting(invocation.workflow, run.id, trace):
        await client.committer.write(
            lambda tx: lifecycle.start(tx, run.id, seed, invocation, options, keyed, trace), run.id, size=size
        )
    return run


async def _post_request(tx: Transaction, run_id: str, keyed: KeyedMessage) -> tuple[RunRow, bool]:
    """The run, and whether the request is new to it."""
    row = await tx.get(run_id)
    return row, await lifecycle.deliver(tx, row, keyed)


def _checked(feed: Feed[T]) -> Feed[T]:
    if not isinstance(feed, Feed):
        raise UsageError(f"expected a kit.Feed, not {feed!r}; define one with kit.Feed(name, type)")
    return feed
