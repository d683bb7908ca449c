"""What a run in memory asks its worker to do. The worker does them in the order in which they were asked."""

from typing import TypeAlias

import msgspec

from ..._model.incidents import Incident
from ..._replay.calls import PendingStep
from ..._store.turns import Advance


class Load(msgspec.Struct, gc=False):
    """Read the journal from `first_turn` if that is given, and the inbox between the two seqs. Answer `loaded`."""

    first_turn: int | None
    inbox_after: int
    inbox_up_to: int
    as_of: int
    """When that was the whole inbox."""


class Commit(msgspec.Struct, gc=False):
    """Answer `committed`."""

    advance: Advance


class Queue(msgspec.Struct, gc=False):
    """Get the step the slots that it needs. Answer `granted`."""

    step: PendingStep


class Start(msgspec.Struct, gc=False):
    """Begin an attempt of a step that has its slots. Answer `outcome`."""

    step: PendingStep


class Stop(msgspec.Struct, gc=False):
    """Ask a running attempt to stop. Its `outcome` still comes."""

    step: PendingStep


class Discard(msgspec.Struct, gc=False):
    """Take the step out of line, or stop its attempt and discard the outcome."""

    step: PendingStep


class SetAlarm(msgspec.Struct, gc=False):
    """Replace the run's alarm. Answer `alarm`."""

    at: int | None


class Log(msgspec.Struct, gc=False):
    news: str
    incident: Incident | None = None


class AwaitTrial(msgspec.Struct, gc=False):
    """Answer `tried` once no other suspect is on trial."""


class Own(msgspec.Struct, gc=False):
    """Count the run against the engine's room."""


class Keep(msgspec.Struct, gc=False):
    """The run is parked. Keep it in memory for a while."""


class Drop(msgspec.Struct, gc=False):
    """Forget the run."""


Order: TypeAlias = Load | Commit | Queue | Start | Stop | Discard | SetAlarm | Log | AwaitTrial | Own | Keep | Drop
