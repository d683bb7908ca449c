from pathlib import Path

import pytest

import kit
from kit._engine.worker import watchdog

from . import shop


async def test_check_finds_the_runs_that_a_deploy_would_block(database, command, gateway):
    async with kit.Engine(database, shop.workflows, resources=[gateway]) as engine:
        await shop.in_review(engine, "under way")
        await engine.run(shop.order(1), id="closed", signal=(shop.review, shop.Review(True)))
    async with kit.Engine(database) as client:
        await client.start(shop.order(2), id="not begun")
        await client.start(shop.echo(1))
        before = await client.list()

        same = await command("check", "tests.cli.shop:workflows", "--db", database)
        assert same[:2] == (0, "Replayed 3 open runs: none would block.\n")

        changed = await command("check", "tests.cli.shop:order_that_refunds_first", "--db", database, "--json")
        (blocked,) = changed.json["blocked"]
        assert (changed.code, changed.json["checked"], blocked["id"]) == (1, 2, "under way")
        assert "step refund" in blocked["reason"]

        partial = await command("check", "tests.cli.shop:order", "--db", database)
        assert partial.code == 0
        assert "skipped 1 run of echo" in partial.out
        assert (await command("check", "tests.cli.shop:order", "--db", database, "--strict")).code == 1

        assert await client.list() == before


async def test_checking_an_engine_neither_runs_nor_prunes_nor_creates(command):
    Path("checked_app.py").write_text(
        "import kit\nfrom tests.cli import shop\nengine = kit.Engine('own.db', shop.workflows, retention=0.001)"
    )
    assert (await command("check", "checked_app:engine")).code == 5
    async with kit.Engine("own.db") as client:
        await client.start(shop.echo(1))
        await (await client.start(shop.echo(2))).terminate()
        assert (await command("check", "checked_app:engine", "--json")).json["checked"] == 1
        assert [run.status for run in await client.list()] == ["terminated", "pending"]
    assert "other.db" in (await command("check", "checked_app:engine", "--db", "other.db")).err


SPINNING_APP = """
import dataclasses, kit

def spin(*_):
    while True:
        _ = 1

@dataclasses.dataclass
class Spins:
    __post_init__ = spin

@kit.workflow(name="echo")
async def in_its_body(value):
    spin()

@kit.workflow(name="echo")
async def in_a_validator(value: Spins): ...
"""


@pytest.mark.parametrize("workflow", ["in_its_body", "in_a_validator"])
async def test_check_names_a_run_whose_new_code_never_yields(command, monkeypatch, workflow):
    monkeypatch.setattr(watchdog, "SECONDS", 1)
    Path("spinning_app.py").write_text(SPINNING_APP)
    async with kit.Engine("app.db", [patient_echo]) as engine:
        await engine.start(patient_echo({}), id="spins")
        await shop.waits_for(engine, "spins", "signal 'review'")
    outcome = await command("check", f"spinning_app:{workflow}", "--db", "app.db", "--json")
    (blocked,) = outcome.json["blocked"]
    assert (outcome.code, blocked["id"]) == (1, "spins")
    assert "held the event loop" in blocked["reason"] and "spinning_app.py" in blocked["reason"]


@kit.workflow(name="echo")
async def patient_echo(value):
    await shop.review.receive()
