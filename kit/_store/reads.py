"""Queries that change nothing."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from .._model.errors import Error, RunNotFound
from .._model.records import Created, Ending, Status, Turn, decode_ending, decode_event, decode_turn
from .rows import COLUMNS, InboxItem, RunRow, from_columns
from .seam import Rows, Sql

T = TypeVar("T")
_PAGE = 1000
_LAST = 2**63 - 1
_ID_OF_RUN = "(SELECT id FROM kit_runs WHERE pk = run)"


class Damaged(Error):
    """One run's stored data cannot be read."""


def _decoded(decode: Callable[[bytes], T], body: bytes, what: str) -> T:
    try:
        return decode(body)
    except (msgspec.DecodeError, TypeError, ValueError) as error:
        raise Damaged(f"{what} is damaged ({error}); restore it from a backup, or terminate the run") from None


@contextmanager
def _noting(damaged: list[str] | None) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        if damaged is None:
            raise
        damaged.append(str(damage))


async def run(sql: Sql, run_id: str) -> RunRow:
    return from_columns(await _columns(sql, run_id, COLUMNS))


async def run_and_ending(sql: Sql, run_id: str, damaged: list[str] | None = None) -> tuple[RunRow, Ending | None]:
    *columns, body = await _columns(sql, run_id, f"{COLUMNS}, (SELECT ending FROM kit_endings WHERE run = pk)")
    row, ending = from_columns(columns), None
    if row.closed_at is not None:
        with _noting(damaged):
            ending = _decoded(decode_ending, body, f"the result of run {run_id!r}")
    return row, ending


async def _columns(sql: Sql, run_id: str, columns: str, *parameters: Any) -> Sequence[Any]:
    for found in await sql.fetch(f"SELECT {columns} FROM kit_runs WHERE id = ?", *parameters, run_id):
        return found
    raise RunNotFound(f"there is no run {run_id!r}")


async def turns(sql: Sql, pk: int, first_seq: int = 0, damaged: list[str] | None = None) -> list[Turn]:
    """The journal from `first_seq`. Given a list for it, damage is noted there and ends the journal."""
    found: list[Turn] = []
    with _noting(damaged):
        while page := await sql.fetch(
            "SELECT seq, turn FROM kit_journal WHERE run = ? AND seq >= ? ORDER BY seq LIMIT ?",
            pk, first_seq + len(found), _PAGE,
        ):  # fmt: skip
            _decode_turns(page, first_seq + len(found), found)
            if len(page) < _PAGE:
                break
        if not found and not first_seq:
            raise Damaged("its history is missing; restore it from a backup, or terminate the run")
    return found


async def first_turns(sql: Sql, seeds: dict[int, str]) -> dict[str, Turn]:
    """By seed, given by primary key. Left out are a fork's, which is not its whole history, and damaged ones."""
    found = {}
    for pk, body in await sql.fetch("SELECT run, turn FROM kit_journal WHERE run = ANY(?) AND seq = 0", list(seeds)):
        with suppress(Damaged):
            if isinstance((turn := _decoded(decode_turn, body, "")).event, Created) and turn.event.seed == seeds[pk]:
                found[turn.event.seed] = turn
    return found


def _decode_turns(page: Rows, expected: int, found: list[Turn]) -> None:
    for seq, body in page:
        if seq != expected:
            raise Damaged(f"checkpoint {expected} is missing; restore it from a backup, or terminate the run")
        try:
            found.append(decode_turn(body))
        except Exception:
            _decoded(decode_turn, body, f"checkpoint {seq}")
        expected += 1


async def inbox(
    sql: Sql, pk: int, after: int = 0, up_to: int = _LAST, damaged: list[str] | None = None
) -> list[InboxItem]:
    query = "SELECT seq, at, event FROM kit_inbox WHERE run = ? AND seq > ? AND seq <= ? ORDER BY seq"
    found = []
    with _noting(damaged):
        for seq, at, body in await sql.fetch(query, pk, after, up_to):
            found.append(InboxItem(seq, at, _decoded(decode_event, body, f"inbox item {seq}"), len(body)))
    return found


async def listed(
    sql: Sql, statuses: Sequence[Status], workflow: str | None, parent: str | None, limit: int, after: str | None
) -> list[RunRow]:
    """Newest first. Each query walks one index in order, so the cost does not depend on what is stored."""
    before = _LAST if after is None else (await run(sql, after)).pk
    names = [status.value for status in statuses or Status]
    if parent is not None:
        # The range and the `||` leave the planners no index but the parent's.
        where = """parent >= ? AND (parent, pk) < (?, ?) AND status || '' = ANY(?) AND workflow = coalesce(?, workflow)
            ORDER BY parent DESC, pk DESC"""
        queries: list[tuple[Any, ...]] = [(parent, parent, before, names, workflow)]
    elif workflow is not None:
        where = "workflow = ? AND status = ? AND pk < ? ORDER BY pk DESC"
        queries = [(workflow, name, before) for name in names]
    elif statuses:
        where, queries = "status = ? AND pk < ? ORDER BY pk DESC", [(name, before) for name in names]
    else:
        where, queries = "pk < ? ORDER BY pk DESC", [(before,)]
    query = f"SELECT {COLUMNS} FROM kit_runs WHERE {where} LIMIT ?"
    pages = [columns for given in queries for columns in await sql.fetch(query, *given, limit)]
    return [from_columns(columns) for columns in heapq.nlargest(limit, pages, key=lambda columns: columns[0])]


async def counts(sql: Sql, workflow: str | None, most: int) -> dict[Status, int]:
    """How many runs have each status, counting no further than `most`."""
    narrowed, given = ("", ()) if workflow is None else ("workflow = ? AND ", (workflow,))
    query = f"SELECT count(*) FROM (SELECT 1 FROM kit_runs WHERE {narrowed}status = ? LIMIT ?) AS found"
    return {status: (await sql.fetch(query, *given, status.value, most))[0][0] for status in Status}


async def pending(sql: Sql) -> int:
    return int((await sql.fetch("SELECT count(*) FROM kit_runs WHERE status = 'pending'"))[0][0])


async def queue_loads(sql: Sql, served: list[str]) -> dict[str, tuple[int, int]]:
    """For each queue in use, how many runs are executing and how many wait to leave it."""
    counted = "SELECT queue, count(*) FROM kit_runs WHERE {} GROUP BY queue"
    running, ready, held = [
        {queue: count for queue, count in await sql.fetch(counted.format(condition))}
        for condition in (
            "owner IS NOT NULL AND owner > 0",
            "gate = 2",
            "gate < 3 AND queue_key IS NOT NULL AND gate + 0 = 1",
        )
    ]
    names = {*served, *running, *ready, *held}
    return {name: (running.get(name, 0), ready.get(name, 0) + held.get(name, 0)) for name in names}


async def states(sql: Sql, ids: list[str]) -> Rows:
    return await sql.fetch("SELECT id, seed, version, status, closed_at FROM kit_runs WHERE id = ANY(?)", ids)


async def unanswered(sql: Sql, keys: list[str]) -> Rows:
    """The run's id, the name and the key of each request that has one of these keys and no reply."""
    condition = "replied_at IS NOT NULL AND replied_at = 0 AND key = ANY(?)"
    return await sql.fetch(f"SELECT {_ID_OF_RUN}, name, key FROM kit_keys WHERE {condition}", keys)


async def latest_news(sql: Sql, after: int, most: int) -> Rows:
    """Up to `most` each of the latest closes and replies: the time, the run's id, and a reply's name and key."""
    closes = """SELECT closed_at, id, NULL, NULL FROM kit_runs
        WHERE closed_at IS NOT NULL AND gate IS NULL AND closed_at > ? ORDER BY closed_at DESC LIMIT ?"""
    replies = f"""SELECT replied_at, {_ID_OF_RUN}, name, key FROM kit_keys
        WHERE replied_at IS NOT NULL AND replied_at > ? ORDER BY replied_at DESC LIMIT ?"""
    query = f"SELECT * FROM ({closes}) AS closes UNION ALL SELECT * FROM ({replies}) AS replies"
    return await sql.fetch(query, after, most, after, most)


async def owned(sql: Sql, engine: int) -> Rows:
    query = "SELECT id, version FROM kit_runs WHERE owner IS NOT NULL AND owner = ?"
    return await sql.fetch(query, engine)


async def feed(sql: Sql, run_id: str, name: str, after: int | None) -> tuple[RunRow, Rows]:
    """The run, and the next page of its feed; with no `after`, only the last entry."""
    row = await run(sql, run_id)
    last = row.details.feeds.get(name, 0)
    after = last - 1 if after is None else after
    query = """SELECT seq, attempt, value FROM kit_feeds WHERE run = ? AND name = ? AND seq > ? AND seq <= ?
        ORDER BY seq LIMIT 500"""
    return row, await sql.fetch(query, row.pk, name, after, last) if last > after else []


async def reply(sql: Sql, run_id: str, key: tuple[str, str]) -> tuple[RunRow, bool, Ending | None]:
    """The run, whether it holds the request, and the reply if there is one."""
    request = "FROM kit_keys WHERE run = pk AND name = ? AND key = ?"
    wanted = f"{COLUMNS}, EXISTS (SELECT 1 {request}), (SELECT reply {request})"
    *columns, held, body = await _columns(sql, run_id, wanted, *key, *key)
    return from_columns(columns), bool(held), None if body is None else _decoded(decode_ending, body, "the reply")
