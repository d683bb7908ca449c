"""Laying out a stretch of a run's history as bars along one time axis."""

import itertools
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from .._engine.client.history import Checkpoint, OpenCall
from .._engine.client.info import RunReport
from .._model.records import Status
from .._operator.operations import MESSAGES, is_error, waiting_for

_WORK = ("step", "attempt")
_FOLDED_SHARE = 0.16
"""How wide a folded stretch is drawn, as a share of all the time spent in steps."""


class Bar(msgspec.Struct):
    """One row. `left` and `width` are percentages of the axis."""

    kind: str
    name: str
    began: datetime
    ended: datetime
    checkpoint: Checkpoint | None = None
    """None for something unfinished."""
    run_id: str | None = None
    left: float = 0
    width: float = 0

    @property
    def length(self) -> timedelta:
        return self.ended - self.began

    @property
    def is_wait(self) -> bool:
        return self.kind in (*MESSAGES, "started", "waiting")

    @property
    def errored(self) -> bool:
        return self.checkpoint is not None and is_error(self.checkpoint)


class Fold(NamedTuple):
    """A long stretch outside every finished step. To scale, a day's wait would leave no room for the steps."""

    left: float
    width: float
    length: timedelta


class Waterfall(NamedTuple):
    bars: list[Bar]
    folds: list[Fold]


def waterfall(
    checkpoints: Sequence[Checkpoint], unfinished: Sequence[OpenCall] | None, info: RunReport, now: datetime
) -> Waterfall:
    """`unfinished` is None for a stretch that does not reach the present."""
    bars: list[Bar] = []
    idle_since = checkpoints[0].at if checkpoints else info.created_at
    for it in checkpoints:
        # A run has waited for a message, or for its turn, since whatever it did last.
        waited = (it.kind in MESSAGES and not it.unread) or it.kind == "started"
        began = idle_since if waited else it.began or it.at
        bars.append(Bar(it.kind, it.name, min(began, it.at), it.at, it, it.run_id))
        idle_since = idle_since if it.unread else it.at
    until = info.closed_at or now
    bars += [Bar(it.kind, it.name, min(it.began, until), until, run_id=it.run_id) for it in unfinished or ()]
    if unfinished is not None and not unfinished and info.status is Status.WAITING and info.waiting_on:
        bars.append(Bar("waiting", waiting_for(info, now), min(idle_since, until), until))
    return Waterfall(bars, _place(bars))


def _place(bars: list[Bar]) -> list[Fold]:
    working = dict.fromkeys(sorted({at for bar in bars for at in (bar.began, bar.ended)}), 0)
    for bar in bars:
        if bar.kind in _WORK and bar.checkpoint is not None:
            working[bar.began] += 1
            working[bar.ended] -= 1
    lengths = [later - earlier for earlier, later in itertools.pairwise(working)]
    stretches = list(zip(lengths, itertools.accumulate(working.values()), strict=False))
    busy = sum((length for length, steps in stretches if steps), timedelta())
    drawn = [busy * _FOLDED_SHARE if busy and not steps and length > busy else length for length, steps in stretches]
    whole = sum(drawn, timedelta()) or timedelta(seconds=1)
    edges = [100 * (edge / whole) for edge in itertools.accumulate(drawn, initial=timedelta())]
    place = dict(zip(working, edges, strict=False))
    for bar in bars:
        bar.left, bar.width = place[bar.began], place[bar.ended] - place[bar.began]
    return [
        Fold(left, right - left, length)
        for (left, right), length, shown in zip(itertools.pairwise(edges), lengths, drawn, strict=True)
        if shown != length
    ]
