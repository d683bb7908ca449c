"""Deleting closed runs once they are old enough."""

from functools import partial

from .._model.times import SECOND
from .._store import pruning
from .._store.transaction import Changes
from .base.committer import Committer, Job
from .base.environment import Alarm, Environment

_LONGEST_DELAY = 60 * SECOND


class Retention:
    """Sweeps when the oldest closed run expires, a little late so that a sweep has several to delete."""

    def __init__(self, keep_for: int, committer: Committer, environment: Environment) -> None:
        self._keep_for = keep_for
        self._committer = committer
        self._environment = environment
        self._alarm: Alarm | None = None
        self._sweeping = False
        self._sweep()

    def notice_close(self, closed_at: int) -> None:
        if self._alarm is None and not self._sweeping:
            due = closed_at + self._keep_for + min(self._keep_for // 100, _LONGEST_DELAY)
            self._alarm = self._environment.call_at(due, self._sweep)

    def _sweep(self) -> None:
        self._alarm, self._sweeping = None, True
        work = partial(pruning.prune, closed_by=self._environment.now() - self._keep_for)
        self._committer.submit(Job(work, done=self._swept))

    def _swept(self, pruned: pruning.Pruned, _: Changes) -> None:
        self._sweeping = False
        if pruned.more:
            self._sweep()
        elif pruned.next_close is not None:
            self.notice_close(pruned.next_close)
