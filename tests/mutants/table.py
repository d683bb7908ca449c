"""Each mutant breaks one part of a guarantee in docs/guarantees.md. When the code moves, aim its mutant again."""

from typing import NamedTuple


class Mutant(NamedTuple):
    guarantee: int
    broken: str
    file: str
    old: str
    """Text that occurs exactly once in the file."""
    new: str
    test: str
    """A pytest id. If it has several cases, one of them must fail."""
    failure: str
    """A regular expression for the type and text of the exception with which the test must fail."""


MUTANTS = [
    Mutant(
        1,
        "a start is acknowledged before its commit",
        file="kit/_engine/client/run.py",
        old="await client.committer.write(\n            lambda tx: lifecycle.start(",
        new=(
            "(lambda *job, size: asyncio.ensure_future(client.committer.write(*job)))(\n"
            "            lambda tx: lifecycle.start("
        ),
        test="tests/guarantees/test_acknowledgements.py::test_it_survives_a_kill_that_comes_at_once[sqlite-start]",
        failure="the acknowledged start was lost",
    ),
    Mutant(
        1,
        "a signal is acknowledged before its commit",
        file="kit/_engine/client/run.py",
        old='await self._write("run.send()",',
        new='(lambda *job: asyncio.ensure_future(self._write(*job)))("run.send()",',
        test="tests/guarantees/test_acknowledgements.py::test_it_survives_a_kill_that_comes_at_once[postgres-signal]",
        failure="the acknowledged signal was lost",
    ),
    Mutant(
        1,
        "a cancel is acknowledged before its commit",
        file="kit/_engine/client/run.py",
        old='await self._write("run.cancel()", lifecycle.cancel)',
        new='asyncio.ensure_future(self._write("run.cancel()", lifecycle.cancel))',
        test="tests/guarantees/test_acknowledgements.py::test_it_survives_a_kill_that_comes_at_once[sqlite-cancel]",
        failure="the acknowledged cancel was lost",
    ),
    Mutant(
        1,
        "a COMMIT that fails is acknowledged",
        file="kit/_store/postgres/writer.py",
        old="await self._commit(sql)",
        new="with suppress(asyncpg.PostgresError):\n            await self._commit(sql)",
        test="tests/guarantees/test_acknowledgements.py::test_a_write_that_fails_is_not_acknowledged[postgres]",
        failure="DID NOT RAISE.*StorageError",
    ),
    Mutant(
        1,
        "SQLite does not sync each commit",
        file="kit/_store/sqlite.py",
        old="'FULL' if",
        new="'NORMAL' if",
        test="tests/guarantees/test_acknowledgements.py::test_sqlite_syncs_each_commit_unless_told_otherwise[default]",
        failure="it commits with synchronous='NORMAL'",
    ),
    Mutant(
        1,
        "SQLite does not flush a Mac's disk cache",
        file="kit/_store/sqlite.py",
        old="fullfsync = {int(self._durability == 'full')}",
        new="fullfsync = 0",
        test="tests/guarantees/test_acknowledgements.py::test_sqlite_syncs_each_commit_unless_told_otherwise[default]",
        failure="it commits with .* fullfsync=0",
    ),
    Mutant(
        1,
        "PostgreSQL's synchronous_commit is left off",
        file="kit/_store/postgres/writer.py",
        old="statements.append(_SET_DURABILITY[self._server.durability])",
        new="pass",
        test=(
            "tests/postgres/test_urls.py::"
            "test_commits_are_as_durable_as_asked_whatever_the_servers_default[off-full-on]"
        ),
        failure=r"assert \[\('off',\)\] == \[\('on',\)\]",
    ),
    Mutant(
        2,
        "checkpoints are not written",
        file="kit/_store/turns.py",
        old="tx.write(APPEND_TURN, row.pk, seq, turn)",
        new="pass",
        test=(
            "tests/guarantees/test_checkpoints.py::"
            "test_after_a_kill_only_the_step_in_flight_runs_again_and_with_its_key[sqlite]"
        ),
        failure="a checkpointed step ran again",
    ),
    Mutant(
        2,
        "a step that ends during a pause is forgotten",
        file="kit/_store/turns.py",
        old="for event in change.stash:",
        new="for event in ():",
        test="tests/behaviour/test_life_cycle.py::test_pause_starts_nothing_and_loses_nothing[sqlite]",
        failure="assert 2 == 1",
    ),
    Mutant(
        2,
        "the idempotency key changes with the owner",
        file="kit/_engine/worker/attempt.py",
        old='f"key/{self.pending.issued.id}"',
        new='f"key/{self.pending.issued.id}/{self._row.epoch}"',
        test=(
            "tests/guarantees/test_checkpoints.py::"
            "test_after_a_kill_only_the_step_in_flight_runs_again_and_with_its_key[sqlite]"
        ),
        failure="the step ran again under another key",
    ),
    Mutant(
        3,
        "a step starts before the turn that issued it commits",
        file="kit/_engine/worker/run_machine.py",
        old="self._in_flight = advance",
        new="self._in_flight = advance; self.steps.released += self._carried; self._carried = (); self.steps.act()",
        test="tests/guarantees/test_checkpoints.py::test_a_step_waits_for_the_commit_of_the_one_before[sqlite]",
        failure="a step started ahead of its commit",
    ),
    Mutant(
        3,
        "a result is announced before its commit",
        file="kit/_engine/base/committer.py",
        old="await claims.settle(tx)",
        new=(
            "await claims.settle(tx)\n"
            "        if tx.changes.endings:\n"
            "            self._on_commit(tx.changes, time.perf_counter())"
        ),
        test="tests/guarantees/test_checkpoints.py::test_a_result_waits_for_its_commit[postgres]",
        failure="the result was shown ahead of its commit",
    ),
    Mutant(
        4,
        "replay does not check its calls",
        file="kit/_replay/execution.py",
        old="divergence.check(self, turn, self.output.calls)",
        new="pass",
        test="tests/guarantees/test_replay.py::test_a_run_blocks_if_replay_makes_another_call[another step]",
        failure="the run went on",
    ),
    Mutant(
        4,
        "replay does not check a step's arguments",
        file="kit/_replay/divergence.py",
        old="unchecked or twin.fingerprint == call.fingerprint",
        new="True",
        test="tests/guarantees/test_replay.py::test_a_run_blocks_if_replay_makes_another_call[other arguments]",
        failure="the run went on",
    ),
    Mutant(
        4,
        "replay gives outcomes in the order of their calls",
        file="kit/_replay/execution.py",
        old="self._script[:0] = reversed(script.turns)",
        new='self._script[:0] = sorted(script.turns, key=lambda it: getattr(it[1].event, "call", ""))[::-1]',
        test="tests/guarantees/test_replay.py::test_a_race_has_the_same_winner_after_a_crash[sqlite]",
        failure="the race had another winner on replay",
    ),
    Mutant(
        5,
        "a waiting run loses its timer",
        file="kit/_store/turns.py",
        old="tx.wake(row, park.wake_at)",
        new="pass",
        test="tests/guarantees/test_replay.py::test_a_timer_fires_once_and_on_time_across_crashes[sqlite]",
        failure="the timer did not fire",
    ),
    Mutant(
        5,
        "a timer's callback runs twice",
        file="kit/_replay/events.py",
        old="loop.invoke(timer.handle)",
        new="loop.invoke(timer.handle); loop.invoke(timer.handle)",
        test="tests/guarantees/test_replay.py::test_a_timer_fires_once_and_on_time_across_crashes[sqlite]",
        failure="the timer fired twice",
    ),
    Mutant(
        5,
        "a signal stays in the inbox once received",
        file="kit/_store/turns.py",
        old="tx.write(_CONSUME, row.pk, item.seq)",
        new="pass",
        test=(
            "tests/guarantees/test_replay.py::test_a_signal_that_was_received_does_not_come_again_after_a_crash[sqlite]"
        ),
        failure="a signal came twice",
    ),
    Mutant(
        5,
        "a signal that races a park wakes nothing",
        file="kit/_store/turns.py",
        old="if row.inbox_seq > park.seen:",
        new="if False:",
        test="tests/simulation/test_simulation.py::test_the_guarantees_hold",
        failure=r"it is waiting \(signal 'item'\)",
    ),
    Mutant(
        5,
        "replay starts a child again",
        file="kit/_replay/state.py",
        old="if self.live:\n            self.output.effects.append(effect)",
        new=(
            "self.loop.when_idle.append(\n"
            "            lambda once=[effect]: self.live and once and self.output.effects.append(once.pop())\n"
            "        )"
        ),
        test="tests/guarantees/test_replay.py::test_a_child_starts_once_and_reports_once[sqlite]",
        failure="the child was started again",
    ),
    Mutant(
        5,
        "a parent is not told of its child's end",
        file="kit/_store/lifecycle.py",
        old="tx.post(waiting, Done(awaiter.call, ending))",
        new="pass",
        test="tests/guarantees/test_replay.py::test_a_child_starts_once_and_reports_once[sqlite]",
        failure="the child's result did not arrive",
    ),
    Mutant(
        6,
        "the epoch is not checked, on SQLite",
        file="kit/_store/turns.py",
        old=" or row.epoch != change.epoch",
        new="",
        test=(
            "tests/guarantees/test_ownership.py::"
            "test_a_stale_write_is_refused_while_another_engine_is_in_the_same_step[sqlite-taken over]"
        ),
        failure="the stale owner's write was accepted",
    ),
    Mutant(
        6,
        "the epoch is not checked, on PostgreSQL",
        file="kit/_store/turns.py",
        old=" or row.epoch != change.epoch",
        new="",
        test=(
            "tests/guarantees/test_ownership.py::"
            "test_a_stale_write_is_refused_while_another_engine_is_in_the_same_step[postgres-taken over]"
        ),
        failure="the stale owner's write was accepted",
    ),
    Mutant(
        6,
        "the epoch is not checked, in the simulation",
        file="kit/_store/turns.py",
        old=" or row.epoch != change.epoch",
        new="",
        test="tests/simulation/test_simulation.py::test_the_guarantees_hold",
        failure="ran again after the execution that was checkpointed",
    ),
    Mutant(
        6,
        "the seed is not checked",
        file="kit/_store/turns.py",
        old=" or row.seed != change.seed",
        new="",
        test=(
            "tests/guarantees/test_ownership.py::"
            "test_a_stale_write_is_refused_while_another_engine_is_in_the_same_step[sqlite-replaced]"
        ),
        failure="the stale owner's write was accepted",
    ),
    Mutant(
        6,
        "a signal offers an owned run to other engines",
        file="kit/_store/transaction.py",
        old="if row.owner is None and not row.halted:",
        new="if not row.halted:",
        test=(
            "tests/guarantees/test_ownership.py::test_a_signal_does_not_hand_an_executing_run_to_another_engine[sqlite]"
        ),
        failure="is running, from which there is no move 'claim'",
    ),
    Mutant(
        7,
        "an engine that stops cancels its runs",
        file="kit/_store/engines.py",
        old="for row in await _deregister(tx, engine):",
        new="for row in await _deregister(tx, engine):\n        await lifecycle.cancel(tx, row.id)",
        test="tests/guarantees/test_harmlessness.py::test_an_engine_may_stop_in_the_middle_of_a_step[sqlite]",
        failure="stopping left the run cancelled",
    ),
    Mutant(
        7,
        "a checkpoint that is refused fails its run",
        file="kit/_store/turns.py",
        old="    for item in change.consumed:",
        new=(
            "    try:\n"
            "        await tx.flush()\n"
            "    except Exception as error:\n"
            "        await lifecycle.close(tx, row, failures.failed(error))\n"
            "        return row\n"
            "    for item in change.consumed:"
        ),
        test="tests/guarantees/test_harmlessness.py::test_a_checkpoint_may_be_refused_for_a_while[sqlite]",
        failure="the fault left the run failed",
    ),
    Mutant(
        7,
        "unloading a run fails it",
        file="kit/_engine/worker/worker.py",
        old="if run.execution.waits_for_thread():",
        new="if True:",
        test="tests/behaviour/test_runs.py::test_a_waiting_run_leaves_memory_and_comes_back",
        failure="RunClosed: run .* is failed",
    ),
    Mutant(
        8,
        "a natively encoded value is not compared",
        file="kit/_model/values/codec.py",
        old="check_same(value, back := self._decode(payload))",
        new="back = self._decode(payload)",
        test=(
            "tests/values/test_value_rule.py::test_what_would_change_is_refused_without_a_retry[tuple for a list-False]"
        ),
        failure=r"isinstance\(\[1\], .*PayloadError",
    ),
    Mutant(
        8,
        "a tagged value is not compared",
        file="kit/_model/values/codec.py",
        old="check_same(value, back := self._check_fits(payload))",
        new="back = self._check_fits(payload)",
        test=(
            "tests/values/test_value_rule.py::test_what_would_change_is_refused_without_a_retry[tuple for a list-False]"
        ),
        failure=r"isinstance\(\[1\], .*PayloadError",
    ),
    Mutant(
        8,
        "a long list is compared only by its length",
        file="kit/_model/values/compare.py",
        old=" and _all_same(list(given), list(back), depth + 1):",
        new=":",
        test=(
            "tests/values/test_value_rule.py::test_what_would_change_is_refused_without_a_retry[tuple for a list-True]"
        ),
        failure=r"isinstance\(\[\[1\], .*PayloadError",
    ),
]
