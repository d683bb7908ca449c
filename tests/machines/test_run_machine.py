import asyncio

import pytest
import tenacity

import kit
from kit._engine.worker import orders
from kit._engine.worker.run_machine import RunMachine
from kit._model.records import Cancelled, Created, Done, Ending, Failure, Retrying, Status, Turn, decode_turn
from kit._model.values.codec import UNTYPED
from kit._replay.script import Script
from kit._store.rows import Details, InboxItem, RunRow
from kit._store.transaction import Changes
from kit._store.turns import Close, GiveBack, Park

ENGINE, NOW, SECOND = 7, 10**15, 10**6


@kit.step(retry=tenacity.Retrying())
async def charge() -> None: ...


@kit.workflow
async def order() -> None:
    await charge()
    await asyncio.sleep(60)


class Driver:
    """Stands in for the worker and the store."""

    def __init__(self, journal=None, **details):
        details = Details(original_workflow="order", admitted=True, begun=True, **details)
        self.row = RunRow(1, "id", "order", "default", None, 0, None, NOW, Status.RUNNING, "seed", 1, ENGINE, 1)
        self.row.details, self.journal = details, [Turn(NOW, Created("order", {}, "seed"))]
        self.run = RunMachine(self.row, ENGINE, kit.Engine(":memory:", [order])._settings, None)
        self.claimed = self.tell(
            "changed", self.row, Changes(NOW, first_turns={} if journal else {"seed": self.journal[0]})
        )

    def tell(self, input, *args, now=NOW):
        """The orders that follow, by their type."""
        getattr(self.run, input)(*args)
        while self.run.state in ("replaying", "turning"):
            self.run.visit(now)
        given = {type(it): it for it in self.run.orders}
        self.run.orders.clear()
        if orders.Commit in given:
            self.advance = given[orders.Commit].advance
            self.journal += map(decode_turn, self.advance.turns)
        return given

    def changing(self, post=None, **fields):
        self.row = self.row.copy()
        for name, value in fields.items():
            setattr(self.row if hasattr(self.row, name) else self.row.details, name, value)
        self.row.inbox_seq += post is not None
        return self.row, Changes(NOW, posted={1: [InboxItem(self.row.inbox_seq, NOW, post)] if post else []})

    def commit(self, **fields):
        return self.tell("committed", *self.changing(**fields))

    def queue(self):
        self.step = self.commit()[orders.Queue].step
        return self

    def start(self):
        assert self.queue().tell("granted", self.step).keys() == {orders.Start}
        return self

    def done(self):
        return Done(self.step.issued.id, Ending(Status.COMPLETED, UNTYPED.encode(None)), 1, NOW)


def test_a_step_is_queued_only_by_the_answer_to_its_commit():
    it = Driver()
    assert it.claimed.keys() == {orders.Own, orders.Commit} and it.run.state == "committing"
    assert it.commit().keys() == {orders.Queue} and it.run.state == "working"


def test_the_commit_that_leaves_nothing_to_do_parks_the_run():
    it = Driver().start()
    it.tell("outcome", it.step, it.done(), False, NOW)
    assert type(it.advance.then) is Park and it.advance.then.wake_at == NOW + 60 * SECOND
    assert it.commit(owner=None).keys() == {orders.Keep} and it.run.state == "parked"

    row, _ = it.changing(owner=ENGINE, epoch=2)
    later = NOW + 60 * SECOND
    assert it.tell("changed", row, Changes(later), now=later).keys() == {orders.Own, orders.Commit}  # With no load.
    assert type(it.advance.then) is Close
    assert it.commit(owner=None, closed_at=later).keys() == {orders.Drop} and it.run.state == "gone"


def test_a_parked_run_that_another_engine_has_had_loads_what_is_new():
    it = Driver().start()
    it.tell("outcome", it.step, it.done(), False, NOW)
    it.commit(owner=None)
    assert it.tell("changed", *it.changing(owner=ENGINE, epoch=3))[orders.Load].first_turn == 3


@pytest.mark.parametrize("change", [{"epoch": 2}, {"owner": 8}, {"closed_at": NOW}, {"seed": "another"}])
def test_a_run_that_is_lost_abandons_its_attempts(change):
    it = Driver().start()
    assert it.tell("changed", *it.changing(**change)).keys() == {orders.Discard, orders.Drop}


def test_a_refused_commit_releases_nothing():
    assert Driver().tell("committed", None, Changes(NOW)).keys() == {orders.Drop}


def test_a_step_is_stopped_only_once_the_cancel_has_committed():
    it = Driver().start()
    assert it.tell("changed", *it.changing(Cancelled())).keys() == {orders.Commit}
    assert it.commit().keys() == {orders.Stop} and it.run.steps.states == {it.step: "stopping"}


def test_a_queued_step_is_stopped_without_an_attempt():
    it = Driver().queue()
    it.tell("changed", *it.changing(Cancelled()))
    assert it.commit().keys() == {orders.Discard, orders.Commit}
    assert it.advance.then.ending.status is Status.CANCELLED


def test_a_paused_run_keeps_its_outcome_in_the_inbox_and_takes_no_turn():
    it = Driver().start()
    assert it.tell("changed", *it.changing(status=Status.PAUSED)) == {} and it.run.state == "draining"
    it.tell("outcome", it.step, it.done(), False, NOW)
    assert (it.advance.turns, it.advance.stash, type(it.advance.then)) == ([], [it.done()], Park)


def test_a_step_whose_outcome_is_in_the_inbox_is_not_started_again():
    first = Driver().start()
    it = Driver(journal=True)
    load = it.claimed[orders.Load]
    given = it.tell("loaded", load, Script(first.journal), [InboxItem(1, NOW, first.done())], NOW)
    assert given.keys() == {orders.Commit} and type(it.advance.then) is Park


def test_a_retry_waits_for_the_thread_that_timed_out():
    it = Driver().start()
    it.tell("outcome", it.step, Retrying(it.step.issued.id, Failure([("m", "E")], ""), 1, NOW, NOW), True, NOW)
    assert [wait.kind for wait in it.advance.held_up.waits] == ["overrun"]
    assert it.commit(waits=it.advance.held_up.waits) == {}
    it.tell("thread_ended", it.step)
    assert it.commit(waits=()).keys() == {orders.Queue}


def test_a_stalled_run_says_that_it_no_longer_is_before_its_step_starts():
    it = Driver().queue()
    it.tell("queued", it.step, "thread")
    it.tell("stall", NOW)
    it.commit(stalled_at=NOW, waits=it.advance.held_up.waits)
    assert it.tell("granted", it.step).keys() == {orders.Commit} and it.advance.held_up.stalled_at is None
    assert it.commit(stalled_at=None, waits=()).keys() == {orders.Start}


def test_a_run_that_has_done_nothing_is_given_back_untouched():
    it = Driver().queue()
    assert it.tell("give_back", NOW).keys() == {orders.Discard, orders.Commit}
    assert type(it.advance.then) is GiveBack and it.advance.then.is_untouched


def test_a_suspect_stores_its_trial_before_it_loads():
    it = Driver(journal=True, crashes=2)
    assert it.claimed.keys() == {orders.Own, orders.AwaitTrial}
    assert it.tell("tried")[orders.Commit].advance.on_trial
    assert it.commit(on_trial=True).keys() == {orders.Load}


def test_a_move_that_is_not_in_a_table_raises():
    it = Driver().start()
    with pytest.raises(AssertionError, match="is running, and cannot start"):
        it.run.granted(it.step)
    it.tell("lost")
    with pytest.raises(AssertionError, match="from gone to committing"):
        it.run.stall(NOW)
