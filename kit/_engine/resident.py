"""A run in an engine's memory.

It is owned only while it has code or steps to execute. The commit that leaves it with nothing to do also
gives it up, and what stays here is a cache that spares the next claim a replay. Invariants:

- At most one `Advance` is in flight, and no turn is taken meanwhile.
- A step starts or stops only after the turn that asked for it has committed.
- An attempt's outcome reaches either the journal or the inbox, unless the run is lost to this engine.
"""

import logging
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from .._model.effects import Invocation, Publish, Reply
from .._model.errors import PayloadError, RunTimedOut
from .._model.records import Done, Message, Resumed, Retrying, SetAside, Started, Status, Turn, encode
from .._model.values import failures
from .._replay.calls import PendingStep
from .._replay.divergence import Blocked
from .._replay.execution import Execution
from .._store import reads, turns
from .._store.engines import SUSPECT_AFTER
from .._store.rows import Mail, RunRow
from .._store.seam import Sql
from .._store.transaction import Changes
from .._store.turns import Advance, Close, Park, Renew
from .agenda import Agenda, screened
from .attempts import STOPPED, Attempt
from .committer import Job
from .environment import Alarm
from .mailbox import Mailbox

if TYPE_CHECKING:
    from .worker import Worker

log = logging.getLogger("kit")

_CALLBACKS_PER_VISIT = 16
_REPLAYED_PER_VISIT = 128
_TURNS_PER_COMMIT = 256
_STARTS_PER_VISIT = 32


class Resident:
    def __init__(self, worker: "Worker", row: RunRow) -> None:
        self.row = row
        self.owned = self.gone = self.busy = False
        """`busy` while a commit or a read is in flight."""
        self.agenda = Agenda()
        self.attempts: dict[str, Attempt] = {}
        self._worker = worker
        self._epoch = -1
        self._begin_history(row)

    def _begin_history(self, row: RunRow) -> None:
        self.workflow = self._worker.workflows[row.workflow]
        self.execution = Execution(row.id, self.workflow, partial(self._worker.intruded, self))
        self._seed = row.seed
        self._needs_journal = True
        self._advance: Advance | None = None
        self._delivering: Mail | None = None
        self._unreported: set[str] = set()
        """Steps whose outcomes are on their way to the run."""
        self._to_commit: list[PendingStep] = []
        self._to_act_on: deque[PendingStep] = deque()
        self._published: list[Publish] = []
        self._alarm: Alarm | None = None
        self._void = self._wants_commit = self._caught_up = False

    # News from the store

    def update(self, row: RunRow, changes: Changes) -> bool:
        """Take in the run's state after a commit. Returns False if this copy is no longer any use."""
        ours = row.owner == self._worker.id
        if row.closed_at is not None or row.seed != self._seed:
            return False
        if self.owned and not (ours and row.epoch == self._epoch):
            return False
        if ours and not self.owned:
            self._claimed(row, changes)
        self.row = row
        self.agenda.mailbox.add_consecutive(changes.mail.get(row.pk, ()))
        self.agenda.horizon, self.agenda.suspended = changes.now, row.details.suspended
        if self.owned:
            self._worker.schedule(self)
        return True

    def _claimed(self, row: RunRow, changes: Changes) -> None:
        if row.epoch != self._epoch + 1:  # Another engine has had it meanwhile.
            self.agenda.mailbox = Mailbox()
            self._needs_journal = True
            self._caught_up = False
        if not self.execution.length and (first := changes.first_turns.get(row.seed)):
            self.execution.load([first])
            self._needs_journal = False
        self._epoch, self.owned = row.epoch, True
        self._worker.activated(self)

    def _committed(self, advance: Advance, row: RunRow | None, changes: Changes) -> None:
        self.busy = False
        if self.gone:
            return
        if row is None or row.closed_at is not None or (self._void and advance.then is not None):
            self._worker.drop(self)
            return
        if advance.then is not None:
            self.owned = False
            self._worker.parked(self)
        if isinstance(advance.then, Renew) and not self._renewed(advance.then, row, changes):
            self._worker.drop(self)
            return
        self._to_act_on += self._to_commit
        self._to_commit = []
        if not self.update(row, changes):
            self._worker.drop(self)
        elif self.owned:
            self._act()

    def _renewed(self, renew: Renew, row: RunRow, changes: Changes) -> bool:
        """Keep the unread signals for the new history, so that a deep inbox is not read again each time."""
        if renew.unread or row.workflow not in self._worker.workflows:
            return False
        self.release()
        mailbox = self.agenda.mailbox
        mailbox.add_consecutive(changes.mail.get(row.pk, ()))
        mailbox.events.clear()
        self.agenda = Agenda()
        self.agenda.mailbox = mailbox
        self._begin_history(row)
        return True

    def check(self) -> None:
        """Another engine may have changed the run. An empty commit tells for sure."""
        self._wants_commit = True
        self._worker.schedule(self)

    def release(self) -> None:
        """Let go of the code and the steps, with no durable effect."""
        for attempt in list(self.attempts.values()):
            attempt.abandon()
        self.attempts.clear()
        self._set_alarm(None)
        self.execution.unload()

    # News from attempts

    def attempt_ended(self, outcome: Done | Retrying) -> None:
        self._unreported.add(outcome.call)
        self.agenda.outcomes.append(Mail(0, self._worker.environment.now(), outcome))
        self._worker.schedule(self)

    def attempt_exited(self, attempt: Attempt) -> None:
        id = attempt.pending.issued.id
        if self.attempts.get(id) is attempt:
            del self.attempts[id]
            if id not in self._unreported and id in self.execution.pending:
                self.execution.changed_steps[id] = attempt.pending  # Its retry waited for its thread.
            self._worker.schedule(self)

    def publish(self, feed: str, value: bytes, attempt: int) -> None:
        if not self._published:
            self._worker.environment.call_unhurriedly(self.check)
        self._published.append(Publish(feed, value, self.execution.length, attempt))

    # Work

    def visit(self) -> None:
        """Do a small piece of work. The worker calls again if this schedules itself."""
        if self.busy or not self.owned or self.gone:
            return
        if not self._void and (self._needs_journal or self.agenda.mailbox.seen < self.row.inbox_seq):
            self.busy = True
            self._worker.spawn(self._load)
            return
        try:
            finished = self._void or self._take_turns()
        except Blocked as reason:
            self.block(str(reason))
            finished = True
        if finished:
            self._commit()
        else:
            self._worker.schedule(self)

    def block(self, reason: str) -> None:
        self._next_advance().block = reason
        self._void = True
        if self._delivering and not self._delivering.seq and isinstance(self._delivering.event, Done | Retrying):
            self.agenda.outcomes.appendleft(self._delivering)
        self.execution.unload()
        self._worker.schedule(self)

    async def _load(self) -> None:
        row, mailbox, execution = self.row, self.agenda.mailbox, self.execution

        async def read(sql: Sql) -> tuple[list[Turn], list[Mail]]:
            journal = await reads.turns(sql, row.pk, execution.length) if self._needs_journal else []
            behind = mailbox.seen < row.inbox_seq
            return journal, await reads.inbox(sql, row.pk, mailbox.seen, row.inbox_seq) if behind else []

        try:
            journal, mail = await self._worker.committer.read(read)
        except reads.Damaged as damage:
            self.block(str(damage))
        else:
            if execution.length and any(type(turn.event) is Resumed for turn in journal):
                self.release()  # Turns that this copy has taken may no longer count.
                self._begin_history(row)
            else:
                execution.load(journal)
                mailbox.add(mail, row.inbox_seq)
                self._needs_journal = False
        self.busy = False
        self._worker.schedule(self)

    def _take_turns(self) -> bool:
        """Returns whether it is time to commit."""
        execution, worker = self.execution, self._worker
        if self.row.details.crashes >= SUSPECT_AFTER and not self.row.details.on_trial:
            self._next_advance().on_trial = worker.quarantine.admits(self)
            return True
        if execution.behind and not execution.replay(_REPLAYED_PER_VISIT):
            return False
        if execution.in_turn:
            return self._keep(execution.proceed(_CALLBACKS_PER_VISIT))
        if self.row.halted or execution.ending is not None:
            return True
        if self._to_act_on and not self._advance:
            self._act()
            if self._to_act_on and not worker.stopping:
                return False
        now = worker.environment.now()
        if execution.started_at is None:
            mail: Mail | None = Mail(0, now, Started(self.row.details.timeout or self.workflow.timeout))
        else:
            mail = self.agenda.take(execution, now)
        if mail is None:
            self._caught_up = self._caught_up or self.agenda.next_timer(execution)[0] > now
            return True
        self._check_history_length(mail)
        self._delivering = mail
        event = screened(mail.event, execution)
        if event is None:
            self._consume(mail)
            return False
        return self._keep(execution.deliver(event, now, _CALLBACKS_PER_VISIT))

    def _check_history_length(self, mail: Mail) -> None:
        length, limit = self.execution.length, self._worker.history_limit
        advice = "make a long loop call kit.continue_as_new()"
        if length >= limit:
            self._delivering = mail
            raise Blocked(f"its history has reached {limit:,} checkpoints. Raise Engine(history_limit=), and {advice}.")
        if length == limit // 10:
            message = "run %r has %d checkpoints and will block at %d; %s"
            log.warning(message, self.row.id, length, limit, advice, extra={"run_id": self.row.id})

    def _keep(self, turn: Turn | None) -> bool:
        """Add the turn, if it is over, to the next commit. Returns whether it is time for that."""
        if turn is None:
            return False
        execution, advance, agenda = self.execution, self._next_advance(), self.agenda
        if not advance.turns:
            advance.first_seq = execution.seq
        turn.seen = agenda.mailbox.seen
        advance.turns.append(encode(turn))
        assert self._delivering is not None
        self._consume(self._delivering)
        if self._published:
            advance.effects += self._published
            self._published = []
        if execution.effects:
            advance.effects += execution.effects
            execution.effects = []
        if type(turn.event) is SetAside:
            self._report_set_aside(turn.event.message, turn.event.reason)
        if turn.ended or len(advance.turns) >= _TURNS_PER_COMMIT:
            return True
        return self._caught_up and not agenda.outcomes and agenda.mailbox.first(execution.channels) is None

    def _consume(self, mail: Mail) -> None:
        self._delivering = None
        if mail.seq:
            self._next_advance().consumed.append(mail)
        if type(mail.event) is Done or type(mail.event) is Retrying:
            self._unreported.discard(mail.event.call)

    def _report_set_aside(self, message: Message, reason: str) -> None:
        log.warning("run %r set a message aside: %s", self.row.id, reason, extra={"run_id": self.row.id})
        if message.reply_key is not None:
            reply = Reply(message.name, message.reply_key, failures.failed(PayloadError(reason)))
            self._next_advance().effects.append(reply)

    def _next_advance(self) -> Advance:
        if self._advance is None:
            self._advance = Advance(self.row.id, self._seed, self._epoch)
        return self._advance

    def _commit(self) -> None:
        advance = self._next_advance()
        self._advance = None
        if self._published and (self._wants_commit or not self.attempts):
            advance.effects += self._published
            self._published = []
        if self._void or (self.row.halted and self.execution.ending is None):
            self._wind_down(advance)
        elif self.execution.ending is not None:
            advance.then = self._finale()
        elif advance.on_trial or not self._worker.quarantine.holds(self):
            self._plan(advance)
        if self._wants_commit or not advance.is_empty:
            self._wants_commit, self.busy = False, True
            work = partial(turns.advance, change=advance, served=self._worker.workflows)
            self._worker.committer.submit(Job(work, advance.touches(), partial(self._committed, advance)))
        elif self._to_commit or self.agenda.outcomes:
            self._to_act_on += self._to_commit
            self._to_commit = []
            self._worker.schedule(self)

    def _wind_down(self, advance: Advance) -> None:
        """A paused or blocked run starts nothing, but its steps under way finish and are not lost."""
        advance.stash = [mail.event for mail in self.agenda.outcomes]
        self.agenda.outcomes.clear()
        if not self.attempts:
            advance.then = Park(self._worker.environment.now(), None, self.agenda.mailbox.seen)

    def _plan(self, advance: Advance) -> None:
        """Sort out the steps that changed, then either park the run or set its alarm."""
        execution, agenda, now = self.execution, self.agenda, self._worker.environment.now()
        if agenda.backoffs:
            agenda.recall_due_retries(execution, now)
        if execution.changed_steps and self._caught_up:
            for step in execution.changed_steps.values():
                if step.retry_at > now and not step.stopping:
                    agenda.put_off(step)
                else:
                    self._to_commit.append(step)
            execution.changed_steps = {}
        wake_at = agenda.wake_at(execution)
        has_mail = agenda.outcomes or agenda.mailbox.first(execution.channels)
        if not (self.attempts or self._to_commit or self._to_act_on or execution.changed_steps or has_mail):
            advance.then = Park(wake_at, agenda.waiting_on(execution), agenda.mailbox.seen)
            self._set_alarm(None)
        elif wake_at is not None and wake_at <= now:
            self._wants_commit = True  # Moves the horizon.
        elif wake_at is not None or self._alarm is not None:
            self._set_alarm(wake_at)

    def _finale(self) -> Close | Renew:
        execution, details = self.execution, self.row.details
        ending, created = execution.ending, execution.created
        assert ending is not None and created is not None
        unread = [entry[0] for channel in execution.channels.values() for entry in channel.buffer]
        if execution.successor is not None:
            return Renew(execution.successor, unread)
        error = RunTimedOut(f"run {self.row.id!r} timed out") if ending.status is Status.TIMED_OUT else execution.error
        if error is not None and self.workflow.retry is not None and not details.cancelling:
            now = self._worker.environment.now()
            first = details.first_attempt_at or details.started_at or now
            try:
                retry_at = self.workflow.retry.next_attempt_at(error, details.attempt, first, now)
            except Exception as broken_policy:
                return Close(failures.failed(broken_policy), execution.failed_at)
            if retry_at is not None:
                return Renew(Invocation(created.workflow, created.arguments, b""), unread, retry_at)
        return Close(ending, execution.failed_at)

    def _act(self) -> None:
        """Start or stop some of the steps that committed turns asked for."""
        if self.row.halted or self._void:
            return
        for _ in range(min(len(self._to_act_on), _STARTS_PER_VISIT)):
            step = self._to_act_on.popleft()
            id = step.issued.id
            attempt = self.attempts.get(id)
            if id in self._unreported or id not in self.execution.pending:
                continue
            if step.stopping and attempt is not None and not attempt.ended:
                attempt.stop()
            elif step.stopping and attempt is None:
                self.attempt_ended(Done(id, STOPPED, step.attempts))
            elif attempt is None and self._worker.stopping:
                self._to_act_on.append(step)
            elif attempt is None and step.retry_at > self._worker.environment.now():
                self.agenda.put_off(step)
            elif attempt is None:
                self.attempts[id] = Attempt(self._worker.bench, self, step)

    def _set_alarm(self, when: int | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = None if when is None else self._worker.environment.call_at(when, self._rung)

    def _rung(self) -> None:
        self._alarm = None
        self._worker.schedule(self)
