"""A damaged row stops its own run, and nothing else."""

import sys

import pytest

import kit
from kit._model.records import Ending, Failure, Status, encode

from ..support.sql import query
from ..support.workflows import collect, job, number, reaches, worker

RUBBISH = b"\xc1 not MessagePack"
ITS_PK = "(SELECT pk FROM kit_runs WHERE id = 'victim')"
DAMAGE = {
    "arguments": (f"UPDATE kit_journal SET turn = ? WHERE run = {ITS_PK} AND seq = 0", "checkpoint 0 is damaged"),
    "checkpoint": (f"UPDATE kit_journal SET turn = ? WHERE run = {ITS_PK} AND seq = 2", "checkpoint 2 is damaged"),
    "gap": (f"DELETE FROM kit_journal WHERE run = {ITS_PK} AND seq = 2 AND turn <> ?", "checkpoint 2 is missing"),
    "journal": (f"DELETE FROM kit_journal WHERE run = {ITS_PK} AND turn <> ?", "history is missing"),
    "inbox": (f"UPDATE kit_inbox SET event = ? WHERE run = {ITS_PK}", "inbox item 2 is damaged"),
    "details": ("UPDATE kit_runs SET details = ? WHERE id = 'victim'", "kit_runs is damaged"),
}


async def two_runs_with_a_signal_waiting(database, ledger):
    async with worker(database, ledger) as engine:
        for id in ("victim", "neighbour"):
            run = await engine.start(collect(2), id=id, signal=(number, 1))
            await ledger.shows("step", id)
            await reaches(run, "waiting")
    async with kit.Engine(database) as client:
        for id in ("victim", "neighbour"):
            await (await client.get(id)).send(number, 2)


@pytest.mark.parametrize("part", DAMAGE)
async def test_damage_blocks_its_run_alone(database, ledger, part):
    statement, report = DAMAGE[part]
    await two_runs_with_a_signal_waiting(database, ledger)
    await query(database, statement, RUBBISH)
    async with worker(database, ledger) as engine:
        victim = await engine.get("victim")
        with pytest.raises(kit.RunBlocked, match=report):
            await victim.result()
        assert await (await engine.get("neighbour")).result() == [1, 2]
        assert [info.status for info in await engine.list()] == ["completed", "blocked"]
        last = (await victim.history())[-1]
        assert part == "details" or (last.kind == "damaged" and report in last.error)
        assert ledger.count("step", "victim") == 1
        await victim.terminate()
        await victim.delete()
        assert [info.id for info in await engine.list()] == ["neighbour"]


async def test_a_run_goes_on_once_its_row_is_restored(database, ledger):
    await two_runs_with_a_signal_waiting(database, ledger)
    ((original,),) = await query(database, f"SELECT turn FROM kit_journal WHERE run = {ITS_PK} AND seq = 2")
    await query(database, DAMAGE["checkpoint"][0], RUBBISH)
    async with worker(database, ledger) as engine:
        victim = await engine.get("victim")
        await reaches(victim, "blocked")
        await query(database, DAMAGE["checkpoint"][0], original)
        await victim.resume()
        assert await victim.result() == [1, 2]


async def test_a_run_whose_details_are_lost_refuses_to_resume_without_them(database, ledger):
    await two_runs_with_a_signal_waiting(database, ledger)
    await query(database, DAMAGE["details"][0], RUBBISH)
    async with worker(database, ledger) as engine:
        victim = await engine.get("victim")
        with pytest.raises(kit.Error, match="damaged"):
            await victim.resume()
        assert (await victim.info()).status == "blocked"


async def test_a_damaged_schedule_stops_no_other_and_can_be_declared_again(open_box, database):
    async with open_box([collect]) as box:
        for name in ("victim", "neighbour"):
            await box.engine.schedule(name, collect(0), every=60)
        await query(database, "UPDATE kit_schedules SET schedule = ? WHERE name = 'victim'", RUBBISH)
        await box.advance(60)
        assert [info.id.partition("@")[0] for info in await box.engine.list()] == ["neighbour"]
        await box.engine.schedule("victim", collect(0), every=60)
        await box.advance(60)
        assert len(await box.engine.list(status="completed")) == 3


async def test_a_damaged_result_is_an_error_and_the_history_still_reads(database, ledger):
    async with worker(database, ledger) as engine:
        await engine.run(job(), id="victim")
    await query(database, "UPDATE kit_endings SET ending = ?", RUBBISH)
    async with worker(database, ledger) as engine:
        victim = await engine.get("victim")
        with pytest.raises(kit.Error, match="result of run 'victim' is damaged"):
            await victim.result()
        assert [it.kind for it in await victim.history()][-4:] == ["step", "step", "step", "damaged"]
        assert [info.status for info in await engine.list()] == ["completed"]


async def test_a_damaged_row_of_an_engine_stops_no_other(database, ledger):
    async with kit.Engine(database):
        await query(database, "INSERT INTO kit_engines VALUES (1, 0, ?)", RUBBISH)
    async with worker(database, ledger) as engine:
        await engine.run(job())
        assert await query(database, "SELECT 1 FROM kit_engines WHERE id = 1") == []


async def test_reading_a_database_imports_nothing_that_it_names(sqlite_path, ledger, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Trap(Exception): ...")
    monkeypatch.syspath_prepend(tmp_path)
    async with worker(sqlite_path, ledger) as engine:
        await engine.run(job(), id="victim")
    failure = Failure([("planted", "Trap"), ("builtins", "Exception")], "sprung", args=[])
    await query(sqlite_path, "UPDATE kit_endings SET ending = ?", encode(Ending(Status.FAILED, failure=failure)))
    async with kit.Engine(sqlite_path) as client:
        victim = await client.get("victim")
        assert (await victim.history())[-1].error == "Trap: sprung"
        with pytest.raises(kit.StandInError, match="sprung"):
            await victim.result()
    assert "planted" not in sys.modules
