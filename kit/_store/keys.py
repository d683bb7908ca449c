"""The idempotency keys of signals and requests, and the replies that are stored under them.

`replied_at` is NULL for a signal, and 0 for a request that has no reply yet. An `unkeyed` request has a key that
only its asker knows, so its row is of no use once the asker has stopped waiting.
"""

from typing import NamedTuple

from .._model.effects import KeyedMessage, Reply
from .._model.records import Message, encode
from .._model.times import SECOND
from .rows import RunRow
from .schema import KEYS
from .transaction import Transaction

_UNCLAIMED_REPLY_LIFE = 3600 * SECOND
_ADD = KEYS.upsert()
_DELETE = KEYS.delete()
_REPLY = """UPDATE kit_keys SET reply = ?, replied_at = ? WHERE run = ? AND name = ? AND key = ? AND reply IS NULL
    RETURNING unkeyed"""


class Key(NamedTuple):
    """Names a signal or a request within its run."""

    space: str
    key: str

    @classmethod
    def of(cls, name: str, key: str, is_request: bool = True) -> "Key":
        return cls(f"{'request' if is_request else 'signal'} {name}", key)


async def is_repeated(tx: Transaction, row: RunRow, keyed: KeyedMessage) -> bool:
    if keyed.key is None:
        return False
    query = "SELECT 1 FROM kit_keys WHERE run = ? AND name = ? AND key = ?"
    return bool(await tx.fetch(query, row.pk, *_key_of(keyed.message, keyed.key)))


def add(tx: Transaction, row: RunRow, keyed: KeyedMessage) -> None:
    message = keyed.message
    if message.reply_key is not None:
        tx.write(_ADD, row.pk, *_key_of(message, message.reply_key), None, 0, int(keyed.key is None))
    elif keyed.key is not None:
        tx.write(_ADD, row.pk, *_key_of(message, keyed.key), None, None, None)


def _key_of(message: Message, key: str) -> Key:
    return Key.of(message.name, key, is_request=message.reply_key is not None)


async def store_reply(tx: Transaction, row: RunRow, reply: Reply) -> None:
    """Does nothing if the request already has a reply, or if its asker has discarded it."""
    key = Key.of(reply.name, reply.key)
    for (unkeyed,) in await tx.fetch(_REPLY, encode(reply.ending), max(tx.now, 1), row.pk, *key):
        tx.changes.replies[row.id, key.space, key.key] = reply.ending
        if unkeyed and tx.now - row.details.replies_swept_at >= _UNCLAIMED_REPLY_LIFE:
            await _sweep_unclaimed(tx, row)
    tx.save(row)


async def _sweep_unclaimed(tx: Transaction, row: RunRow) -> None:
    """Delete the replies that askers left behind when they crashed or closed."""
    # The `+ 0` keeps the planners from the index of every run's replies.
    query = "DELETE FROM kit_keys WHERE run = ? AND unkeyed = 1 AND replied_at + 0 BETWEEN 1 AND ?"
    await tx.fetch(query, row.pk, tx.now - _UNCLAIMED_REPLY_LIFE)
    row.details.replies_swept_at = tx.now


async def discard(tx: Transaction, pk: int, key: Key) -> None:
    """Delete an unkeyed request's row, with its reply if it has one. The run still gets the request."""
    tx.write(_DELETE, pk, *key)
