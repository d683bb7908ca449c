"""Noticing that a step has changed an object of its workflow's, which replay would leave unchanged.

A step may change a service object that was made outside the workflow. Nothing in an object says who made it, but
replay does: an object from outside is the very same one there, and the workflow's own is made anew.
"""

import asyncio
from collections.abc import Awaitable, Callable

from ..._model.errors import ChangedSharedObject
from ..._model.records import Turn
from ..._model.values.contents import Contents
from ..._replay.calls import PendingStep
from ..._replay.divergence import Blocked
from ..._replay.execution import Execution
from ..._replay.script import Script

_MOST_REMEMBERED = 4096
_LARGE = 1000


class SharedObjects:
    """One run's view. `outsiders`, which the whole engine shares, holds by id what was not made by a workflow."""

    def __init__(
        self, execution: Execution, journal: Callable[[], Awaitable[list[Turn]]], outsiders: dict[int, object]
    ) -> None:
        self._execution = execution
        self._journal = journal
        self._outsiders = outsiders
        self._has_replayed = False

    def contents(self, step: PendingStep) -> Contents:
        package = str(step.definition.identity[0]).partition(".")[0]
        return Contents(step.given.shared, package, self._outsiders)

    async def complaint(self, step: PendingStep, before: Contents) -> ChangedSharedObject | None:
        """Call this when an attempt has ended, with the `contents` from before it."""
        while self._execution.in_turn:
            await asyncio.sleep(0)
        after, length = self.contents(step), self._execution.length
        changes = list(after.changes_since(before))
        # One replay may show that a large object is an outsider, which spares each later step a walk through it.
        if not changes and (after.size < _LARGE or self._has_replayed):
            return None
        if (replayed := await self._replayed(step, length)) is None:
            return None
        same = {id(it.holder) for it in replayed.values()} | self._outsiders.keys()
        if len(self._outsiders) > _MOST_REMEMBERED:
            self._outsiders.clear()
        outside = [it.holder for it in after.values() if id(it.holder) in same]
        self._outsiders |= {id(it): it for it in outside[: _MOST_REMEMBERED // 4]}  # The nearest come first.
        for path, key in changes:
            # If replay agrees, the change was made by another task of the workflow.
            if id(after[path].holder) not in same and not after.agrees(replayed, path, key):
                return ChangedSharedObject(
                    f"step {step.issued.name} changed {after.describe(path, key)}, of an object that the workflow "
                    "made. A finished step does not run again, so a restart would lose the change. Return the new "
                    "value and let the workflow keep it; or, if this is a service, make it outside the workflow."
                )
        return None

    async def _replayed(self, step: PendingStep, length: int) -> Contents | None:
        """The contents of the same call's objects after a replay of `length` turns. None if that fails."""
        self._has_replayed = True
        while len(turns := await self._journal()) < length:  # The last turns may be on their way to the database.
            if self._execution.loop.closed:
                return None
        twin = Execution(self._execution.run_id, self._execution.program)
        twin.load(Script(turns[:length]))
        try:
            while not twin.replay():
                await asyncio.sleep(0)
            call = twin.pending.get(step.issued.id)
            return self.contents(call) if isinstance(call, PendingStep) else None
        except Blocked:
            return None
        finally:
            twin.unload()
