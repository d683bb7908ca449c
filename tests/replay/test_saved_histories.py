"""Histories recorded on Python 3.11 replay, to the same results, on every Python and with every later kit."""

import asyncio

import pytest

import kit
from kit.testing import replay

from .recorded import FOLDER, WORKFLOWS, alloc


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda workflow: workflow.name)
async def test_it_replays(workflow):
    history = kit.History.load(FOLDER / f"{workflow.name}.json")
    assert history[-1].kind == "completed"
    await replay(history, [workflow])


async def test_branches_that_swapped_results_would_be_noticed():
    @kit.workflow
    async def wait_for_beside_a_bare_call():
        return (await asyncio.gather(asyncio.wait_for(alloc(), 60), alloc()))[::-1]

    with pytest.raises(kit.RunBlocked, match="another result"):
        await replay(FOLDER / "wait_for_beside_a_bare_call.json", [wait_for_beside_a_bare_call])
