"""Races have the same winners after a crash."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

import kit
from kit.testing import Sandbox

from ..support import HOUR, ROOT
from .common import echo, go


def run_victim(folder, name, hash_seed):
    return subprocess.run(
        [sys.executable, "-m", "tests.replay.victim", str(folder), name],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
        timeout=60,
    )


def kill_and_finish(folder, name):
    """The result, and the steps that began before and after the kill."""
    killed = run_victim(folder, name, 1)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    finished = run_victim(folder, name, 2)
    assert (finished.returncode, finished.stderr) == (0, "")
    *later, result = map(json.loads, finished.stdout.splitlines())
    return result, list(map(json.loads, killed.stdout.splitlines())), later


def test_each_call_of_one_step_keeps_its_own_result_when_speeds_reverse(tmp_path):
    result, before, later = kill_and_finish(tmp_path, "two_branches")
    assert result == [["A1", "A2"], ["B1", "B2"]]
    assert sorted(before) == ["a1", "a2", "b1"]
    assert sorted(later) == ["a2", "b1", "b2"]


@pytest.mark.parametrize("name", ["by_wait", "by_as_completed", "by_bare_as_completed"])
def test_the_order_before_a_kill_is_a_prefix_of_the_final_order(tmp_path, name):
    result, before, later = kill_and_finish(tmp_path, name)
    followed = [entry["follow"] for entry in before if "follow" in entry]
    assert len(followed) == 5
    assert result[:5] == followed
    assert sorted(result) == list(range(10))
    assert {entry["fetch"] for entry in later if "fetch" in entry} == set(result[5:])
    assert [entry["follow"] for entry in later if "follow" in entry] == result[4:]


@kit.workflow
async def signal_or_timer():
    racers = [asyncio.create_task(go.receive(), name="signal"), asyncio.create_task(asyncio.sleep(HOUR), name="timer")]
    done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    winners = await echo([task.get_name() for task in done])
    await asyncio.sleep(3 * HOUR)
    return winners


@kit.workflow
async def signal_or_timeout():
    try:
        async with asyncio.timeout(HOUR):
            await go.receive()
        winner = "signal"
    except TimeoutError:
        winner = "timer"
    await asyncio.sleep(3 * HOUR)
    return [winner]


@pytest.mark.parametrize("flow", [signal_or_timer, signal_or_timeout])
@pytest.mark.parametrize(("sent_after", "winner"), [(HOUR - 1, "signal"), (HOUR + 1, "timer")])
async def test_the_winner_stands_when_both_are_due_on_replay(flow, sent_after, winner):
    async with Sandbox([flow]) as box:
        run = await box.start(flow())
        await box.advance(sent_after)
        await run.send(go)
        await box.advance(2 * HOUR)
        await box.crash()
        assert await box.finish(run) == [winner]
