"""A seven-stage pipeline: plain steps, one child, a human review gate, and a re-crawl that outlives it.

Run it with `python examples/research_pipeline.py`. Its tests are in test_research_pipeline.py.
The steps work on made-up data; yours would call a search API, a model and a cluster.
"""

import asyncio
import random
import statistics
from dataclasses import dataclass
from datetime import timedelta

import kit

LIBRARY = ["How bees find flowers", "Winter clusters of bees", "Tides and crabs"]


@dataclass
class Plan:
    hypothesis: str
    trials: int


@dataclass
class Review:
    approved: bool


@dataclass
class Report:
    text: str
    published: bool
    escalated: bool


review = kit.Signal("review", Review)
progress = kit.Feed("progress", str)


@kit.step(retry=5, timeout=60)
async def search(topic: str) -> list[str]:
    return [title for title in LIBRARY if topic in title]


@kit.step(retry=3)
async def hypothesise(topic: str, papers: list[str]) -> str:
    return f"{len(papers)} papers suggest that warmth makes {topic} more active"


@kit.step
async def design(hypothesis: str) -> Plan:
    return Plan(hypothesis, trials=3)


@kit.step
def run_trial(number: int) -> float:  # A plain `def` runs in a thread.
    generator = random.Random(number)
    return statistics.fmean(generator.gauss(0.3, 1) for _ in range(1000))


@kit.step
async def write_draft(plan: Plan, effects: list[float]) -> str:
    return f"{plan.hypothesis}. The mean effect in {len(effects)} trials is {statistics.fmean(effects):.2f}."


@kit.step(retry=5)
async def escalate(draft: str) -> None:
    print(f"To the editor: nobody has reviewed {draft!r}")


@kit.step(retry=5)
async def publish(draft: str) -> None:
    # A step in flight at a crash runs again. Its key stays the same, so the receiver can drop the repeat.
    print(f"Published under the key {kit.current().idempotency_key}: {draft}")


@kit.workflow(timeout=timedelta(minutes=30), retry=3)
async def experiment(plan: Plan) -> list[float]:
    """A child, because the timeout and the retries are for all the trials together."""
    return await asyncio.gather(*(run_trial(number) for number in range(plan.trials)))


@kit.workflow
async def recrawl(topic: str) -> list[str]:
    await kit.sleep(timedelta(days=7), jitter=timedelta(days=1))  # So that a batch of reports spreads out.
    return await search(topic)


@kit.workflow
async def research(topic: str) -> Report:
    run_id = kit.current().run_id

    progress.publish("search")
    papers = await search(topic)

    progress.publish("hypothesise")
    hypothesis = await hypothesise(topic, papers)

    progress.publish("design")
    plan = await design(hypothesis)

    progress.publish("execute")
    child = await kit.start(experiment(plan), id=f"{run_id}-experiment")
    effects = await child.result()

    progress.publish("write")
    draft = await write_draft(plan, effects)

    progress.publish("review")
    escalated = False
    try:
        verdict = await review.receive(timeout=timedelta(hours=48))
    except TimeoutError:
        escalated = True
        await escalate(draft)
        verdict = await review.receive()

    if verdict.approved:
        progress.publish("publish")
        await publish(draft)
        await kit.start(recrawl(topic), id=f"{run_id}-recrawl", on_parent_close="abandon")
    return Report(draft, published=verdict.approved, escalated=escalated)


WORKFLOWS = [research, experiment, recrawl]


async def main() -> None:
    async with kit.Engine(":memory:", WORKFLOWS) as engine:  # With a path, the runs would outlive this process.
        run = await engine.start(research("bees"), id="bees")
        async for entry in run.stream(progress):
            print(f"Stage {entry.seq}: {entry.value}")
            if entry.value == "review":
                await run.send(review, Review(approved=True))
        print(await run.result())
        for child in await engine.list(parent=run.id):
            print(f"{child.id} is {child.status}")


if __name__ == "__main__":
    asyncio.run(main())
