"""`crash_everywhere`: one scenario, with a crash just before and just after each of its commits."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._authoring.step_scope import step_scope
from .._authoring.steps import Step
from .._model.errors import UsageError
from .._store.seam import Database, Unavailable, Work
from ._sandbox import Sandbox

T = TypeVar("T")
_LONGEST_HOLD = 1.0
"""In seconds. A step that takes longer may be waiting for the scenario."""


@dataclass(frozen=True)
class CrashReport(Generic[T]):
    result: T
    """What the scenario returned, every time."""
    points: int
    """How many crashes took place."""
    repeated: set[str]
    """The steps that ran twice, having been in flight at a crash. They need their idempotency key."""


class _CrashingSandbox(Sandbox):
    def __init__(self, point: str | None, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.commits = 0
        self.attempts: Counter[tuple[str, str, int]] = Counter()
        self.armed = self.crashed = False
        self._point = point
        self._environment.instrument = self._instrument
        self._environment.on_attempt = self._count_attempt
        self._environment.holds_turns = self._awaits_steps
        self._last_attempt_began = 0.0

    def _awaits_steps(self) -> bool:
        """Steps that run side by side report together, so that their speed does not change the commits."""
        return any(self._busy_steps()) and time.monotonic() - self._last_attempt_began < _LONGEST_HOLD

    def _count_attempt(self, step: Step) -> None:
        self._last_attempt_began = time.monotonic()
        if scope := step_scope.get():
            self.attempts[step.name, scope.idempotency_key, scope.number] += 1

    def _crash_now(self) -> None:
        self.crashed = True
        self._environment.controls.crash(restart=True)

    def _instrument(self, database: Database) -> Database:
        transact = database.transact

        async def crashing(work: Work[T]) -> T:
            if not self.armed:
                return await transact(work)
            self.commits += 1
            if self._point == f"before {self.commits}":
                self._crash_now()
                raise Unavailable  # The scenario's own writes are tried again, as a client's would be.
            result = await transact(work)
            if self._point == f"after {self.commits}":
                self._crash_now()
            return result

        database.transact = crashing  # type: ignore[method-assign]
        return database


async def crash_everywhere(
    scenario: Callable[[Sandbox], Awaitable[T]],
    workflows: Iterable[object] = (),
    *,
    only: str | None = None,
    **options: Any,
) -> CrashReport[T]:
    """Run `scenario(box)` cleanly, then once for each crash point, and check that it returns the same.

    Each run has a fresh `Sandbox(workflows, **options)`. `only="after 7"` tries just that point.
    """
    if options.get("database") is not None:
        raise UsageError("crash_everywhere() needs an empty database for each try, so it makes its own; drop database=")
    workflows = list(workflows)

    async def play(point: str | None) -> tuple[T, _CrashingSandbox]:
        async with _CrashingSandbox(point, workflows, **options) as box:
            box.armed = True
            try:
                return await scenario(box), box
            finally:
                box.armed = False

    expected, clean = await play(None)
    points = [f"{side} {commit}" for commit in range(1, clean.commits + 1) for side in ("before", "after")]
    if only is not None and only not in points:
        raise UsageError(f"only= takes 'before N' or 'after N', with N from 1 to {clean.commits}, not {only!r}")
    repeated: set[str] = set()
    crashes = 0
    for point in points if only is None else [only]:
        side, commit = point.split()
        where = f"with a crash just {side} commit {commit} of {clean.commits}"
        rerun = f"To try only that one, pass only={point!r}."
        try:
            result, box = await play(point)
        except Exception as error:
            raise AssertionError(f"{where}, the scenario raised {error!r}. {rerun}") from error
        if result != expected and repr(result) != repr(expected):
            raise AssertionError(f"{where}, the scenario returned {result!r} instead of {expected!r}. {rerun}")
        crashes += box.crashed
        repeated |= {name for (name, _, _), count in box.attempts.items() if count > 1}
    return CrashReport(expected, crashes, repeated)
