"""Guarantee 7: stopping an engine and storage faults never fail, cancel or compensate a run."""

import asyncio

import kit

from ..support.workflows import steps_of, work, worker
from .faults import retry_warning, table_refuses_rows


@kit.workflow
async def booking() -> str:
    async with kit.Saga() as saga:
        saga.on_failure(work, "undo")
        await work("book", "go")
    return "booked"


async def outcome_of(run):
    await asyncio.gather(run.result(), return_exceptions=True)
    return str((await run.info()).status)


async def test_an_engine_may_stop_in_the_middle_of_a_step(database, ledger):
    async with worker(database, ledger, booking) as engine:
        await engine.start(booking(), id="held")
        await ledger.shows("step", "held", "book")
    ledger.note("go")
    async with worker(database, ledger, booking) as engine:
        outcome = await outcome_of(await engine.get("held"))
    assert outcome == "completed", f"stopping left the run {outcome}"
    assert steps_of(ledger, "held") == ["book", "book"]


async def test_a_checkpoint_may_be_refused_for_a_while(database, ledger):
    async with worker(database, ledger, booking) as engine:
        run = await engine.start(booking(), id="held")
        await ledger.shows("step", "held", "book")
        ending = asyncio.create_task(outcome_of(run))
        with retry_warning() as warned:
            async with table_refuses_rows(database, "kit_journal"):
                ledger.note("go")
                await asyncio.wait([warned, ending], return_when=asyncio.FIRST_COMPLETED)
        outcome = await ending
    assert outcome == "completed", f"the fault left the run {outcome}"
    assert steps_of(ledger, "held") == ["book"]
