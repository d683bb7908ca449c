"""Small workflows whose steps write to a ledger, and hosts to serve them."""

import os
import signal

import kit

from .ledger import Ledger, eventually

number = kit.Signal("number", int)


@kit.step
async def work(name: str, gate: str | None = None) -> int:
    """Notes its execution, waits until the ledger shows `gate`, and returns its process's id."""
    ledger, current = kit.resource(Ledger), kit.current()
    ledger.note("step", current.run_id, name, os.getpid(), current.idempotency_key)
    if gate is not None:
        await ledger.shows(gate)
    return os.getpid()


@kit.workflow
async def job(gate: str | None = None) -> list[int]:
    return [await work("first"), await work("middle", gate), await work("last")]


@kit.workflow
async def collect(count: int) -> list[int]:
    numbers = []
    for _ in range(count):
        numbers.append(await number.receive())
        await work(f"got {numbers[-1]}")
    return numbers


@kit.step
async def kill_own_process() -> None:
    kit.resource(Ledger).note("poison")
    os.kill(os.getpid(), signal.SIGKILL)


@kit.workflow
async def poison() -> None:
    await kill_own_process()


def worker(database, ledger, *more_workflows, **options):
    options.setdefault("grace", 0)
    return kit.Engine(database, [job, collect, *more_workflows], resources=[ledger], **options)


async def serve(database, ledger, **options):
    async with worker(database, ledger, poison, **options):
        ledger.note("serving")
        await ledger.shows("leave")


def steps_of(ledger, run_id):
    return [name for name, *_ in ledger.entries("step", run_id)]


async def reaches(run, status):
    async def check():
        info = await run.info()
        return info.status == status and info

    return await eventually(check)
