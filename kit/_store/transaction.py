"""A unit of work: rows are locked and read once, changed in memory, and written together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec

from .._model.errors import RunNotFound
from .._model.incidents import Incident
from .._model.records import Ending, Event, Message, Turn, encode
from .room import Claimant, Room
from .rows import COLUMNS, InboxItem, RunRow, from_columns, to_columns
from .schema import INBOX, JOURNAL, RUNS
from .seam import Bulk, Rows, Sql

_SAVE_RUN = RUNS.upsert("workflow", "queue", *list(RUNS.columns)[list(RUNS.columns).index("status") :])
_LOCK_ONE = f"SELECT {COLUMNS} FROM kit_runs WHERE id = ? FOR UPDATE"
_LOCK_MANY = f"SELECT {COLUMNS} FROM kit_runs WHERE id = ANY(?) ORDER BY id FOR UPDATE"
_MOST_REMEMBERED = 8192
_ADD_TO_INBOX = INBOX.upsert()
APPEND_TURN = JOURNAL.insert()


class Changes(msgspec.Struct):
    """What a transaction did, so that its own engine need not read it back."""

    now: int
    rows: dict[str, RunRow] = {}
    deleted: list[str] = []
    posted: dict[int, list[InboxItem]] = {}
    first_turns: dict[str, Turn] = {}
    """The first turn of each new history, by its seed."""
    endings: dict[str, Ending] = {}
    incidents: dict[str, Incident] = {}
    """The exceptions behind those endings, where this process has them."""
    replies: dict[tuple[str, str, str], Ending] = {}
    """By the run's id, and the name and the key under which the request is stored."""
    blocked: list[RunRow] = []
    schedule_due: int | None = None
    replaced: list[tuple[str, list[Turn]]] = []
    """With `keeps_replaced`, the histories that gave way to fresh ones, for the sandbox to replay."""


class Transaction:
    def __init__(self, sql: Sql, now: int, room: Room | None = None) -> None:
        self.sql = sql
        self._room = room
        self.now = now
        self.keeps_replaced = False
        self.changes = Changes(now)
        self.moved_lines: dict[tuple[str, str], None] = {}
        """The queues and keys whose next run may now be ready."""
        self._known: dict[str, RunRow | None] = {}
        memo = sql.memo()
        self.registered: set[int] = memo.setdefault("engines", set())
        """The engines that are known to be in `kit_engines`."""
        self._remembered: dict[str, RunRow] = memo.setdefault("runs", {})
        """Rows as earlier transactions left them, which spares a busy run a query for each step."""
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.clear()
        self._unsaved: dict[int, RunRow] = {}
        self._writes: dict[Bulk, list[Sequence[Any]]] = defaultdict(list)
        self._pks: Iterator[int] = iter(())

    @cached_property
    def claimant(self) -> Claimant | None:
        return None if self._room is None else Claimant(self._room)

    async def prefetch(self, ids: Iterable[str]) -> None:
        """Lock these runs in one query, and in one order so that engines seldom deadlock."""
        known, remembered = self._known, self._remembered
        if wanted := [id for id in ids if id not in remembered and id not in known]:
            known |= dict.fromkeys(wanted)
            query, given = (_LOCK_ONE, wanted[0]) if len(wanted) == 1 else (_LOCK_MANY, wanted)
            for columns in await self.sql.fetch(query, given):
                remembered[columns[1]] = from_columns(columns)
                del known[columns[1]]

    async def find(self, id: str) -> RunRow | None:
        """The transaction's own copy, to change."""
        if id not in self._known:
            if id not in self._remembered:
                await self.prefetch([id])
            if id not in self._known:
                self._known[id] = self._remembered[id].copy()
        return self._known[id]

    def peek(self, id: str) -> RunRow | None:
        """A run that has been fetched, only to look at."""
        return self._known[id] if id in self._known else self._remembered.get(id)

    async def get(self, id: str) -> RunRow:
        if (row := await self.find(id)) is None:
            raise RunNotFound(f"there is no run {id!r}")
        return row

    async def select(self, condition: str, *parameters: Any) -> list[RunRow]:
        """The runs that meet `condition`, which must end by locking them."""
        rows = []
        for columns in await self.fetch(f"SELECT {COLUMNS} FROM kit_runs WHERE {condition}", *parameters):
            row = self._known[columns[1]] = self._known.get(columns[1]) or from_columns(columns)
            rows.append(row)
        return rows

    async def fetch(self, query: str, *parameters: Any) -> Rows:
        await self.flush()
        return await self.sql.fetch(query, *parameters)

    async def unused_pk(self) -> int:
        if (pk := next(self._pks, None)) is None:
            self._pks = await self.sql.unused_pks(max(1, list(self._known.values()).count(None)))
            pk = next(self._pks)
        return pk

    def save(self, row: RunRow) -> None:
        if row.pk not in self._unsaved:
            row.version += 1
            self._unsaved[row.pk] = self._known[row.id] = self.changes.rows[row.id] = row

    def forget(self, row: RunRow) -> None:
        self._known[row.id] = None
        self._remembered.pop(row.id, None)
        self.changes.rows.pop(row.id, None)
        self.changes.endings.pop(row.id, None)
        self.changes.posted.pop(row.pk, None)
        self.changes.deleted.append(row.id)

    def write(self, bulk: Bulk, *values: Any) -> None:
        self._writes[bulk].append(values)

    def put_in_inbox(self, row: RunRow, item: InboxItem) -> None:
        name = item.event.name if type(item.event) is Message else None
        row.details.unread += name is not None
        body = encode(item.event)
        item.size = len(body)
        row.details.inbox_size += item.size
        self.write(_ADD_TO_INBOX, row.pk, item.seq, item.at, name, body)
        self.changes.posted.setdefault(row.pk, []).append(item)
        self.save(row)

    def post(self, row: RunRow, event: Event) -> None:
        """Add to the run's inbox, and wake it if it waits."""
        row.inbox_seq += 1
        if type(event) is Message:
            event = msgspec.structs.replace(event, number=row.inbox_seq, sent_at=self.now)
        self.put_in_inbox(row, InboxItem(row.inbox_seq, self.now, event))
        if row.details.begun and row.details.admitted and row.closed_at is None:
            self.wake(row, self.now)

    def wake(self, row: RunRow, at: int) -> None:
        if row.owner is None and not row.halted:
            row.wake_at = at if row.wake_at is None else min(row.wake_at, at)
            self.save(row)

    async def flush(self) -> None:
        if self._unsaved:
            self._writes[_SAVE_RUN] = [to_columns(row) for row in self._unsaved.values()]
            for row in self._unsaved.values():
                if row.closed_at is None:
                    self._remembered[row.id] = row
                else:
                    self._remembered.pop(row.id, None)
            self._unsaved.clear()
            self.sql.announce()
        if self._writes:
            writes, self._writes = self._writes, defaultdict(list)
            await self.sql.write(writes)
