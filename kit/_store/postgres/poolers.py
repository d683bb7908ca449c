"""Telling whether a connection has a session of the server to itself.

Behind a pooler in transaction or statement mode it does not. An engine's lock and its schema would then stay
with sessions that other clients go on to use, and engines would take each other for dead.
"""

from collections.abc import Awaitable, Callable
from typing import Any

_ROUNDS = 4


async def keeps_its_session(connection: Any, connect: Callable[[], Awaitable[Any]], timeout: float | None) -> bool:
    """Whether it stays with one session, which a second connection never gets.

    A pooler that hands out the session used last gives both the same. One that goes round gives each several.
    """
    if await _session_of(connection, timeout) == connection.get_server_pid():
        return True  # No pooler, since one makes up the process id that it tells a new client.
    other = await connect()
    try:
        sessions: dict[Any, set[int]] = {connection: set(), other: set()}
        for client in sessions:  # Some poolers keep a session only for a client that has set something.
            await client.execute("SET kit.probe = on", timeout=timeout)
        for client in (connection, connection, other, other) * _ROUNDS:
            sessions[client].add(await _session_of(client, timeout))
    finally:
        other.terminate()
    return len(sessions[connection]) == len(sessions[other]) == 1 and sessions[connection] != sessions[other]


async def _session_of(connection: Any, timeout: float | None) -> int:
    # With no name, the statement leaves nothing behind in a session that may be shared.
    statement = await connection.prepare("SELECT pg_backend_pid()", name="", timeout=timeout)
    return int(await statement.fetchval(timeout=timeout))
