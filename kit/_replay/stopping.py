"""Stopping the tasks that a workflow, or a block in it, has left running."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

from . import hooks
from .loop import Loop
from .tasks import Task


class _Round:
    """Cancels each of some tasks once.

    A task is cancelled only when those above it have ended. Until then it may be part of their clean-up, as a
    saga's compensations are, or about to get its one cancel from them. One that is cleaning up after a cancel
    is spared too, until it carries on, as it does after a timeout.
    """

    def __init__(self, tasks: Iterable[Task[Any]] = (), spare_all: bool = False) -> None:
        self._unfinished = list(tasks)
        self._members = set(self._unfinished)
        self._to_consider = [] if spare_all else self._unfinished.copy()

    def is_over(self) -> bool:
        while self._unfinished and self._unfinished[-1].done():
            self._unfinished.pop()
        return not self._unfinished

    def cancel_due(self) -> bool:
        """Call this when the loop is idle. Returns whether it gave the loop more to do."""
        running, self._to_consider = [task for task in self._to_consider if not task.done()], []
        due = []
        for task in running:
            obstacle: asyncio.Future[Any] | None = next((it for it in task.elders() if it in self._members), None)
            if obstacle is None and task.is_cleaning_up():
                obstacle = hooks.awaited_by(task)
            if obstacle is None:
                due.append(task)
            else:
                obstacle.add_done_callback(partial(self._reconsider, task))
        for task in due:
            task.cancel()
        return bool(due)

    def _reconsider(self, task: Task[Any], _: object) -> None:
        self._to_consider.append(task)


class Leftovers:
    """The tasks and generators that are still there when the workflow has ended."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._round = _Round()

    def cancel(self) -> bool:
        """Cancel those whose time has come. Returns whether that gave the loop more to do."""
        if self._round.is_over():
            closing = not self._loop.tasks and self._loop.close_generators()
            self._round = _Round(self._loop.tasks, spare_all=closing)
            if closing:
                return True
        return self._round.cancel_due()


class BlockTasks:
    """The live tasks that descend from those that the current task starts between now and `close`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        opener = hooks.current_task(loop)
        assert isinstance(opener, Task)
        self._opener = opener
        self._tasks: dict[Task[Any], None] = {}
        self._opener.blocks += (self._tasks,)
        self._round = _Round()

    def close(self) -> None:
        self._opener.blocks = tuple(it for it in self._opener.blocks if it is not self._tasks)
        if hooks.current_task(self._loop) is not self._opener:
            self._tasks = {}  # The block is an async generator's, and the opener has gone on to other things.

    def stop(self) -> asyncio.Future[list[Task[Any]]]:
        """Cancel them. The future gives those that have ended, once no more will."""
        stopped: asyncio.Future[list[Task[Any]]] = asyncio.Future(loop=self._loop)
        tasks = list(self._tasks)

        def proceed() -> bool:
            if self._round.is_over():
                self._round = _Round(filter(self._is_ours_to_cancel, self._tasks))
            if not self._round.is_over():
                return self._round.cancel_due()
            self._loop.when_idle.remove(proceed)
            if not stopped.done():
                stopped.set_result([task for task in tasks if task.done()])
            return True

        self._loop.when_idle.append(proceed)
        return stopped

    def _is_ours_to_cancel(self, task: Task[Any]) -> bool:
        """With no elder here, a task's anyio group was opened outside the block, and would be cancelled whole."""
        return self._tasks.keys().isdisjoint(task.elders()) and not hooks.is_in_anyio_group(task)
