"""Index part of the standard library in a worker process, kill it halfway, and restart it.

Run it with `make demo`. It checks each claim that it prints, and exits with 1 if one is false.
"""

import asyncio
import json
import logging
import signal
import sys
import sysconfig
import tempfile
import tokenize
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import kit

STDLIB = Path(sysconfig.get_path("stdlib"))
PACKAGES = ["asyncio", "concurrent", "email", "http", "importlib", "json", "logging", "multiprocessing", "urllib"]


@dataclass
class Source:
    path: str
    names: dict[str, int]


query = kit.Signal("query", str)


def announce(work: str) -> None:
    """Only a step that really executes gets here, so this is how the demo tells execution from replay."""
    kit.logger.info("%s %s", work, kit.current().idempotency_key)


@kit.step
def find_sources(packages: list[str]) -> list[list[str]]:
    announce("find_sources")
    return [sorted(str(path.relative_to(STDLIB)) for path in (STDLIB / name).rglob("*.py")) for name in packages]


@kit.step
def index_file(path: str) -> Source:
    announce(path)
    with tokenize.open(STDLIB / path) as file:
        names = Counter(it.string for it in tokenize.generate_tokens(file.readline) if it.type == tokenize.NAME)
    return Source(path, dict(names))


@kit.step
def write_index(sources: list[Source], target: Path) -> None:
    announce("write_index")
    target.write_text(json.dumps({source.path: source.names for source in sources}))


@kit.workflow
async def index_package(paths: list[str]) -> list[Source]:
    return [await index_file(path) for path in paths]


@kit.workflow
async def build_index(packages: list[str], target: Path) -> str:
    groups = await find_sources(packages)
    await asyncio.sleep(0.2)  # A durable timer. It could as well be a month.
    sources: list[Source] = []
    for outcome in await kit.fan_out([index_package(paths) for paths in groups], limit=3):
        if outcome.status != "completed":
            raise outcome.error
        sources += outcome.value
    await write_index(sources, target)
    name = await query.receive()
    best = max(sources, key=lambda source: source.names.get(name, 0))
    return f"of {len(sources)} files, {best.path} uses {name!r} most: {best.names.get(name, 0)} times"


WORKFLOWS = [build_index, index_package]


async def worker(folder: Path) -> None:
    """The whole worker. It is the same on its first start and after a crash."""
    async with kit.Engine(folder / "index.db", WORKFLOWS) as engine:
        await engine.run(build_index(PACKAGES, folder / "index.json"), id="index")


# The rest is the demo, which starts workers, kills one, and compares what they did.


async def run_worker(folder: Path, kill_after: int | None = None) -> list[tuple[str, str]]:
    """Returns the work and the idempotency key of each step that the process began."""
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, folder, stdout=asyncio.subprocess.PIPE)
    assert process.stdout is not None
    began = []
    async for line in process.stdout:
        work, key = line.decode().split()
        began.append((work, key))
        if len(began) == kill_after:
            process.send_signal(signal.SIGKILL)
    if await process.wait() != (-signal.SIGKILL if kill_after else 0):
        sys.exit(f"The worker exited with {process.returncode}.")
    return began


async def checkpointed_steps(client: kit.Engine) -> set[str]:
    histories = [await (await client.get(info.id)).history() for info in await client.list()]
    steps = [it for history in histories for it in history if it.kind == "step"]
    return {it.value["path"] if it.name == "index_file" else it.name for it in steps}


async def demo(calm: Path, crashed: Path) -> bool:
    print(f"1. For comparison, a worker indexes {len(PACKAGES)} packages of the standard library undisturbed.")
    async with kit.Engine(calm / "index.db") as client:  # With no workflows, an engine runs nothing.
        run = await client.start(build_index(PACKAGES, calm / "index.json"), id="index", signal=(query, "socket"))
        everything = {work for work, _ in await run_worker(calm)}
        expected = await run.result()
    print(f"   {len(everything)} steps. Result: {expected}")

    print("2. On a new database, a worker starts the same job and gets SIGKILL halfway.")
    before = dict(await run_worker(crashed, kill_after=len(everything) // 2))
    async with kit.Engine(crashed / "index.db") as client:
        saved = await checkpointed_steps(client)
        in_flight = sorted(before.keys() - saved)
        print(f"   {len(saved)} steps were checkpointed. In flight: {', '.join(in_flight) or 'none'}")

        print("3. While no worker is running, a client sends the signal.")
        run = await client.get("index", build_index)
        await run.send(query, "socket")
        print(f"   Unread signals: {sum(it.unread for it in await run.history())}")

        print("4. A new worker opens the database.")
        began = await run_worker(crashed)
        result, kinds = await run.result(), Counter(it.kind for it in await run.history())
    after = dict(began)
    print(f"   Replayed from checkpoints, not run: {len(everything - after.keys()):3} steps")
    print(f"   Run again, having been in flight:   {len(after.keys() & before.keys()):3} steps")
    print(f"   Run for the first time:             {len(after.keys() - before.keys()):3} steps")
    print(f"   Result: {result}\n")

    claims = {
        "the kill came midway": set() < saved < everything,
        "no checkpointed step ran again": not saved & after.keys(),
        "every other step ran once after the restart": sorted(work for work, _ in began) == sorted(everything - saved),
        "the steps in flight kept their idempotency keys": all(after.get(work) == before[work] for work in in_flight),
        "the timer fired once, and the signal arrived once": kinds["timer"] == kinds["signal"] == 1,
        "the result equals the undisturbed run's": result == expected,
        "so does the index file": (crashed / "index.json").read_bytes() == (calm / "index.json").read_bytes(),
    }
    for claim, holds in claims.items():
        print(f"{'ok' if holds else 'FAILED':6} {claim}")
    return all(claims.values())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        logging.getLogger("kit.workflow").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("kit.workflow").setLevel(logging.INFO)
        asyncio.run(worker(Path(sys.argv[1])))
    else:
        with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as crashed:
            sys.exit(0 if asyncio.run(demo(Path(calm), Path(crashed))) else 1)
