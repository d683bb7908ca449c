"""Ways to split work among child workflows. Run it with `python examples/sub_workflows.py`."""

import asyncio
import logging
from dataclasses import dataclass

import kit

ARCHIVE = {"p1": b"Bees dance to share directions", "p2": b"Crabs follow the tides", "p3": b"Owls hear mice"}


@dataclass
class Paper:
    name: str
    content: bytes


@dataclass
class Summary:
    name: str
    words: int


@kit.step(retry=3, no_retry=KeyError)
async def download(paper_id: str) -> Paper:
    return Paper(paper_id, ARCHIVE[paper_id])


@kit.step
def count_words(content: bytes) -> int:
    return len(content.decode().split())


# Two typed entries share one core workflow.


@kit.workflow
async def summarise(paper: Paper) -> Summary:
    return Summary(paper.name, await count_words(paper.content))


@kit.workflow
async def paper_by_id(paper_id: str) -> Summary:
    return await summarise(await download(paper_id))


@kit.workflow
async def paper_by_upload(filename: str, content: bytes) -> Summary:
    return await summarise(Paper(filename, content))


# One child for all the items, or one child each.


@kit.workflow
async def summarise_batch(paper_ids: list[str]) -> list[Summary]:
    papers = [await download(paper_id) for paper_id in paper_ids]
    return [Summary(paper.name, await count_words(paper.content)) for paper in papers]


@kit.workflow
async def one_child_for_all(paper_ids: list[str]) -> list[Summary]:
    """The cheapest. The items share one history, and succeed or fail together."""
    return await summarise_batch(paper_ids)


@kit.workflow
async def one_child_each_in_sequence(paper_ids: list[str]) -> list[Summary]:
    """Each item has its own id and history, and starts when the one before has ended."""
    return [await paper_by_id(paper_id) for paper_id in paper_ids]


@kit.workflow
async def one_child_each_side_by_side(paper_ids: list[str]) -> list[Summary]:
    """The first failure fails the parent. `kit.fan_out`, below, gives an outcome for each instead."""
    return await asyncio.gather(*(paper_by_id(paper_id) for paper_id in paper_ids))


# Jobs under a runtime cap.


@dataclass
class Job:
    paper_id: str
    seconds: float


JOBS = [Job("p1", seconds=0), Job("missing", seconds=0), Job("p3", seconds=3600)]


@kit.workflow
async def process(job: Job) -> int:
    paper = await download(job.paper_id)
    await kit.sleep(job.seconds)  # Stands for slow work elsewhere.
    return await count_words(paper.content)


@kit.workflow
async def fire_and_forget(jobs: list[Job], cap: float) -> list[str]:
    """Returns at once. Each job runs on by itself, until its own cap."""
    return [(await kit.start(process(job), on_parent_close="abandon", timeout=cap)).id for job in jobs]


@kit.workflow
async def fire_and_collect(jobs: list[Job], cap: float) -> list[str]:
    """Returns at the cap at the latest, with no status table and no polling."""
    return [outcome.status for outcome in await kit.fan_out([process(job) for job in jobs], timeout=cap)]


SPLITS = [one_child_for_all, one_child_each_in_sequence, one_child_each_side_by_side]
WORKFLOWS = [
    *SPLITS,
    summarise,
    summarise_batch,
    paper_by_id,
    paper_by_upload,
    process,
    fire_and_forget,
    fire_and_collect,
]


async def main() -> None:
    async with kit.Engine(":memory:", WORKFLOWS) as engine:
        print("by id:", await engine.run(paper_by_id("p1")))
        print("by upload:", await engine.run(paper_by_upload("notes.txt", b"Moths like lamps")))

        for split in SPLITS:
            run = await engine.start(split(list(ARCHIVE)))
            words = [summary.words for summary in await run.result()]
            print(f"{split.name}: words {words}, children {len(await engine.list(parent=run.id))}")

        forgotten = [await engine.get(id) for id in await engine.run(fire_and_forget(JOBS, cap=2))]
        print("collected:", *await engine.run(fire_and_collect(JOBS, cap=2)))
        await asyncio.gather(*(run.result() for run in forgotten), return_exceptions=True)
        print("forgotten:", *[(await run.info()).status for run in forgotten])


if __name__ == "__main__":
    logging.getLogger("kit").setLevel(logging.ERROR)  # Jobs fail here on purpose, and kit would warn of each.
    asyncio.run(main())
