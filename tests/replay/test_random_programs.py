"""Random programs, crashed at random commits. Set KIT_TEST_SEEDS to try more of them."""

import contextlib
import os
from random import Random

import pytest

import kit
from kit._store.seam import Unavailable
from kit.testing import Sandbox

from .programs import executions, generate, interpret, poke, seen


class UnluckySandbox(Sandbox):
    """While it has `crashes` left, any commit may have one just before or just after it."""

    def __init__(self, random, *args, **options):
        super().__init__(*args, **options)
        self.random, self.crashes = random, 0
        self._environment.instrument = self._instrument

    def _instrument(self, database):
        transact = database.transact

        async def crashing(work):
            if self._crashed():
                raise Unavailable
            result = await transact(work)
            self._crashed()
            return result

        database.transact = crashing
        return database

    def _crashed(self):
        if not self.crashes or self.random.random() > 0.07:
            return False
        self.crashes -= 1
        self._environment.controls.crash(restart=True)
        return True


async def play(box, random):
    """Start a program, disturb it, and see it and its children to their ends."""
    run = await box.start(interpret(generate(random)), id="root")
    for number in range(random.randint(0, 4)):
        await box.advance(random.choice([0, 1, 1, 2]))
        with contextlib.suppress(kit.RunClosed):
            await (run.cancel() if random.random() < 0.15 else run.send(poke, number))
    await box.advance(1000)
    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("KIT_TEST_SEEDS", 120))))
async def test_results_and_order_hold_and_no_checkpointed_step_runs_again(seed):
    executions.clear()
    async with UnluckySandbox(Random(f"crashes {seed}"), [interpret], seed=seed) as box:
        box.crashes = 3  # One more in a row would block the run, as the likely cause.
        await play(box, Random(seed))
        box.crashes = 0
        for info in await box.engine.list(limit=1000):
            assert info.status in ("completed", "cancelled", "terminated"), info.error or info.waiting_on
            run = await box.engine.get(info.id)
            if info.status == "completed":
                assert await run.result() == [entry.value async for entry in run.stream(seen)]
            for checkpoint in await run.history():
                if checkpoint.kind == "step" and checkpoint.value:
                    _, key, count = checkpoint.value
                    assert executions[key] == count
