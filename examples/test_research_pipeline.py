"""How to test workflows. Copy this file and research_pipeline.py anywhere, and run `pytest`."""

from datetime import timedelta

import pytest
from research_pipeline import WORKFLOWS, Review, escalate, experiment, progress, publish, research, review, search

import kit
from kit.testing import Sandbox, crash_everywhere

pytestmark = pytest.mark.anyio  # anyio, which kit depends on, brings a plugin that runs async tests.


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_an_approved_draft_is_published():
    async with Sandbox(WORKFLOWS) as box:
        run = await box.start(research("bees"))
        assert await run.latest(progress) == "review"

        await box.advance(timedelta(hours=47))
        await run.send(review, Review(approved=True))

        report = await box.finish(run)
        assert box.calls(publish) == [{"draft": report.text}]
        assert box.calls(escalate) == []


async def test_silence_escalates_after_48_hours_even_across_a_crash():
    async with Sandbox(WORKFLOWS, mocks={experiment: lambda plan: [0.5]}) as box:
        run = await box.start(research("bees"))
        await box.advance(timedelta(hours=47, minutes=59))
        await box.crash()
        assert box.calls(escalate) == []

        await box.advance(timedelta(minutes=1))
        assert len(box.calls(escalate)) == 1

        await run.send(review, Review(approved=False))
        report = await box.finish(run)
        assert report.escalated
        assert box.calls(publish) == []


async def test_a_step_that_keeps_failing_fails_the_run():
    def offline(topic):
        raise ConnectionError("the library is offline")

    async with Sandbox(WORKFLOWS, mocks={search: offline}) as box:
        with pytest.raises(ConnectionError, match="offline"):
            await box.run(research("bees"))
        assert len(box.calls(search)) == 5


async def test_an_experiment_that_hangs_gets_three_tries():
    async def hang(plan):
        await kit.sleep(timedelta(days=1))

    async with Sandbox(WORKFLOWS, mocks={experiment: hang}) as box:
        with pytest.raises(kit.RunTimedOut):
            await box.run(research("bees"))
        assert len(box.calls(experiment)) == 3


async def test_the_recrawl_outlives_its_parent():
    async with Sandbox(WORKFLOWS) as box:
        await box.run(research("bees"), id="bees", signal=(review, Review(approved=True)))
        published_at = box.now

        papers = await box.finish(await box.engine.get("bees-recrawl"))
        assert len(papers) == 2
        assert timedelta(days=7) <= box.now - published_at <= timedelta(days=8)


async def test_a_crash_at_any_commit_changes_nothing():
    async def scenario(box):
        run = await box.start(research("bees"))
        await box.advance(timedelta(hours=49))
        await run.send(review, Review(approved=True))
        return await box.finish(run), [entry.value async for entry in run.stream(progress)]

    outcome = await crash_everywhere(scenario, WORKFLOWS)

    report, stages = outcome.result
    assert report.published and report.escalated
    assert stages == ["search", "hypothesise", "design", "execute", "write", "review", "publish"]
    assert "publish" in outcome.repeated  # Which is why it uses its idempotency key.
