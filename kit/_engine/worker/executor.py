"""An engine's attempts: getting them their slots, and passing on to their runs what becomes of them."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import anyio
import msgspec

from ..._model import limits
from ..._model.records import Done, Retrying
from ..._replay.calls import PendingStep
from ..._store.rows import Lane
from ..base.committer import Committer
from ..base.environment import Environment
from ..base.settings import Settings
from ..base.telemetry import Telemetry
from .attempt import Attempt
from .membership import Membership
from .run_machine import RunMachine
from .sharing import Sharing
from .slots import Slots


class Runs(Protocol):
    def tell(self, run: RunMachine, input: Callable[..., None], *args: Any) -> None: ...
    def tell_and_visit(self, run: RunMachine, input: Callable[..., None], *args: Any) -> None: ...
    def give_up(self, run: RunMachine, error: BaseException) -> None: ...


class _Ticket(msgspec.Struct, eq=False, gc=False):
    """An attempt, and the slots that it needs in order. It holds the first `held`, and may be in line for the next."""

    attempt: Attempt
    lane: Lane
    needs: "_Needs"
    held: int = 0


_Needs: TypeAlias = tuple[Slots[_Ticket], ...]


class Executor:
    def __init__(
        self,
        runs: Runs,
        settings: Settings,
        committer: Committer,
        environment: Environment,
        telemetry: Telemetry,
        lease: Membership,
        is_being_cancelled: Callable[[], bool],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.environment = environment
        self.telemetry = telemetry
        self.lease = lease
        self.resources = settings.resources
        self.sharing = Sharing(committer)
        self.is_being_cancelled = is_being_cancelled
        # Not anyio's default limiter, which the host's web framework also draws on. Slots are the limit.
        self.any_number_of_threads = anyio.CapacityLimiter(math.inf)
        self.process_is_exiting = self.closed = False
        self.started: dict[Attempt, _Ticket] = {}
        """Those that have not exited, even if they were abandoned."""
        self.slots_on_hold = 0
        """How many attempts hold a thread or a step's own slot while they wait for another run."""
        self._runs = runs
        self._tickets: dict[PendingStep, _Ticket] = {}
        self._async_steps: Slots[_Ticket] = Slots("slot", settings.max_steps, spare=True)
        self._for_async_steps: _Needs = (self._async_steps,)
        self._for_plain_steps: _Needs = (Slots("thread", settings.max_threads, spare=True),)
        self._own_slots: WeakValueDictionary[object, Slots[_Ticket]] = WeakValueDictionary()
        self._to_sync: dict[RunMachine, None] = {}

    # Orders

    def queue(self, run: RunMachine, step: PendingStep) -> None:
        attempt = Attempt(self, run, step)
        needs = self._for_async_steps if attempt.is_async else self._for_plain_steps
        if (limit := attempt.step.concurrency) is not None:
            key = attempt.step.identity, limit
            own = self._own_slots.get(key) or self._own_slots.setdefault(key, Slots("concurrency", limit, False))
            needs = (own, *needs)
        ticket = self._tickets[step] = _Ticket(attempt, run.row.lane, needs)
        if self._take_slots(ticket):
            run.granted(step)

    def start(self, step: PendingStep) -> None:
        if not self.closed:
            ticket = self._tickets[step]
            self.started[ticket.attempt] = ticket
            ticket.attempt.start()

    def stop(self, step: PendingStep) -> None:
        self._tickets[step].attempt.stop()

    def abandon(self, step: PendingStep) -> None:
        if (ticket := self._tickets.pop(step, None)) is None:
            return
        if ticket.attempt.phase != "new" or ticket.attempt in self.started:
            ticket.attempt.abandon()
            return
        if ticket.held < len(ticket.needs):
            ticket.needs[ticket.held].leave_line(ticket, ticket.lane)
        # Not at once: the next in line may be a step of this run whose own order to abandon it is still to come.
        self.loop.call_soon(self._free_slots, ticket)

    def abandon_all(self, run: RunMachine) -> None:
        for step in [step for step, ticket in self._tickets.items() if ticket.attempt.run is run]:
            self.abandon(step)

    # From attempts

    def ended(self, attempt: Attempt, outcome: Done | Retrying, thread_goes_on: bool, now: int) -> None:
        if not thread_goes_on:
            del self._tickets[attempt.pending]
        run = attempt.run
        tell = self._runs.tell_and_visit if len(self.started) == 1 else self._runs.tell
        tell(run, run.outcome, attempt.pending, outcome, thread_goes_on, now)

    def exited(self, attempt: Attempt) -> None:
        ticket = self.started.pop(attempt)
        if attempt.interruption == "timeout" and self._tickets.get(attempt.pending) is ticket:
            del self._tickets[attempt.pending]
            self._runs.tell(attempt.run, attempt.run.thread_ended, attempt.pending)
        self._free_slots(ticket)
        self.environment.stir()

    def faulted(self, attempt: Attempt, error: BaseException) -> None:
        self._runs.give_up(attempt.run, error)

    def published(self, attempt: Attempt, feed: str, value: bytes) -> None:
        attempt.run.publish(feed, value, attempt.number)
        if not self._to_sync:
            self.environment.call_unhurriedly(self._sync)
        self._to_sync[attempt.run] = None

    @contextmanager
    def awaiting_a_run(self, attempt: Attempt) -> Iterator[None]:
        """That run may need the slot, so an async step gives it up meanwhile. It takes it back without waiting."""
        ticket = self.started.get(attempt)
        lends = ticket is not None and ticket.needs[-1] is self._async_steps and ticket.held == len(ticket.needs)
        holds = ticket is not None and len(ticket.needs) > lends
        self.slots_on_hold += holds
        if ticket is not None and lends:
            ticket.held -= 1
            self._async_steps.free(ticket.lane)
            self._hand_out(self._async_steps)
        try:
            yield
        finally:
            self.slots_on_hold -= holds
            if ticket is not None and lends and attempt in self.started:
                ticket.held += 1
                self._async_steps.take(ticket.lane, regardless=True)

    def _sync(self) -> None:
        runs, self._to_sync = self._to_sync, {}
        for run in runs:
            self._runs.tell(run, run.sync)

    # Slots

    def _take_slots(self, ticket: _Ticket) -> bool:
        """Returns whether it has them all."""
        while ticket.held < len(ticket.needs):
            if not (slots := ticket.needs[ticket.held]).take(ticket.lane):
                run = ticket.attempt.run
                # A suspect on trial goes first, since the other suspects wait for it.
                slots.join_line(ticket, ticket.lane, limits.PRIORITY if run.row.details.on_trial else run.row.priority)
                run.queued(ticket.attempt.pending, slots.kind)
                return False
            ticket.held += 1
        return True

    def _free_slots(self, ticket: _Ticket) -> None:
        held, ticket.held = ticket.needs[: ticket.held], 0
        for slots in held:
            slots.free(ticket.lane)
            if slots.lines:
                self._hand_out(slots)

    def _hand_out(self, slots: Slots[_Ticket]) -> None:
        for ticket in () if self.closed else slots.hand_out():
            ticket.held += 1
            if self._take_slots(ticket):
                attempt = ticket.attempt
                self._runs.tell(attempt.run, attempt.run.granted, attempt.pending)
