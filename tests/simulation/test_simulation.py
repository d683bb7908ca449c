import functools
import itertools
import re

import msgspec
import pytest

from kit._store import lifecycle, turns

from ..support import orders
from .simulate import simulate

SEEDS = range(12)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guarantees_hold(seed):
    report = simulate(seed).report
    assert report.steps - report.shipments > 50


def test_a_seed_plays_the_same_way_every_time():
    first, second = simulate(100), simulate(100)
    assert first.ledger.noted == second.ledger.noted


def test_crashes_catch_steps_in_flight_and_commits_fail_during_a_backlog():
    assert any(
        it.report.rerun_in_flight and it.disk.failed_commits and it.report.shipments > orders.BURST
        for it in map(simulate, SEEDS)
    )


def fails_with(message, patch):
    """Checks that the audit reports `message` after `patch(broken=True)`.

    A patch that merely crashes would fail the audit too. So the same seed must pass after `patch(broken=False)`,
    which takes the same path but does no harm.
    """
    for seed in SEEDS:
        patch(broken=True)
        try:
            simulate(seed)
        except AssertionError as failure:
            if re.search(message, str(failure)):
                patch(broken=False)
                simulate(seed)
                return
    pytest.fail(f"no seed reported {message!r}")


def test_it_fails_without_fencing(monkeypatch):
    advance = turns.advance

    async def unfenced(change, check_child, tx, *, broken):
        row = await tx.get(change.run_id)
        return await advance(msgspec.structs.replace(change, epoch=(row if broken else change).epoch), check_child, tx)

    def patch(broken):
        monkeypatch.setattr(turns, "advance", functools.partial(unfenced, broken=broken))

    fails_with("ran again after the execution that was checkpointed", patch)


def test_it_fails_if_a_signal_is_dropped(monkeypatch):
    deliver = lifecycle.deliver

    def patch(broken):
        count = itertools.count(1)

        async def lossy(tx, row, keyed):
            dropped = next(count) % 20 == 0 and broken
            return dropped or await deliver(tx, row, keyed)

        monkeypatch.setattr(lifecycle, "deliver", lossy)

    fails_with(r"signal \d was acknowledged, but never arrived", patch)


def test_it_fails_if_a_signal_that_races_a_park_wakes_nothing(monkeypatch):
    park = turns._park

    def patch(broken):
        def heedless(tx, row, it):
            park(tx, row, msgspec.structs.replace(it, seen=row.inbox_seq if broken else it.seen))

        monkeypatch.setattr(turns, "_park", heedless)

    fails_with(r"it is waiting \(signal 'item'\)", patch)
