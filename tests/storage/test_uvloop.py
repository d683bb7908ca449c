import asyncio
import random

import pytest

import kit

from ..conftest import missing
from ..support import orders


@pytest.fixture
def anyio_backend():
    try:
        import uvloop
    except ModuleNotFoundError:
        missing("uvloop is not installed")
    return "asyncio", {"loop_factory": uvloop.new_event_loop}


async def test_steps_retries_timers_signals_children_and_cancels_work_on_uvloop(database, ledger):
    assert type(asyncio.get_running_loop()).__module__ == "uvloop"
    dice = random.Random(0)
    async with (
        kit.Engine(database, **orders.engine_options(ledger, dice)) as engine,
        kit.Engine(database) as client,
    ):
        await asyncio.gather(*(orders.place(str(n), lambda: client, ledger, dice) for n in range(30)))
        report = await orders.audit(engine, ledger, patience=60)
    assert (report.faults, report.orders, report.rerun_in_flight) == ([], 30, 0)
