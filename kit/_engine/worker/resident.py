"""A run in an engine's memory.

It is owned only while it has code or steps to execute. The commit that leaves it with nothing to do also
gives it up, and what stays here is a cache that spares the next claim a replay. Invariants:

- At most one `Advance` is in flight, and no turn is taken meanwhile.
- A step starts or stops only after the turn that asked for it has committed.
- An attempt's outcome reaches either the journal or the inbox, unless the run is lost to this engine.
"""

import logging
from functools import partial
from typing import TYPE_CHECKING

from ..._model.effects import Reply
from ..._model.errors import PayloadError, StorageError, UsageError
from ..._model.records import Done, Retrying, SetAside, Started, Turn, encode
from ..._model.values import failures
from ..._replay.calls import PendingStep
from ..._replay.divergence import Blocked
from ..._replay.execution import Execution
from ..._replay.script import Script
from ..._store import reads, turns
from ..._store.engines import SUSPECT_AFTER
from ..._store.rows import InboxItem, RunRow
from ..._store.seam import Sql
from ..._store.transaction import Changes
from ..._store.turns import Advance, Close, Park, Renew
from ..base.committer import Job
from ..base.environment import Alarm
from .agenda import Agenda, screened
from .crew import Crew
from .finale import finale
from .inbox import Inbox

if TYPE_CHECKING:
    from .worker import Worker

log = logging.getLogger("kit")

_CALLBACKS_PER_VISIT = 16
_TURNS_PER_COMMIT = 256


class Resident:
    def __init__(self, worker: "Worker", row: RunRow) -> None:
        self.row = row
        self.owned = self.scheduled = False
        self._worker = worker
        self._epoch = -1
        self._gone = False
        self._busy = False
        """A commit or a read is in flight."""
        self._begin_history(row, Inbox())

    def _begin_history(self, row: RunRow, mailbox: Inbox) -> None:
        self.workflow = self._worker.workflows[row.workflow]
        self.execution = Execution(row.id, self.workflow, partial(self._worker.intruded, row.id, row.seed))
        self._agenda = Agenda(mailbox)
        self._crew = Crew(self._worker.bench, row, self.execution, self._agenda, self)
        self._seed = row.seed
        self._needs_journal = True
        self._catching_up_to: int | None = None
        """Until it has had what was due by then, no step starts: one of those events may be its outcome."""
        self._void = False
        """It has blocked, and its execution is of no more use."""
        self._advance: Advance | None = None
        self._delivering: InboxItem | None = None
        self._alarm: Alarm | None = None
        self._wants_commit = self._wants_visit = False

    def wake(self) -> None:
        self._worker.schedule(self)

    def check(self) -> None:
        """Commit even with no new turn, which also tells for sure what other engines have done to the run."""
        self._wants_commit = True
        self.wake()

    def block(self, reason: str) -> None:
        self._next_advance().block = reason
        self._void = True
        if self._delivering and not self._delivering.seq and isinstance(self._delivering.event, Done | Retrying):
            self._agenda.outcomes.appendleft(self._delivering)
        self._delivering = None
        self.start_nothing_more()
        self.execution.unload()
        self.wake()

    def fault(self, error: BaseException) -> None:
        self._worker.give_up(self, error)

    async def journal(self) -> list[Turn]:
        return await self._worker.committer.read(reads.turns, self.row.pk)

    def start_nothing_more(self) -> None:
        self._crew.recall_unbegun()

    def drop(self) -> None:
        """Let go of the run, with no durable effect."""
        self._gone, self.owned = True, False
        self._unload()

    def _unload(self) -> None:
        self._crew.dismiss()
        self._set_alarm(None)
        self.execution.unload()

    # News from the store

    def update(self, row: RunRow, changes: Changes) -> bool:
        """Take in the run's state after a commit. Returns False if this copy is no longer any use."""
        ours = row.owner == self._worker.id
        if row.closed_at is not None or row.seed != self._seed:
            return False
        if self.owned and not (ours and row.epoch == self._epoch):
            return False
        changed = row.version != self.row.version
        if claimed := ours and not self.owned:
            self._claimed(row, changes)
        self.row, agenda = row, self._agenda
        if row.inbox_seq > agenda.mailbox.seen:
            agenda.mailbox.add_consecutive(changes.posted.get(row.pk, ()))
        agenda.horizon, agenda.suspended = changes.now, row.details.suspended
        if self.owned and (changed or claimed):
            if row.halted:
                self.start_nothing_more()
            self.wake()
        return True

    def _claimed(self, row: RunRow, changes: Changes) -> None:
        if row.epoch != self._epoch + 1:  # Another engine may have had it meanwhile.
            self._needs_journal, self._catching_up_to = True, changes.now
            if self._epoch >= 0:
                self._forget_all_but_the_turns(row)
        if not self.execution.length and (first := changes.first_turns.get(row.seed)):
            self.execution.load(Script([first]))
            self._needs_journal, self._catching_up_to = False, None
        self._epoch, self.owned = row.epoch, True
        self._worker.activated(self)

    def _forget_all_but_the_turns(self, row: RunRow) -> None:
        self._crew.dismiss()
        self._agenda = Agenda(Inbox())
        self._crew = Crew(self._worker.bench, row, self.execution, self._agenda, self)
        steps = {id: call for id, call in self.execution.pending.items() if isinstance(call, PendingStep)}
        self.execution.changed_steps |= steps

    def _committed(self, then: Park | Close | Renew | None, row: RunRow | None, changes: Changes) -> None:
        self._busy = False
        try:
            self._take_in_commit(then, row, changes)
        except Exception as error:
            self.fault(error)

    def _take_in_commit(self, then: Park | Close | Renew | None, row: RunRow | None, changes: Changes) -> None:
        if self._gone:
            return
        if row is None or not self._is_worth_keeping(then, row):
            self._worker.drop(self)
            return
        if then is not None:
            self.owned = False
            self._worker.parked(self)
        if type(then) is Renew:
            # Its unread signals stay, so that a deep inbox is not read again for each continuation.
            self._unload()
            self._agenda.mailbox.events.clear()
            self._begin_history(row, self._agenda.mailbox)
        crew = self._crew
        crew.approve()
        if not self.update(row, changes):
            self._worker.drop(self)
        elif self.owned:
            if not row.halted and not self._void:
                crew.act(may_start=not self._worker.stopping)
            if self._wants_visit or crew.approved or not crew.attempts:
                self.wake()

    def _is_worth_keeping(self, then: Park | Close | Renew | None, row: RunRow) -> bool:
        if row.closed_at is not None or (self._void and then is not None):
            return False
        return type(then) is not Renew or (not then.unread and row.workflow in self._worker.workflows)

    async def _load(self) -> None:
        row, mailbox, execution = self.row, self._agenda.mailbox, self.execution

        async def read(sql: Sql) -> tuple[Script, list[InboxItem]]:
            journal = await reads.turns(sql, row.pk, execution.length) if self._needs_journal else []
            behind = mailbox.seen < row.inbox_seq
            mail = await reads.inbox(sql, row.pk, mailbox.seen, row.inbox_seq) if behind else []
            return Script(journal, execution.length), mail

        try:
            script, mail = await self._worker.committer.read(read)
        except reads.Damaged as damage:
            self.block(str(damage))
        except StorageError:
            raise
        except Exception as error:
            self.fault(error)
        else:
            if execution.length and not self._gone and script.has_resume():
                self._unload()  # Turns that this copy has taken may no longer count.
                self._begin_history(row, Inbox())
                self._catching_up_to = self._worker.environment.now()
            else:
                execution.load(script)
                mailbox.add(mail, row.inbox_seq)
                self._needs_journal = False
        self._busy = False
        self.wake()

    # Taking turns

    def visit(self) -> None:
        """Do a small piece of work, and wake again if there is more."""
        self._wants_visit = self._busy
        if self._busy or not self.owned:
            return
        if not self._void and (self._needs_journal or self._agenda.mailbox.seen < self.row.inbox_seq):
            self._busy = True
            self._worker.spawn(self._load)
            return
        now = self._worker.environment.now()
        try:
            time_to_commit = self._void or self._take_turn(now)
            if time_to_commit and self.execution.successor is not None and not self._void:
                self._check_successor()
        except Blocked as reason:
            self.block(str(reason))
            return
        if time_to_commit:
            self._commit(now)
        else:
            self.wake()

    def _take_turn(self, now: int) -> bool:
        """Returns whether it is time to commit."""
        execution, worker, details = self.execution, self._worker, self.row.details
        if details.crashes >= SUSPECT_AFTER and not details.on_trial:
            self._next_advance().on_trial = worker.quarantine.admits(self, details.crashes - SUSPECT_AFTER)
            return True
        if execution.behind and not execution.replay():
            return False
        if self._delivering is not None:
            return self._keep(execution.proceed(_CALLBACKS_PER_VISIT))
        if self.row.halted or execution.ending is not None:
            return True
        if self._crew.approved and self._advance is None:
            self._crew.act(may_start=not worker.stopping)
            if self._crew.approved and not worker.stopping:
                return False
        if execution.started_at is None:
            timeout = details.timeout or self.workflow.timeout
            mail = InboxItem(0, now, Started(timeout if details.deadline is None else details.deadline - now))
        elif (next_mail := self._agenda.take(execution, now)) is not None:
            mail = next_mail
        else:
            if self._agenda.next_timer(execution)[0] > min(now, self._catching_up_to or 0):
                self._catching_up_to = None
            return True
        self._delivering = mail
        if execution.length >= worker.history_limit // 10:
            self._check_history_length()
        if (event := screened(mail.event, execution)) is None:
            self._consume(mail)
            return False
        return self._keep(execution.deliver(event, now, _CALLBACKS_PER_VISIT))

    def _check_successor(self) -> None:
        try:
            self._worker.settings.check_no_namesake(self.execution.successor_program)
        except UsageError as error:
            raise Blocked(f"it cannot continue as new: {error}") from None

    def _check_history_length(self) -> None:
        length, limit = self.execution.length, self._worker.history_limit
        advice = "make a long loop call kit.continue_as_new()"
        if length >= limit:
            raise Blocked(f"its history has reached {limit:,} checkpoints. Raise Engine(history_limit=), and {advice}.")
        if length == limit // 10:
            message = "run %r has %d checkpoints and will block at %d; %s"
            log.warning(message, self.row.id, length, limit, advice, extra={"run_id": self.row.id})

    def _keep(self, turn: Turn | None) -> bool:
        """Add the turn, if it is over, to the next commit. Returns whether it is time for that."""
        if turn is None or self._delivering is None:
            return False
        execution, advance, agenda = self.execution, self._next_advance(), self._agenda
        if not advance.turns:
            advance.first_seq = execution.seq
        turn.seen = agenda.mailbox.seen
        advance.turns.append(encode(turn))
        self._consume(self._delivering)
        if self._crew.published or execution.effects:
            advance.effects = [*advance.effects, *self._crew.take_published(), *execution.effects]
            execution.effects.clear()
        if type(turn.event) is SetAside:
            self._report(turn.event, advance)
        if turn.ended or len(advance.turns) >= _TURNS_PER_COMMIT:
            self._wants_visit = True
            return True
        return self._catching_up_to is None and not agenda.has_mail(execution)

    def _consume(self, mail: InboxItem) -> None:
        self._delivering = None
        if mail.seq:
            advance = self._next_advance()
            advance.consumed = [*advance.consumed, mail]
        if type(mail.event) is Done or type(mail.event) is Retrying:
            self._crew.reported(mail.event.call)

    def _report(self, aside: SetAside, advance: Advance) -> None:
        log.warning("run %r set a message aside: %s", self.row.id, aside.reason, extra={"run_id": self.row.id})
        if (key := aside.message.reply_key) is not None:
            rejection = Reply(aside.message.name, key, failures.failed(PayloadError(aside.reason)))
            advance.effects = [*advance.effects, rejection]

    # Committing

    def _next_advance(self) -> Advance:
        if self._advance is None:
            self._advance = Advance(self.row.id, self._seed, self._epoch)
        return self._advance

    def _commit(self, now: int) -> None:
        advance, crew, worker = self._next_advance(), self._crew, self._worker
        self._advance = None
        if crew.published and (self._wants_commit or not crew.attempts):
            advance.effects = [*advance.effects, *crew.take_published()]
        if self.execution.ending is not None and not self._void:
            advance.then = finale(
                self.execution, worker.workflows, self.row, self._agenda.deadline(self.execution), now
            )
        elif self._void or self.row.halted:
            # It starts nothing, but its steps under way finish and are not lost.
            advance.stash = [mail.event for mail in self._agenda.outcomes]
            self._agenda.outcomes.clear()
            advance.then = None if crew.attempts else Park(now, None, self._agenda.mailbox.seen)
        elif self.row.details.crashes < SUSPECT_AFTER or self.row.details.on_trial:
            advance.then = self._plan(now)
        if advance.then is None and (hold_up := crew.hold_up()) != (self.row.details.waiting_on or ""):
            advance.waiting_on = None if self.row.halted else hold_up
        if advance.turns or self._wants_commit or not advance.is_empty:
            self._wants_commit, self._busy = False, True
            work = partial(turns.advance, advance, worker.settings.check_start)
            worker.committer.submit(Job(work, advance.touches(), partial(self._committed, advance.then)))
        elif crew.held:
            crew.approve()
            self.wake()

    def _plan(self, now: int) -> Park | None:
        """Sort out the steps that changed, then either park the run or set its alarm."""
        execution, agenda, crew = self.execution, self._agenda, self._crew
        if agenda.backoffs:
            agenda.recall_due_retries(execution, now)
        if self._catching_up_to is None:
            crew.hold_changed_steps(now)
        wake_at = agenda.wake_at(execution)
        if not (crew.held or crew.attempts or crew.approved or execution.changed_steps or agenda.has_mail(execution)):
            self._set_alarm(None)
            return Park(wake_at, agenda.waiting_on(execution), agenda.mailbox.seen)
        if (wake_at is not None and wake_at <= now) or self._catching_up_to is not None:
            self._wants_commit = self._wants_visit = True  # A commit moves the horizon.
        elif wake_at is not None or self._alarm is not None:
            self._set_alarm(wake_at)
        return None

    def _set_alarm(self, when: int | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = None if when is None else self._worker.environment.call_at(when, self.wake)
