"""What a run in memory asks its worker to do. The worker does them in the order in which they were asked."""

from typing import TypeAlias

import msgspec

from ..._model.incidents import Incident
from ..._replay.calls import PendingStep
from ..._store.turns import Advance


class Load(msgspec.Struct):
    """Read the journal from `first_turn` if that is given, and the inbox between the two seqs. Answer `loaded`."""

    first_turn: int | None
    inbox_after: int
    inbox_up_to: int
    as_of: int
    """When that was the whole inbox."""


class Commit(msgspec.Struct):
    """Answer `committed`."""

    advance: Advance


class Queue(msgspec.Struct):
    """Get the step the slots that it needs. Answer `granted`."""

    step: PendingStep


class Start(msgspec.Struct):
    """Begin an attempt of a step that has its slots. Answer `outcome`."""

    step: PendingStep


class Stop(msgspec.Struct):
    """Ask a running attempt to stop. Its `outcome` still comes."""

    step: PendingStep


class Abandon(msgspec.Struct):
    """Take the step out of line, or stop its attempt and discard the outcome."""

    step: PendingStep


class SetAlarm(msgspec.Struct):
    """Replace the run's alarm. Answer `alarm`."""

    at: int | None


class Log(msgspec.Struct):
    news: str
    incident: Incident | None = None


class AwaitTrial(msgspec.Struct):
    """Answer `tried` once no other suspect is on trial."""


class Own(msgspec.Struct):
    """Count the run against the engine's room."""


class Keep(msgspec.Struct):
    """The run is parked. Keep it in memory for a while."""


class Drop(msgspec.Struct):
    """Forget the run."""


Order: TypeAlias = Load | Commit | Queue | Start | Stop | Abandon | SetAlarm | Log | AwaitTrial | Own | Keep | Drop
