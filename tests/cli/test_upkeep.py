import kit
from tests.support.postgres import PASSWORD

from . import shop


async def test_prune_asks_first_and_keeps_open_and_recent_runs(engine, command):
    await engine.run(shop.echo(1), id="closed")
    await engine.start(shop.echo(1), id="open", delay=3600)
    assert (await command("prune", "--older-than", "0s")).code == 1
    assert (await command("prune", "--older-than", "1h", "--yes")).out == "Deleted 0 runs.\n"
    pruned = await command("prune", "--older-than", "0s", "--json", stdin=b"y\n")
    assert pruned.json == {"deleted": 1}
    assert PASSWORD not in pruned.err
    assert [run.id for run in await engine.list()] == ["open"]


async def test_backup_copies_a_live_database_and_overwrites_nothing(sqlite_path, command):
    async with kit.Engine(sqlite_path, shop.workflows) as engine:
        await engine.run(shop.echo(1), id="kept")
        assert (await command("backup", "--db", sqlite_path, "copy.db")).code == 0
        await engine.run(shop.echo(2), id="later")
        assert "exists" in (await command("backup", "--db", sqlite_path, "copy.db")).err
    assert [run["id"] for run in (await command("list", "--db", "copy.db", "--json")).json] == ["kept"]


async def test_an_open_run_goes_on_in_postgres_after_a_copy(sqlite_path, postgres_url, command, gateway):
    async with kit.Engine(sqlite_path, shop.workflows, resources=[gateway]) as engine:
        await shop.in_review(engine, "o-1")
        assert "in use" in (await command("copy", "--db", sqlite_path, postgres_url)).err
    copied = await command("copy", "--db", sqlite_path, postgres_url)
    assert copied.out.startswith("Copied 2 runs to postgresql://127.0.0.1")
    await command("send", "--db", postgres_url, "o-1", "review", '{"approved": true}')
    async with kit.Engine(postgres_url, shop.workflows) as engine:
        assert await (await engine.get("o-1")).result() is True
