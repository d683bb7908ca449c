import pytest

import kit

from . import shop


async def statuses(engine, workflow):
    return {run.id: run.status for run in await engine.list(workflow=workflow)}


async def test_start_takes_json_from_an_argument_a_file_or_standard_input(engine, command, tmp_path):
    text = '{"value": ["zażółć", 12345678901234567890]}'
    (tmp_path / "from windows.json").write_text(text + "\r\n", encoding="utf-8-sig")
    for given in (text, "@from windows.json", "-"):
        started = await command("start", "echo", given, stdin=text.encode())
        assert await (await engine.get(started.out.strip())).result() == ["zażółć", 12345678901234567890]


async def test_start_follows_the_id_rule(engine, command):
    assert (await command("start", "pay", '{"amount": 5}', "--id", "p", "--wait")).out == '"charged 5"\n'
    assert (await command("start", "pay", '{ "amount":5 }', "--id", "p", "--json")).json["status"] == "completed"
    assert await engine.run(shop.pay(5), id="p") == "charged 5"
    assert (await command("start", "pay", '{"amount": 6}', "--id", "p")).code == 4
    again = await command("start", "pay", '{"amount": 6}', "--id", "p", "--restart", "--wait", "--json")
    assert again.json["result"] == "charged 6"


async def test_start_passes_its_options_on_and_says_when_nothing_will_run(engine, command):
    started = await command("start", "typo", "--id", "t", "--queue", "q", "--queue-key", "k", "--priority", 3)
    assert "no live engine serves workflow 'typo'" in started.err
    info = await (await engine.get("t")).info()
    assert (info.queue, info.queue_key, info.priority) == ("q", "k", 3)
    assert "its start at" in (await command("start", "echo", '{"value": 1}', "--delay", "2h")).err
    assert "timed_out" in (await command("start", "order", '{"amount": 1}', "--timeout", "0.05s", "--wait")).err


async def test_waiting_for_a_run_that_does_not_complete_exits_with_1(engine, command):
    code, out, err = await command("start", "complain", '{"text": "no luck"}', "--wait")
    assert (code, out) == (1, "")
    assert "is failed: ValueError: no luck" in err


async def test_mistyped_arguments_block_the_run_until_it_is_replaced(engine, command):
    mistyped = await command("start", "pay", '{"amount": "five"}', "--id", "p", "--wait")
    assert mistyped.code == 1
    assert "'amount'" in mistyped.err
    assert "'amount'" in (await command("show", "p")).out
    checked = await command("check", "tests.cli.shop:workflows")
    assert (checked.code, checked.out.splitlines()[0]) == (1, "still blocked p (pay)")
    await command("terminate", "p")
    assert (await command("start", "pay", '{"amount": 5}', "--id", "p", "--restart", "--wait")).out == '"charged 5"\n'


async def test_a_signal_of_the_wrong_type_is_set_aside_visibly(engine, command):
    run = await shop.in_review(engine, "o-1")
    await command("send", "o-1", "review", '{"approved": "yes"}')
    assert (await command("send", "o-1", "review", '{"approved": true}', "--key", "k")).code == 0
    assert await run.result() is True
    (line,) = [it for it in (await command("show", "o-1")).out.splitlines() if "set_aside" in it]
    assert "approved" in line
    repeated = await command("send", "o-1", "review", '{"approved": true}', "--key", "k")
    assert repeated[:2] == (0, "Dropped: o-1 has already had a review with the key k.\n")
    assert (await command("send", "o-1", "review", '{"approved": true}')).code == 4


async def test_pause_resume_cancel_and_terminate(engine, command):
    run = await shop.in_review(engine, "o-1")
    assert (await command("resume", "o-1")).out == "Nothing to resume: o-1 is waiting.\n"
    assert (await command("pause", "o-1", "--json")).json["status"] == "paused"
    assert "waits until it is resumed" in (await command("cancel", "o-1")).out
    assert (await command("resume", "o-1")).out == "Resumed o-1.\n"
    with pytest.raises(kit.RunCancelled):
        await run.result()
    assert (await command("terminate", "o-1")).out == "Nothing to terminate: o-1 is cancelled.\n"
    await shop.in_review(engine, "o-2")
    assert (await command("terminate", "o-2", "--json")).json["status"] == "terminated"


async def test_a_bulk_cancel_asks_first_and_touches_only_what_matches(engine, command):
    for number in range(3):
        await engine.start(shop.pay(number), id=f"p-{number}", delay=3600)
    await engine.start(shop.echo(1), id="other", delay=3600)
    for answer in (b"", b"\n", b"no\n"):
        refused = await command("cancel", "--workflow", "pay", stdin=answer)
        assert refused.code == 1
        assert "Cancel 3 runs?" in refused.err
    assert set((await statuses(engine, "pay")).values()) == {"pending"}

    done = await command("cancel", "--workflow", "pay", "--json", stdin=b"y\n")
    assert done.json == {"done": ["p-0", "p-1", "p-2"], "refused": {}}
    assert set((await statuses(engine, "pay")).values()) == {"cancelled"}
    assert await statuses(engine, "echo") == {"other": "pending"}
    assert (await command("cancel", "--workflow", "pay"))[:2] == (0, "No runs match.\n")


async def test_a_bulk_repair_reaches_past_the_first_page(engine, command, monkeypatch):
    monkeypatch.setattr("kit._operator.admin._PAGE", 2)
    monkeypatch.setattr("kit._cli.steering._REPAIRS_AT_ONCE", 2)
    for number in range(5):
        await engine.start(shop.pay(number), delay=3600)
    assert (await command("cancel", "-s", "pending", "-s", "pending", "-y")).out == "Asked to cancel 5 runs.\n"
    assert set((await statuses(engine, "pay")).values()) == {"cancelled"}


async def test_a_bulk_resume_goes_on_past_a_run_that_needs_a_fork(engine, command, gateway):
    gateway.up = False
    await shop.failed(engine, shop.pay_or_refund(1), "refunded")
    plain = await shop.failed(engine, shop.pay(2), "plain")
    gateway.up = True
    resumed = await command("resume", "--status", "failed", "--yes", "--json")
    assert (resumed.code, resumed.json["done"]) == (1, ["plain"])
    assert "fork" in resumed.json["refused"]["refunded"]
    assert await plain.result() == "charged 2"

    assert (await command("fork", "refunded", "--at", 2, "--id", "again")).out == "again\n"
    assert await (await engine.get("again")).result() == "charged 1"


async def test_pausing_a_blocked_run_says_that_a_deploy_will_not_retry_it(engine, command):
    await command("start", "pay", '{"misspelt": 1}', "--id", "p-1", "--wait")
    assert (await command("pause", "p-1")).out == "Now p-1 stays blocked until it is resumed, even after a deploy.\n"
