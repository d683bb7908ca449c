import asyncio
import random
import re
import time

import pytest

import kit
from kit.testing import CrashReport, Sandbox, crash_everywhere, replay

from ..behaviour.common import echo, note, number
from ..support import HOUR


@kit.workflow
async def job() -> str:
    await kit.sleep(HOUR)
    return f"{await note('a')} {await echo('b')} {await number.receive()} {kit.uuid()}"


async def scenario(box):
    run = await box.start(job())
    await run.send(number, 3)
    return await box.finish(run)


async def test_a_sound_workflow_survives_every_crash():
    report = await crash_everywhere(scenario, workflows=[job, echo])
    assert report.result.startswith("a b 3")
    assert report.points >= 14
    assert report.repeated == {"note"}


async def test_a_step_that_is_not_idempotent_is_caught_and_the_point_can_be_rerun():
    charges = []

    async def charging(box):
        charges.clear()
        await box.run(echo("x"))
        return len(charges)

    options = {"workflows": [echo], "mocks": {note: lambda text: charges.append(text) or text}}
    with pytest.raises(AssertionError, match=r"just before commit \d+ .*returned 2 instead of 1") as raised:
        await crash_everywhere(charging, **options)
    point = re.search(r"only='(.*)'", str(raised.value))[1]
    with pytest.raises(AssertionError, match=point):
        await crash_everywhere(charging, only=point, **options)
    assert (await crash_everywhere(charging, only="after 1", **options)).points == 1


async def test_the_speed_of_threads_does_not_change_the_crash_points():
    delays = random.Random(1)

    @kit.step
    def threaded(n: int) -> int:
        time.sleep(delays.uniform(0, 0.004))
        return n

    @kit.workflow
    async def side_by_side() -> str:
        return await note(str(await asyncio.gather(*map(threaded, range(4)))))

    reports = [await crash_everywhere(lambda box: box.run(side_by_side()), [side_by_side]) for _ in range(5)]
    assert reports == [CrashReport("[0, 1, 2, 3]", 8, {"threaded", "note"})] * 5


async def test_a_saved_history_checks_code_and_runs_no_step(tmp_path):
    path = tmp_path / "history.json"
    async with Sandbox([echo]) as box:
        history = await (await box.start(echo("x"))).history()
    history.save(path)
    assert kit.History.load(path) == history

    @kit.step(name="note")
    async def forbidden(text: str) -> str:
        raise AssertionError

    @kit.workflow(name="echo")
    async def moved(text: str) -> str:
        return await forbidden(text)

    @kit.workflow(name="echo")
    async def changed(text: str) -> str:
        return await note(text.upper())

    await replay(path, workflows=[moved])
    with pytest.raises(kit.RunBlocked, match="checkpoint 1 recorded step note"):
        await replay(history, workflows=[changed])
    with pytest.raises(kit.UsageError, match="add it to workflows"):
        await replay(history, workflows=[job])
    path.write_text("{}")
    with pytest.raises(kit.UsageError, match="not a history"):
        await replay(path, workflows=[echo])


async def test_crashes_need_a_fresh_database_for_each_try(sqlite_path):
    with pytest.raises(kit.UsageError, match="drop database="):
        await crash_everywhere(scenario, [job, echo], database=sqlite_path)


async def test_only_crashes_that_took_place_are_counted():
    tries = []

    async def only_the_first_time(box):
        tries.append(box)
        if len(tries) == 1:
            await box.run(echo("x"))

    assert (await crash_everywhere(only_the_first_time, [echo])).points == 0
