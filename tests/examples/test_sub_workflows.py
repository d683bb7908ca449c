import pytest
from sub_workflows import (
    ARCHIVE,
    JOBS,
    SPLITS,
    WORKFLOWS,
    Summary,
    fire_and_collect,
    fire_and_forget,
    paper_by_id,
    paper_by_upload,
)

from kit.testing import crash_everywhere

from .programs import EXAMPLES, python

ONE_OF_EACH = ["completed", "failed", "timed_out"]


def test_the_program_runs(tmp_path):
    output = python(EXAMPLES / "sub_workflows.py", cwd=tmp_path)
    assert "one_child_each_side_by_side: words [5, 4, 3], children 3" in output
    assert "collected: completed failed timed_out\nforgotten: completed failed timed_out" in output


@pytest.mark.parametrize(("split", "children"), list(zip(SPLITS, [1, 3, 3], strict=True)))
async def test_each_split_gives_the_same_summaries_through_any_crash(split, children):
    async def scenario(box):
        return await box.run(split(list(ARCHIVE)), id="parent"), len(await box.engine.list(parent="parent"))

    report = await crash_everywhere(scenario, WORKFLOWS)
    assert report.result == ([Summary("p1", 5), Summary("p2", 4), Summary("p3", 3)], children)


async def test_both_entries_share_the_core_through_any_crash():
    async def scenario(box):
        summaries = [await box.run(paper_by_id("p1")), await box.run(paper_by_upload("p1", ARCHIVE["p1"]))]
        return summaries, len(await box.engine.list(workflow="summarise"))

    assert (await crash_everywhere(scenario, WORKFLOWS)).result == ([Summary("p1", 5)] * 2, 2)


async def test_collected_jobs_end_in_three_ways_through_any_crash():
    report = await crash_everywhere(lambda box: box.run(fire_and_collect(JOBS, cap=60)), WORKFLOWS)
    assert report.result == ONE_OF_EACH


async def test_forgotten_jobs_end_in_three_ways_through_any_crash():
    async def scenario(box):
        jobs = [await box.engine.get(id) for id in await box.run(fire_and_forget(JOBS, cap=60))]
        await box.advance(60)
        return [(await job.info()).status for job in jobs]

    assert (await crash_everywhere(scenario, WORKFLOWS)).result == ONE_OF_EACH
