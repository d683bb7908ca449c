"""A run's row: what is indexed as columns, and the rest of its state as one record."""

from collections.abc import Sequence
from typing import Any, Final, TypeAlias

import msgspec

from .._model.records import HALTED, ClosePolicy, Event, Record, Status, encode
from .._model.waits import Waits
from .schema import RUNS

Lane: TypeAlias = tuple[str, str]
"""The runs of one queue and workflow, by those two names."""
COLUMNS = ", ".join(RUNS.columns)
SUSPECT_AFTER = 2
"""After this many crashes with no checkpoint between them, a run is tried apart from other suspects."""


class Gate:
    """Where a run stands on its way out of its queue."""

    HELD: Final = 1
    """Behind another run of its `queue_key`."""
    READY: Final = 2
    """In line for an engine. A run that an engine had no room for comes back here, though it has been admitted."""
    SLOT: Final = 3
    """Out of the queue, and counted against its key's limit."""
    KEPT: Final = 4
    """Closed and due for deletion, but kept for its open parent."""


class Awaiter(Record):
    """A call in another run that waits for this run's ending."""

    run_id: str
    seed: str
    call: str


class Details(Record):
    """Copies are shallow, so replace a dict here instead of changing it."""

    fingerprint: bytes = b""
    original_workflow: str = ""
    admitted: bool = False
    """It has left its queue."""
    begun: bool = False
    """Code may have run for the current history."""
    started_at: int | None = None
    waits_as_text: str | None = None
    """What format 1 stored in place of `waits`."""
    error: str | None = None
    unread: int = 0
    awaiters: tuple[Awaiter, ...] = ()
    """The first calls that wait for its ending. `more_awaiters` counts the rest, which are in `kit_awaiters`."""
    parent_pk: int | None = None
    policy: ClosePolicy = "terminate"
    open_children: int = 0
    cancelling: bool = False
    not_before: int = 0
    timeout: int | None = None
    feeds: dict[str, int] = {}
    """The last seq of each feed."""
    trace: dict[str, str] = {}
    slots: tuple[tuple[str, str], ...] = ()
    """The queues and keys whose slots its ancestors hold."""
    earlier_turns: int = 0
    """The number of turns in its earlier histories."""
    attempt: int = 1
    first_attempt_at: int | None = None
    failed_at: int = 0
    sealed_by: str | None = None
    """The effect of its failure that rules out resuming it."""
    halted_at: int | None = None
    suspended: int = 0
    """How long it has been blocked, failed or stalled, which does not count towards its timeout."""
    blocked_by_code: bool = False
    crashes: int = 0
    on_trial: bool = False
    schedule: str | None = None
    queue_named: bool = True
    deadline: int | None = None
    """The end of its timeout, carried over from the history that this one continues."""
    told: Awaiter | None = None
    """The first call that was told of its failure. Only the resuming of that call's run can resume it."""
    waited: int = 0
    """How long its `retry` policy has made it wait in all, and then before this attempt."""
    last_wait: int = 0
    waits: Waits = ()
    stalled_at: int | None = None
    """Since when it has had work to do, and no room in its engine to do any."""
    history_size: int = 0
    """In bytes, and a little behind while it executes. Format 1 did not store it, and so has 0."""
    inbox_size: int = 0
    more_awaiters: int = 0
    live_awaiters: int = 0
    """How many of its awaiters still listened when that was last checked."""
    replies_swept_at: int = 0
    keeps_children: bool = False
    """Some of its children are `Gate.KEPT`."""


class RunRow(msgspec.Struct, gc=False):
    """`seed` names the current history. `epoch` rises with each claim, and fences out earlier owners.

    `wake_at` is set only while the run is unowned and free to run. `version` rises with every change.
    """

    pk: int
    id: str
    workflow: str
    queue: str
    queue_key: str | None
    priority: int
    parent: str | None
    created_at: int
    status: Status
    seed: str
    version: int = 0
    owner: int | None = None
    epoch: int = 0
    wake_at: int | None = None
    gate: int | None = None
    queued_at: int | None = None
    inbox_seq: int = 0
    closed_at: int | None = None
    details: Details = msgspec.field(default_factory=Details)

    @property
    def halted(self) -> bool:
        return self.status in HALTED

    @property
    def awaits_trial(self) -> bool:
        return self.details.crashes >= SUSPECT_AFTER and not self.details.on_trial

    @property
    def size(self) -> int:
        """About how many bytes an engine reads to load it."""
        return self.details.history_size + self.details.inbox_size

    @property
    def lane(self) -> Lane:
        return self.queue, self.workflow

    @property
    def damaged(self) -> bool:
        return not self.details.original_workflow

    def copy(self) -> "RunRow":
        row = self.__copy__()  # type: ignore[attr-defined]
        row.details = self.details.__copy__()  # type: ignore[attr-defined]
        return row  # type: ignore[no-any-return]


class InboxItem(Record):
    """An item in a run's inbox."""

    seq: int
    at: int
    event: Event
    size: int = 0


_decode_details = msgspec.msgpack.Decoder(Details).decode
_STATUS_TEXTS = {status: status.value for status in Status}
_STATUSES = {status.value: status for status in Status}


def from_columns(columns: Sequence[Any]) -> RunRow:
    row = RunRow(*columns)
    try:
        row.status = _STATUSES[row.status]
        row.details = _decode_details(columns[-1])
    except (KeyError, TypeError, ValueError, msgspec.DecodeError):
        row.status = Status.BLOCKED if row.closed_at is None else _STATUSES.get(row.status, Status.FAILED)
        row.details = Details(admitted=True, begun=True, error="its row in kit_runs is damaged")
    return row


def to_columns(row: RunRow) -> list[Any]:
    columns = list(msgspec.structs.astuple(row))
    columns[8], columns[-1] = _STATUS_TEXTS[row.status], encode(row.details)
    return columns
