import itertools

import msgspec
import pytest

from kit._store import lifecycle, turns

from .simulate import simulate

SEEDS = range(12)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guarantees_hold(seed):
    assert simulate(seed).report.steps > 50


def test_a_seed_plays_the_same_way_every_time():
    first, second = simulate(100), simulate(100)
    assert first.ledger.noted == second.ledger.noted


def test_crashes_catch_steps_in_flight_and_commits_fail():
    assert any(it.report.rerun_in_flight and it.disk.failed_commits for it in map(simulate, SEEDS))


def fails_with(message):
    with pytest.raises(AssertionError, match=rf"(?s)seed \d+ failed.*{message}"):
        for seed in SEEDS:
            simulate(seed)


def test_it_fails_without_fencing(monkeypatch):
    advance = turns.advance

    async def unfenced(tx, change, served):
        row = await tx.get(change.run_id)
        return await advance(tx, msgspec.structs.replace(change, epoch=row.epoch), served)

    monkeypatch.setattr(turns, "advance", unfenced)
    fails_with("(ran again|it is running)")


def test_it_fails_if_a_signal_is_dropped(monkeypatch):
    deliver, count = lifecycle.deliver, itertools.count(1)

    async def lossy(tx, row, letter):
        if next(count) % 20:
            await deliver(tx, row, letter)

    monkeypatch.setattr(lifecycle, "deliver", lossy)
    fails_with("was acknowledged, but never arrived")


def test_it_fails_if_a_signal_that_races_a_park_wakes_nothing(monkeypatch):
    park = turns._park
    monkeypatch.setattr(turns, "_park", lambda tx, row, it: park(tx, row, msgspec.structs.replace(it, seen=2**62)))
    fails_with("it is waiting")
