"""A run in an engine's memory, as a state machine. It has no I/O and no clock: it is told things, and gives orders.

A run is owned only while it has code or steps to execute. The commit that leaves it with nothing to do also gives it
up, and what stays parked here is a cache that spares the next claim a replay. Invariants:

- At most one load or commit is in flight, and no turn is taken meanwhile.
- No step starts until the run has had every event from before its claim, since one may be that step's outcome.
- An attempt's outcome reaches either the journal or the inbox, unless the run is lost to this engine.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import msgspec

from ..._model.effects import Publish, Reply
from ..._model.errors import PayloadError
from ..._model.records import HALTED, Done, Retrying, SetAside, Started, Turn, encode
from ..._model.times import NEVER
from ..._model.values import failures
from ..._model.waits import WaitKind
from ..._replay.calls import PendingStep
from ..._replay.execution import Execution
from ..._replay.script import Script
from ..._replay.state import Blocked, Output
from ..._store.rows import InboxItem, RunRow
from ..._store.transaction import Changes
from ..._store.turns import Advance, GiveBack, HeldUp, Park, Renew
from ..base.settings import Settings
from .agenda import Agenda, screened
from .conclusion import conclusion
from .inbox import Inbox
from .orders import AwaitTrial, Commit, Drop, Keep, Load, Log, Order, Own, SetAlarm
from .step_machine import Steps

State: TypeAlias = Literal[
    "parked", "suspect", "loading", "replaying", "turning", "committing", "working", "draining", "gone"
]
RUN_MOVES: dict[State, tuple[State, ...]] = {
    "parked": ("suspect", "loading", "turning", "committing", "gone"),
    "suspect": ("loading", "turning", "committing", "gone"),
    "loading": ("replaying", "turning", "committing", "draining", "gone"),
    "replaying": ("turning", "committing", "draining", "gone"),
    "turning": ("loading", "committing", "working", "draining", "gone"),
    "committing": ("parked", "suspect", "loading", "turning", "working", "draining", "gone"),
    "working": ("loading", "turning", "committing", "draining", "gone"),
    "draining": ("loading", "turning", "committing", "gone"),
    "gone": (),
}
_OUTCOMES = (Done, Retrying)
_CALLBACKS_PER_VISIT = 16
_TURNS_PER_COMMIT = 256
_GROWTH_WORTH_STORING = 64 * 1024


class _Claim(msgspec.Struct, frozen=True, gc=False):
    """The run as it was when this engine claimed it. Only the epoch is kept once it has caught up with that."""

    epoch: int
    inbox_seq: int
    at: int


class RunMachine:
    """The worker calls `visit` for as long as the state is replaying or turning, and carries out the `orders`."""

    __slots__ = (
        "_advance", "_agenda", "_alarm_at", "_carried", "_claim", "_delivering", "_engine", "_expects_rest", "_growth",
        "_in_flight", "_journal", "_on_intrusion", "_published", "_seed", "_seen_at", "_settings", "_wants_sync",
        "execution", "orders", "row", "state", "steps",
    )  # fmt: skip

    def __init__(
        self, row: RunRow, engine: int, settings: Settings, on_intrusion: Callable[[str], None] | None
    ) -> None:
        self.state: State = "parked"
        self.orders: deque[Order] = deque()
        self.row = row
        self._engine = engine
        self._settings = settings
        self._on_intrusion = on_intrusion
        self._claim = _Claim(-1, 0, 0)
        self._seen_at = 0
        """The time of the transaction that showed `row`."""
        self._begin_history(Inbox())

    def _begin_history(self, inbox: Inbox) -> None:
        row = self.row
        self.execution = Execution(row.id, self._settings.workflows[row.workflow], self._on_intrusion)
        self._seed = row.seed
        self._journal: Literal["unread", "untouched", "current"] = "unread"
        """It is untouched if this owner began it, and it holds nothing that cannot be undone."""
        self._forget_all_but_the_turns(inbox)

    def _forget_all_but_the_turns(self, inbox: Inbox) -> None:
        self.steps = Steps(self.orders)
        self._agenda = Agenda(self.execution, inbox)
        self._advance: Advance | None = None
        """The commit that is being put together."""
        self._in_flight: Advance | None = None
        self._carried: Sequence[PendingStep] = ()
        """The steps that the commit in flight releases."""
        self._delivering: InboxItem | None = None
        self._published: list[Publish] = []
        self._alarm_at: int | None = None
        self._growth = 0
        self._wants_sync = False
        self._expects_rest = False
        """Whether, if the commit in flight brings no news, there will be nothing to do but act on its steps."""

    def _enter(self, state: State) -> None:
        if state != self.state and state not in RUN_MOVES[self.state]:
            raise AssertionError(f"a run cannot go from {self.state} to {state}")
        self.state = state

    # News from the store

    def changed(self, row: RunRow, changes: Changes) -> None:
        """A commit of this engine's has changed the run: claimed it, posted to it, halted it or taken it away."""
        if not self._take_in(row, changes):
            self.lost()
        elif self.state == "parked":
            if row.owner == self._engine:
                self._claimed(changes)
        elif self.state in ("working", "draining", "suspect"):
            self._carry_on(changes.now)
        else:
            self._stir()

    def committed(self, row: RunRow | None, changes: Changes) -> None:
        """`row` is None if the commit was refused."""
        assert self._in_flight is not None
        then, version, self._in_flight = self._in_flight.then, self.row.version, None
        if row is not None and row.id in changes.rows:  # A later job of the transaction may have changed it.
            row = changes.rows[row.id]
        if row is None or (then is not None and not self._is_worth_keeping(then, row)):
            self.lost()
        elif then is not None:
            self._enter("parked")
            self._journal = "current"
            self.orders.append(Keep())
            if type(then) is Renew:
                # Its unread signals stay, so that a deep inbox is not read again for each continuation.
                self._unload()
                self._agenda.inbox.events.clear()
                self.row = row
                self._begin_history(self._agenda.inbox)
            self.changed(row, changes)
        elif self._take_in(row, changes):
            steps = self.steps
            steps.released += self._carried
            if self._expects_rest and row.version == version:
                self._act_on_steps(changes.now)
                self._enter("turning" if steps.released or self._agenda.outcomes else "working")
            else:
                self._carry_on(changes.now)
        else:
            self.lost()
        self._carried, self._expects_rest = (), False

    def loaded(self, load: Load, script: Script, items: list[InboxItem], now: int) -> None:
        if self.execution.length and script.has_resume():  # Turns that this copy has taken may no longer count.
            self._unload()
            self._begin_history(Inbox())
            self._carry_on(now)
            return
        self._agenda.inbox.add(items, load.inbox_up_to)
        self._agenda.horizon = max(self._agenda.horizon, load.as_of)
        if self._journal == "unread":
            self.execution.load(script)
            self._journal = "current"
        self._enter("turning" if load.first_turn is None else "replaying")

    def lost(self) -> None:
        """Let go of the run, with no durable effect."""
        self._enter("gone")
        self._unload()
        self.orders.append(Drop())

    def _take_in(self, row: RunRow, changes: Changes) -> bool:
        """Returns False if this copy is no longer any use."""
        if row.closed_at is not None or row.seed != self._seed:
            return False
        if self.state != "parked" and (row.owner != self._engine or row.epoch != self._claim.epoch):
            return False
        self.row, self._seen_at, inbox = row, changes.now, self._agenda.inbox
        if row.inbox_seq > inbox.seen:
            inbox.add_consecutive(changes.posted.get(row.pk, ()))
        if row.inbox_seq == inbox.seen:
            self._agenda.horizon = changes.now
        return True

    def _claimed(self, changes: Changes) -> None:
        row = self.row
        if row.epoch != self._claim.epoch + 1 and self._claim.epoch >= 0:  # Another engine may have had it meanwhile.
            self._journal = "unread"
            self._forget_all_but_the_turns(Inbox())
        if not self.execution.length and (first := changes.first_turns.get(row.seed)):
            self.execution.create(first)
            self._journal = "untouched"
        was_here = self._journal != "unread"  # Then it knows where each of its steps stands, and need not catch up.
        self._claim = _Claim(row.epoch, 0, 0) if was_here else _Claim(row.epoch, row.inbox_seq, changes.now)
        self.orders.append(Own())
        self._carry_on(changes.now)

    def _is_worth_keeping(self, then: object, row: RunRow) -> bool:
        if type(then) is Renew:
            return not then.unread and row.workflow in self._settings.workflows and row.closed_at is None
        return type(then) is Park and not self.steps.need_an_owner and not row.halted and self._is_whole

    @property
    def _is_whole(self) -> bool:
        """False once its own code has blocked it, and before its history has been replayed."""
        return not self.execution.loop.closed and not self.execution.behind and self._journal != "unread"

    def _unload(self) -> None:
        self.steps.abandon_all()
        if self._alarm_at is not None:
            self._set_alarm(None)
        self.execution.unload()

    # News from the worker

    def tried(self) -> None:
        """It is this suspect's turn. That is stored before it loads, since loading may be what kills."""
        if self.state == "suspect":
            self._next_advance().on_trial = True
            self._commit()

    def queued(self, step: PendingStep, slot: WaitKind) -> None:
        self.steps.wait_for(step, slot)

    def granted(self, step: PendingStep) -> None:
        # A stalled run is not blamed for a crash, so it stops being stalled before the step starts.
        is_stalled = self.row.details.stalled_at is not None or (self._in_flight and self._in_flight.held_up)
        if is_stalled or self.row.status in HALTED:
            self.steps.reserve(step)
            self._stir()
        else:
            self._journal = "current"
            self.steps.start(step)

    def outcome(self, step: PendingStep, outcome: Done | Retrying, thread_goes_on: bool, now: int) -> None:
        self.steps.end(step, thread_goes_on)
        self._agenda.outcomes.append(InboxItem(0, now, outcome))
        self._stir()

    def thread_ended(self, step: PendingStep) -> None:
        self.steps.thread_ended(step)
        self._stir()

    def publish(self, feed: str, value: bytes, attempt: int) -> None:
        """It is stored with the next commit, which `sync` brings about."""
        self._published.append(Publish(feed, value, self.execution.length, attempt))

    def sync(self) -> None:
        """Commit even with no new turn, which also tells for sure what other engines have done to the run."""
        if self.state == "suspect":
            self._next_advance()
            self._commit()
        elif self.state != "parked":
            self._wants_sync = True
            self._stir()

    def alarm(self) -> None:
        self._stir()

    def stall(self, since: int) -> None:
        """Its steps have all waited for slots `since` then, and are to go on waiting here."""
        self._next_advance().held_up = HeldUp(tuple(self.steps.waits_for_slots()), since)
        self._commit()

    def give_back(self, since: int) -> None:
        """Its steps have all waited for slots `since` then, behind more than this engine should hold."""
        row = self.row
        if row.queue_key is not None or self._settings.queues[row.queue].rate is not None:
            self.stall(since)  # Going back into line would cost it its place among its key, or another start.
            return
        is_untouched = self._journal == "untouched" and not row.details.earlier_turns
        timer, waits = self.execution.timers.earliest(), tuple(self.steps.waits_for_slots())
        wake_at = _earliest(NEVER if timer is None else timer.due, self.steps.next_retry())
        self.steps.withdraw_all()
        self._next_advance().then = GiveBack(wake_at, waits, self._agenda.inbox.seen, since, is_untouched)
        self._commit()

    def block(self, reason: str, now: int) -> None:
        self._next_advance().block = reason
        if self._delivering and not self._delivering.seq and isinstance(self._delivering.event, _OUTCOMES):
            self._agenda.outcomes.appendleft(self._delivering)
        self._delivering = None
        self.execution.unload()
        self._drain(now)

    def _stir(self) -> None:
        """There is news. In any state but these two, the run comes to it by itself."""
        self._expects_rest = False
        if self.state == "working" or self.state == "draining":
            self._enter("turning")

    # Deciding what comes next

    def _carry_on(self, now: int) -> None:
        """Choose the next state, with no load or commit in flight."""
        row, steps, inbox = self.row, self.steps, self._agenda.inbox
        if row.halted or self.execution.loop.closed:
            self._drain(now)
        elif row.details.crashes and row.awaits_trial:
            self._enter("suspect")
            self.orders.append(AwaitTrial())
        else:
            if steps.reserved and row.details.stalled_at is None:
                self._journal = "current"
                steps.start_reserved()
            if steps.released:
                self._act_on_steps(now)
            if self._journal == "unread" or inbox.seen < row.inbox_seq:
                self._enter("loading")
                first_turn = self.execution.length if self._journal == "unread" else None
                self.orders.append(Load(first_turn, inbox.seen, row.inbox_seq, self._seen_at))
            else:
                self._enter("turning")

    def _act_on_steps(self, now: int) -> None:
        for outcome in self.steps.act():
            self._agenda.outcomes.append(InboxItem(0, now, outcome))

    # Taking turns

    def visit(self, now: int) -> None:
        """Do a small piece of work."""
        execution, details = self.execution, self.row.details
        try:
            if self.state == "replaying":
                if not execution.replay():
                    return
                self.steps.ask(execution.open_steps())
                self._agenda.inbox.offer(execution.channels)
                self._enter("turning")
            elif self.state != "turning":
                return
            if self._delivering is not None:
                self._keep(execution.proceed(_CALLBACKS_PER_VISIT), now)
            elif self.row.status in HALTED or execution.loop.closed:
                self._drain(now)
            elif self.steps.released:
                self._act_on_steps(now)
            elif execution.started_at is None:
                timeout = details.timeout or self._settings.workflows[self.row.workflow].timeout
                self._deliver(
                    InboxItem(0, now, Started(timeout if details.deadline is None else details.deadline - now)), now
                )
            elif execution.ending is None and (item := self._agenda.take(now, details)) is not None:
                self._deliver(item, now)
            else:
                self._finish(self._next_advance(), self._agenda.has_input(), now)
        except Blocked as reason:
            self.block(str(reason), now)

    def _deliver(self, item: InboxItem, now: int) -> None:
        execution, self._delivering = self.execution, item
        if execution.length >= self._settings.history_limit // 10:
            self._check_history_length()
        if (event := screened(item.event, execution) if item.seq else item.event) is None:
            advance, self._delivering = self._next_advance(), None
            advance.consumed = [*advance.consumed, item]
            return
        if isinstance(event, _OUTCOMES) and type(step := execution.pending[event.call]) is PendingStep:
            self.steps.take_outcome(step, event)
        self._keep(execution.deliver(event, now, _CALLBACKS_PER_VISIT), now)

    def _check_history_length(self) -> None:
        length, limit = self.execution.length, self._settings.history_limit
        advice = "make a long loop call kit.continue_as_new()"
        if length >= limit:
            raise Blocked(f"its history has reached {limit:,} checkpoints. Raise Engine(history_limit=), and {advice}.")
        if length == limit // 10:
            self.orders.append(Log(f"has {length} checkpoints and will block at {limit}; {advice}"))

    def _keep(self, taken: tuple[Turn, Output] | None, now: int) -> None:
        """Add the turn, if it is over, to the next commit."""
        if taken is None or self._delivering is None:
            return
        (turn, output), advance = taken, self._next_advance()
        if not advance.turns:
            advance.first_seq = self.execution.seq
        turn.seen = self._agenda.inbox.seen
        advance.turns.append(body := encode(turn))
        advance.size += len(body)
        if self._delivering.seq:
            advance.consumed = [*advance.consumed, self._delivering]
        self._delivering = None
        if output.steps:
            self.steps.ask(output.steps)
        if output.awaited:
            self._agenda.inbox.offer(output.awaited)
        if self._published or output.effects:
            advance.effects, self._published = [*advance.effects, *self._published, *output.effects], []
        if type(turn.event) is SetAside:
            self._report(turn.event, advance)
        if output.effects or type(turn.event) is not Started:
            self._journal = "current"
        has_input = self._agenda.has_input()
        has_more = has_input or (self._claim.at > 0 and self._is_catching_up())
        if turn.ended or not has_more or len(advance.turns) >= _TURNS_PER_COMMIT:
            self._finish(advance, has_input, now)

    def _is_catching_up(self) -> bool:
        """Whether an event is left from before the claim. Once none is, `at` is cleared, so nobody asks again."""
        claim = self._claim
        if not self._agenda.has_older_than(claim.inbox_seq, claim.at, self.row.details):
            claim = self._claim = _Claim(claim.epoch, 0, 0)
        return claim.at > 0

    def _report(self, aside: SetAside, advance: Advance) -> None:
        self.orders.append(Log(f"set a message aside: {aside.reason}"))
        if (key := aside.message.reply_key) is not None:
            rejection = Reply(aside.message.name, key, failures.failed(PayloadError(aside.reason)))
            advance.effects = [*advance.effects, rejection]

    # Committing

    def _next_advance(self) -> Advance:
        if self._advance is None:
            self._advance = Advance(self.row.id, self._seed, self._claim.epoch)
        return self._advance

    def _finish(self, advance: Advance, has_input: bool, now: int) -> None:
        """End a round of turns: close the run, park it, or release the steps that it has asked for."""
        agenda, steps, details = self._agenda, self.steps, self.row.details
        if self.execution.ending is not None:
            advance.then, retried = conclusion(self.execution, self._settings, self.row, agenda.deadline(details), now)
            if retried is not None:
                self.orders.append(Log(f"failed in attempt {details.attempt}, and will be tried again", retried))
            self._commit()
            return
        if not self._claim.at or not self._is_catching_up():
            self._carried = steps.take_asked(now)
        retry_at = steps.next_retry() if steps.backoffs else None
        wake_at = None
        if retry_at is not None or self.execution.timers.pending or self.execution.timeout is not None:
            wake_at = _earliest(agenda.next_timer(details)[0], retry_at)
        if not (self._carried or has_input or steps.need_an_owner):
            advance.then, wake_at = Park(wake_at, agenda.waits(retry_at), agenda.inbox.seen), None
        elif details.waits or steps.overrun:
            advance.held_up = self._held_up()
        if wake_at != self._alarm_at:
            self._set_alarm(wake_at)
        # A timer that is due waits for the horizon, which a commit moves.
        is_due = wake_at is not None and wake_at <= now
        is_done = not (has_input or is_due or steps.asked or steps.reserved or agenda.inbox.seen < self.row.inbox_seq)
        if advance.turns or is_due or self._wants_sync or advance.changes_the_row:
            self._commit()
            self._expects_rest = is_done
        elif is_done and not self._carried:
            self._advance = None
            self._enter("working")
        else:
            steps.released += self._carried
            self._advance, self._carried = None, ()
            self._carry_on(now)

    def _held_up(self) -> HeldUp | None:
        """What holds it up, if that is not what is stored."""
        details = self.row.details
        if details.stalled_at is not None:
            return None if self.steps.are_stalled else HeldUp(self.steps.overruns())
        return None if (overruns := self.steps.overruns()) == details.waits else HeldUp(overruns)

    def _drain(self, now: int) -> None:
        """A halted run starts nothing, but its steps under way finish, and their outcomes go to its inbox."""
        advance, outcomes = self._next_advance(), self._agenda.outcomes
        self.steps.withdraw_all()
        advance.stash = [item.event for item in outcomes]
        outcomes.clear()
        if not self.steps.are_executing:
            advance.then = Park(now, (), self._agenda.inbox.seen)
        if self._wants_sync or advance.turns or advance.changes_the_row:
            self._commit()
        else:
            self._enter("draining")

    def _commit(self) -> None:
        advance, self._advance = self._advance, None
        assert advance is not None
        if self._published and (self._wants_sync or advance.then is not None):
            advance.effects, self._published = [*advance.effects, *self._published], []
        self._growth += advance.size
        # Storing the size rewrites the run's row, which the commit of a step otherwise leaves alone.
        if advance.then is not None or self._growth > _GROWTH_WORTH_STORING:
            advance.growth, self._growth = self._growth, 0
        self._wants_sync = False
        self._in_flight = advance
        self._enter("committing")
        self.orders.append(Commit(advance))

    def _set_alarm(self, at: int | None) -> None:
        self._alarm_at = at
        self.orders.append(SetAlarm(at))


def _earliest(timer_at: int, retry_at: int | None) -> int | None:
    at = timer_at if retry_at is None or timer_at < retry_at else retry_at
    return at if at < NEVER else None
