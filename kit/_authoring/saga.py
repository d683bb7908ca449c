"""`kit.Saga`: undoing finished steps when a later one fails."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self

from .._model.errors import CompensationError, UsageError
from .._model.signatures import signature_of
from .._replay.execution import Execution
from .._replay.stopping import BlockTasks
from .._replay.tasks import PatientFuture
from .context import require_workflow
from .steps import has_true_signature
from .workflows import Workflow

P = ParamSpec("P")


class Saga:
    """Runs its compensations, in reverse order, only if its block fails or is cancelled."""

    def __init__(self) -> None:
        self._execution: Execution | None = None
        self._compensations: list[partial[Awaitable[Any]]] = []

    async def __aenter__(self) -> Self:
        self._execution = require_workflow("kit.Saga")
        self._block_tasks = BlockTasks(self._execution.loop)
        return self

    def on_failure(self, step: Callable[P, Awaitable[Any]], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Register `step(*args, **kwargs)`. Do so before the step that it undoes, which may fail halfway."""
        if self._execution is None:
            raise UsageError("on_failure() works only inside `async with kit.Saga() as saga`")
        if isinstance(step, Coroutine):
            step.close()
            raise UsageError("on_failure() takes the step and its arguments apart: on_failure(refund, order)")
        try:  # A wrong argument should not wait for a failure to show.
            if isinstance(step, Workflow) or has_true_signature(step):
                signature_of(step).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"on_failure({getattr(step, '__name__', step)}, ...): {error}") from None
        self._compensations.append(partial(step, *args, **kwargs))

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        execution, self._execution = self._execution, None
        assert execution is not None
        self._block_tasks.close()
        if error is None or not self._compensations or execution.is_unwinding(error):
            return
        began = execution.seq
        execution.blame(error, began)
        # In a task of its own, so that a second cancel waits for the compensations instead of cutting them.
        undoing = execution.loop.create_task(self._compensate(execution))
        finished: PatientFuture[None] = PatientFuture(loop=execution.loop)
        finished.on_cancel = lambda: True
        undoing.add_done_callback(lambda _: finished.settle(None))
        try:
            await finished
        except BaseException as interruption:
            execution.blame(interruption, began)
            if not undoing.done() or undoing.cancelled() or not undoing.result():
                raise
        if problems := undoing.result():
            failure = CompensationError(f"could not undo after {error!r}: {'; '.join(problems)}")
            execution.blame(failure, began)
            raise failure from error

    async def _compensate(self, execution: Execution) -> list[str]:
        # Tasks that are left, as by a failed `gather`, would go on to do what has been undone.
        errors = dict.fromkeys(task.exception() for task in await self._block_tasks.stop() if not task.cancelled())
        problems = [str(error) for error in errors if isinstance(error, CompensationError)]
        while self._compensations:
            compensation = self._compensations.pop()
            try:
                await compensation()
            except (Exception, asyncio.CancelledError) as error:  # The others still have to run.
                if execution.is_unwinding(error):
                    raise
                problems.append(f"{getattr(compensation.func, '__name__', compensation.func)} raised {error!r}")
                execution.report(f"the compensation {problems[-1]}", None)  # Nobody may be left to see it raised.
        return problems
