"""Noticing that a step has changed an object of its workflow's, which replay would leave unchanged.

A step may change a service object that was made outside the workflow. Nothing in an object says who made it, but
replay does: an object from outside is the very same one there, and the workflow's own is made anew.
"""

import asyncio

from ..._model.errors import ChangedSharedObject
from ..._model.values.contents import Contents, TooLarge, identical_parts
from ..._replay.calls import PendingStep
from ..._replay.execution import Execution
from ..._replay.script import Script
from ..._replay.state import Blocked
from ..._store import reads
from ..base.committer import Committer
from .run_machine import RunMachine

_MOST_REMEMBERED = 4096
_LARGE = 1000


class Sharing:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self.outsiders: dict[int, object] = {}
        """By id, what is known not to have been made by a workflow. It is not looked into."""
        self._large_and_own: dict[str, None] = {}
        """The seeds of runs that were replayed for a large object, which turned out to be the workflow's."""

    async def lend(self, run: RunMachine, step: PendingStep) -> "Loan | None":
        """Call this before an attempt. None if the step is given nothing that could be the workflow's."""
        try:
            before = self.contents(step, None if run.row.seed in self._large_and_own else _LARGE)
        except TooLarge:  # A replay may show it to be a service, which spares every step a walk through it.
            await self.replayed(run, step)
            if (before := self.contents(step)).size > _LARGE:
                self._large_and_own[run.row.seed] = None
        return Loan(self, run, step, before) if before else None

    def contents(self, step: PendingStep, most: int | None = None) -> Contents:
        return Contents(step.given.shared, step.definition.package, self.outsiders, most)

    async def replayed(self, run: RunMachine, step: PendingStep) -> Contents | None:
        """What the same call is given after a replay up to now, or None if that fails. Finds outsiders too."""
        execution, length = run.execution, run.execution.length
        # The last turns may be on their way to the database.
        while len(turns := await self._committer.read(reads.turns, run.row.pk)) < length:
            if execution.loop.closed:
                return None
        twin = Execution(execution.run_id, execution.program)
        twin.load(Script(turns[:length]))
        try:
            while not twin.replay():
                await asyncio.sleep(0)
            if not isinstance(call := twin.pending.get(step.issued.id), PendingStep):
                return None
            if len(self.outsiders) + len(self._large_and_own) > _MOST_REMEMBERED:
                self.outsiders, self._large_and_own = {}, {}
            same = identical_parts(step.given.shared, call.given.shared, step.definition.package)
            self.outsiders |= {id(it): it for it in same}
            return self.contents(call)
        except Blocked:
            return None
        finally:
            twin.unload()


class Loan:
    """The objects that one attempt shares with its workflow, and what they held before it."""

    def __init__(self, sharing: Sharing, run: RunMachine, step: PendingStep, before: Contents) -> None:
        self._sharing = sharing
        self._run = run
        self._step = step
        self._before = before

    async def complaint(self) -> ChangedSharedObject | None:
        sharing, step = self._sharing, self._step
        while self._run.execution.in_turn:
            await asyncio.sleep(0)
        after = sharing.contents(step)
        changes = list(after.changes_since(self._before))
        if not changes or (replayed := await sharing.replayed(self._run, step)) is None:
            return None
        for path, key in changes:
            # If replay agrees, the change was made by another task of the workflow.
            if not after.leads_through(path, sharing.outsiders) and not after.agrees(replayed, path, key):
                return ChangedSharedObject(
                    f"step {step.issued.name} changed {after.describe(path, key)}, of an object that the workflow "
                    "made. A finished step does not run again, so a restart would lose the change. Return the new "
                    "value and let the workflow keep it; or, if this is a service, make it outside the workflow."
                )
        return None
