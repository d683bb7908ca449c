"""A run's history as users see it, and as a file."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from ..._model import records
from ..._model.errors import UsageError
from ..._model.records import Ending, Failure, Issued, Message, Status, Turn
from ..._model.times import to_datetime
from ..._model.values.codec import plain
from ..._store.schema import FORMAT

_KINDS = {"child": "child", "start": "child", "step": "step", "timer": "timer", "send": "send", "cancel": "send"}


class Checkpoint(msgspec.Struct):
    """One thing that happened to a run. Values are plain data, so reading needs none of the run's code."""

    seq: int
    kind: str
    name: str
    at: datetime
    value: Any = None
    error: str | None = None
    traceback: str | None = None
    began: datetime | None = None
    """When the attempt began, the call was made or the message was sent."""
    attempt: int | None = None
    run_id: str | None = None
    """The other run, for a child, a send or a fork."""
    unread: bool = False
    """A signal or request that the workflow has not taken. Its `seq` can still change."""
    superseded: bool = False
    """Undone by a later `resume`."""


class OpenCall(msgspec.Struct):
    """A step or child that has not ended."""

    kind: str
    name: str
    began: datetime
    run_id: str | None = None


class _File(msgspec.Struct):
    kit_history: int
    run_id: str
    summary: list[str]
    """For people who read the file. Loading ignores it."""
    turns: list[bytes]
    ending: bytes | None = None


class History(list[Checkpoint]):
    """A run's checkpoints in order. `kit.testing.replay` checks code against it."""

    def __init__(self, run_id: str, turns: list[Turn], ending: Ending | None) -> None:
        self.run_id = run_id
        self.turns = turns
        self.ending = ending
        first = turns[0].event if turns else None
        self.workflow = first.workflow if isinstance(first, records.Created) else ""
        self._calls: dict[str, tuple[Issued, int]] = {}
        self._open: dict[str, None] = {}

    @property
    def open_calls(self) -> list[OpenCall]:
        calls = (self._calls[id] for id in self._open)
        return [OpenCall(_KINDS[call.kind], call.name, to_datetime(at), call.target or None) for call, at in calls]

    def to_json(self) -> bytes:
        summary = [f"{it.seq} {it.at.isoformat()} {it.kind} {it.name}".rstrip() for it in self]
        turns = [records.encode(turn) for turn in self.turns]
        file = _File(FORMAT, self.run_id, summary, turns, records.encode(self.ending) if self.ending else None)
        return msgspec.json.format(msgspec.json.encode(file)) + b"\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. The file holds every value that the run has seen."""
        replaces = Path(path).suffix == ".json"  # Anything else that exists could be the database.
        if not replaces and os.path.lexists(path):
            raise UsageError(f"{path} exists and is not a .json file; save the history to another path")
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            file = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=_File)
            if file.kit_history > FORMAT:
                raise UsageError(f"{path} was saved by a newer kit; upgrade kit")
            turns = [records.decode_turn(turn) for turn in file.turns]
            history = cls(file.run_id, turns, records.decode_ending(file.ending) if file.ending else None)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UsageError(f"{path} is not a history from History.save() or `kit export`: {error}") from None
        for _ in history._fill(turns[-1].at if turns else 0, []):
            pass
        return history

    def _fill(self, closed_at: int | None, unread: list[Message]) -> Iterator[None]:
        """Work out the checkpoints, pausing now and then so that the caller can share its loop."""
        standing = {seq for seq, _ in records.standing_turns(self.turns)}
        for seq, turn in enumerate(self.turns):
            self.append(self._checkpoint(Checkpoint(seq, "", "", to_datetime(turn.at)), turn.event))
            self._calls |= {call.id: (call, turn.at) for call in turn.calls if call.kind in _KINDS}
            if seq not in standing:
                self[-1].superseded = True
            else:
                self._open |= {call.id: None for call in turn.calls if call.kind in ("step", "child", "start")}
                if isinstance(turn.event, records.Done):
                    self._open.pop(turn.event.call, None)
            if seq % 200 == 199:
                yield
        if self.ending is not None:
            end = Checkpoint(len(self), self.ending.status.value, self.workflow, to_datetime(closed_at or 0))
            self.append(_ended(end, self.ending))
        for message in unread:
            self.append(
                self._checkpoint(Checkpoint(len(self), "", "", to_datetime(message.sent_at), unread=True), message)
            )
            if len(self) % 200 == 0:
                yield

    def _checkpoint(self, it: Checkpoint, event: records.Event) -> Checkpoint:
        if isinstance(event, records.Done | records.Retrying | records.Fired | records.Linked | records.FailureUndone):
            call, at = self._calls.get(event.call) or (Issued("", "step", "?"), 0)
            it.kind, it.name, it.began, it.run_id = (_KINDS[call.kind], call.name, to_datetime(at), call.target or None)
        if isinstance(event, records.Done | records.Retrying) and event.began:
            it.attempt, it.began = event.attempt, to_datetime(event.began)
        match event:
            case records.Created(workflow, arguments):
                it.kind, it.name, it.value = "created", workflow, {k: plain(v) for k, v in arguments.items()}
            case records.Started():
                it.kind, it.name = "started", self.workflow
            case records.Done(_, ending):
                _ended(it, ending)
            case records.Retrying(_, failure):
                it.kind = "attempt"
                _failed(it, failure)
            case records.Linked():
                it.kind = "child_started"
            case records.FailureUndone(_, ending):
                it.kind = "resumed"
                _failed(it, ending.failure)
            case Message():
                it.kind, it.name = "signal" if event.reply_key is None else "request", event.name
                it.value, it.began = plain(event.value), to_datetime(event.sent_at)
            case records.SetAside(message, reason):
                self._checkpoint(it, message)
                it.kind, it.error = "set_aside", reason
            case records.Cancelled(timed_out):
                it.kind = "timeout" if timed_out else "cancel"
            case records.Resumed(_, failure):
                it.kind = "resumed"
                _failed(it, failure)
            case records.Forked(source):
                it.kind, it.run_id = "forked", source
        return it


def _ended(checkpoint: Checkpoint, ending: Ending) -> Checkpoint:
    if ending.status is Status.COMPLETED:
        checkpoint.value = plain(ending.value)
    else:
        checkpoint.error = ending.status.value
        _failed(checkpoint, ending.failure)
    return checkpoint


def _failed(checkpoint: Checkpoint, failure: Failure | None) -> None:
    if failure is not None:
        checkpoint.error, checkpoint.traceback = failure.summary, failure.traceback
