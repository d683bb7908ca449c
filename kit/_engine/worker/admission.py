"""How much work an engine takes: no more than it can execute, and no more than fits in memory.

What a run's steps need shows only once it has been claimed. If they then get no slots for a moment, its lane is
*crowded*: a few such runs stay here, *stalled*, the rest go back to the database, and the lane is given more runs
only as those few get going.
"""

from collections import defaultdict
from collections.abc import Callable, Container

from ..._model.times import SECOND
from ..._store.room import Room
from ..._store.rows import Lane, RunRow
from ..base.environment import Cancellable, Environment
from ..base.settings import Settings
from .executor import Executor, Runs
from .run_machine import RunMachine

_STALLED_IN_A_LANE = 32
_PATIENCE = SECOND // 10
_BYTES_AT_ONCE = 8 * 1024 * 1024
"""In one transaction, since other work waits while it reads them and their first turns decode them."""
_LARGE = 64 * 1024


class Admission:
    def __init__(
        self,
        runs: Runs,
        engine: int,
        settings: Settings,
        environment: Environment,
        executor: Executor,
        room_opened: Callable[[], None],
    ) -> None:
        self.bytes = 0
        self._room_opened = room_opened
        self._runs = runs
        self._engine = engine
        self._settings = settings
        self._home_queues = {name: workflow.queue for name, workflow in settings.workflows.items()}
        self._environment = environment
        self._executor = executor
        self._owned: dict[RunMachine, tuple[Lane, int]] = {}
        self._lanes: dict[Lane, dict[RunMachine, None]] = defaultdict(dict)
        self._crowded: set[Lane] = set()
        self._last_sizes: dict[Lane, int] = {}
        self._usual_sizes: dict[Lane, int] = {}
        self._waiting_since: dict[RunMachine, int] = {}
        self._review: Cancellable | None = None

    def room(self, backlog: Container[Lane], most: int) -> Room:
        settings = self._settings
        free = settings.max_runs - len(self._owned)
        # A step that holds a slot may be waiting for a run of a crowded lane, which must then get its turn.
        in_lanes = {}
        for lane in () if self._executor.slots_on_hold else self._crowded:
            in_lanes[lane] = _STALLED_IN_A_LANE - sum(map(_is_held_up, self._lanes[lane]))
        return Room(
            self._engine, self._home_queues, settings.queues, backlog, min(free, most), free - settings.max_runs // 10,
            min(settings.max_bytes - self.bytes, _BYTES_AT_ONCE), in_lanes, self._usual_sizes,
        )  # fmt: skip

    def own(self, run: RunMachine) -> None:
        """Count a run that has been claimed, or whose size has changed."""
        lane, counted = self._owned.get(run) or (run.row.lane, 0)
        size = max(run.row.size, self._usual_sizes.get(lane, 0))
        self._owned[run], self._lanes[lane][run] = (lane, size), None
        self.bytes += size - counted

    def disown(self, run: RunMachine) -> None:
        if (counted := self._owned.pop(run, None)) is not None:
            lane, size = counted
            self.bytes -= size
            del self._lanes[lane][run]
            self._waiting_since.pop(run, None)
            if not self._lanes[lane]:
                self._crowded.discard(lane)
            self._room_opened()

    def closed(self, row: RunRow) -> None:
        """Two large runs in a row make a lane's next ones count as large from their claim."""
        lane, size = row.lane, row.size
        if size > _LARGE or lane in self._last_sizes:
            usual, self._last_sizes[lane] = min(size, self._last_sizes.get(lane, 0)), size
            self._usual_sizes = self._usual_sizes | {lane: usual}  # A transaction may be reading the old one.

    def may_be_stalled(self, run: RunMachine) -> None:
        """Call this when a run with queued steps comes to rest."""
        if run.steps.are_stalled and run.row.details.stalled_at is None:
            self._waiting_since.setdefault(run, self._environment.now())
            self._review = self._review or self._environment.call_later(_PATIENCE, self._look_at_waiting_runs)

    def step_started(self, run: RunMachine) -> None:
        if self._waiting_since:
            self._waiting_since.pop(run, None)
        if self._crowded:
            self._room_opened()

    def stop(self) -> None:
        if self._review is not None:
            self._review.cancel()

    def _look_at_waiting_runs(self) -> None:
        now, stalled = self._environment.now(), dict[Lane, int]()
        waiting, self._waiting_since, self._review = self._waiting_since, {}, None
        for run, since in sorted(waiting.items(), key=lambda it: -it[0].row.priority):
            if run.state == "gone" or not run.steps.are_stalled:
                continue
            if run.state != "working" or 0 <= now - since < _PATIENCE // 2:
                self._waiting_since[run] = since
                continue
            self._crowded.add(lane := run.row.lane)
            if lane not in stalled:
                stalled[lane] = sum(map(_is_stalled, self._lanes[lane]))
            stalled[lane] += 1
            stays = stalled[lane] <= _STALLED_IN_A_LANE or self._executor.slots_on_hold
            self._runs.tell(run, run.stall if stays else run.give_back, since)
        if self._waiting_since and self._review is None:
            self._review = self._environment.call_later(_PATIENCE, self._look_at_waiting_runs)


def _is_held_up(run: RunMachine) -> bool:
    """Whether it waits for a slot, or has yet to show that it does not."""
    return not run.steps.are_executing and run.state != "suspect"


def _is_stalled(run: RunMachine) -> bool:
    return run.row.details.stalled_at is not None and run.state != "suspect"
