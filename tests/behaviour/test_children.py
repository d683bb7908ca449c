import asyncio
from datetime import timedelta

import pytest

import kit
from kit.testing import Sandbox

from ..support import HOUR, MINUTE
from .common import echo, go, note, notes, number, status, statuses, waiter, work

order = kit.Signal("order", str)


@kit.workflow(timeout=HOUR)
async def obedient() -> str:
    if await order.receive() == "raise":
        raise KeyError("as told")
    return "returned"


@pytest.mark.parametrize(
    ("ending", "seen"),
    [
        ("return", "returned"),
        ("raise", "KeyError"),
        ("time out", "RunTimedOut"),
        ("cancel", "RunCancelled"),
        ("terminate", "RunTerminated"),
    ],
)
async def test_the_parent_wakes_once_with_the_real_outcome(open_box, ending, seen):
    @kit.workflow
    async def parent() -> str:
        try:
            return await note(await obedient())
        except Exception as error:
            return await note(type(error).__name__)

    async with open_box([parent, obedient]) as box:
        run = await box.start(parent())
        (info,) = await box.engine.list(parent=run.id)
        assert info.id in (await run.info()).waiting_on
        await box.crash()
        child = await box.engine.get(info.id)
        if ending in ("return", "raise"):
            await child.send(order, ending)
        elif ending != "time out":
            await getattr(child, ending)()
        assert await box.finish(run) == seen
        assert notes(box) == [seen]


@kit.workflow
async def family(id: str, policy: str, generations: int) -> None:
    if generations:
        await kit.start(family(f"{id}+", policy, generations - 1), id=f"{id}+", on_parent_close=policy)
    try:
        if await order.receive() == "raise":
            raise KeyError
    except asyncio.CancelledError:
        await note(id)
        raise


@pytest.mark.parametrize("ending", ["return", "raise", "time out", "cancel", "terminate"])
@pytest.mark.parametrize(
    ("policy", "outcome"), [("terminate", "terminated"), ("cancel", "cancelled"), ("abandon", "waiting")]
)
async def test_a_close_policy_applies_however_the_parent_closes(open_box, ending, policy, outcome):
    async with open_box([family]) as box:
        run = await box.start(family("p", policy, 2), id="p", timeout=HOUR)
        if ending in ("return", "raise"):
            await run.send(order, ending)
        elif ending != "time out":
            await getattr(run, ending)()
        await box.advance(HOUR)
        await box.crash()
        await box.settle()
        found = await statuses(box)
        assert found.pop("p").closed
        assert found == {"p+": outcome, "p++": outcome}
        assert [id for id in notes(box) if id != "p"] == (["p+", "p++"] if policy == "cancel" else [])


async def test_a_deep_family_closes_all_the_way_down():
    @kit.workflow
    async def chain(depth: int) -> None:
        await (chain(depth - 1) if depth else go.receive())

    async with Sandbox([chain]) as box:
        await (await box.start(chain(1200))).terminate()
        assert len(await box.engine.list(status="terminated", limit=5000)) == 1201


async def test_an_abandoned_child_started_last_runs_to_its_end(open_box):
    @kit.workflow
    async def parent() -> str:
        return (await kit.start(echo("late"), on_parent_close="abandon", delay=HOUR)).id

    async with open_box([parent, echo]) as box:
        assert await box.finish(await box.engine.get(await box.run(parent()))) == "late"


@pytest.mark.parametrize("handle", [False, True])
async def test_an_awaited_child_is_cancelled_with_its_parent_and_cleans_up_first(open_box, handle):
    @kit.workflow
    async def parent() -> None:
        try:
            await ((await kit.start(waiter("child"))).result() if handle else waiter("child"))
        finally:
            await note("cleanup parent")

    async with open_box([parent, waiter]) as box:
        await (await box.start(parent())).cancel()
        await box.settle()
        assert set((await statuses(box)).values()) == {"cancelled"}
        assert notes(box) == ["cleanup child", "cleanup parent"]


async def test_a_handle_sends_cancels_and_survives_a_given_up_wait(open_box):
    @kit.workflow
    async def parent() -> list[str]:
        kept, dropped = await kit.start(waiter("kept")), await kit.start(waiter("dropped"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kept.result(), MINUTE)
        await kept.send(go)
        await dropped.cancel()
        with pytest.raises(kit.RunCancelled):
            await dropped.result()
        return [await kept.result(), await kept.result()]

    async with open_box([parent, waiter]) as box:
        assert await box.run(parent()) == ["kept", "kept"]


async def test_joining_an_existing_run_neither_adopts_nor_cancels_it(open_box):
    @kit.workflow
    async def joiner(label: str) -> str:
        return await (await kit.start(waiter(label), id="shared")).result()

    async with open_box([joiner, waiter]) as box:
        shared = await box.start(waiter("a"), id="shared")
        quitter, stayer = await box.start(joiner("a")), await box.start(joiner("a"))
        await quitter.cancel()
        await box.settle()
        assert (await status(quitter), await status(shared), (await shared.info()).parent) == (
            "cancelled",
            "waiting",
            None,
        )
        await shared.send(go)
        assert await box.finish(stayer) == await box.run(joiner("a")) == "a"
        with pytest.raises(kit.RunExists):
            await box.run(joiner("b"))


async def test_children_outlive_a_continuation_but_not_the_final_close(open_box):
    @kit.workflow
    async def parent(first: bool) -> str:
        if first:
            await kit.start(waiter(), id="early")
            await kit.start(waiter(), id="late")
            kit.continue_as_new(parent(False))
        return await work(HOUR, "own result")

    async with open_box([parent, waiter]) as box:
        run = await box.start(parent(True))
        await (await box.engine.get("early")).send(go)
        assert await box.finish(run) == "own result"
        assert await statuses(box, parent=run.id) == {"early": "completed", "late": "terminated"}


@kit.workflow
async def job(seconds: int) -> int:
    if seconds < 0:
        raise ValueError(seconds)
    await kit.sleep(seconds)
    return seconds


@pytest.mark.parametrize(("on_timeout", "straggler"), [("cancel", "cancelled"), ("abandon", "completed")])
async def test_fan_out_gives_an_outcome_for_each_at_its_deadline(open_box, on_timeout, straggler):
    @kit.workflow
    async def parent() -> list[str]:
        calls = [job(1), job(-1), job(HOUR), work(HOUR), note("never starts")]
        outcomes = await kit.fan_out(calls, limit=2, timeout=MINUTE, on_timeout=on_timeout)
        assert (outcomes[0].value, outcomes[1].error.args) == (1, (-1,))
        assert [it.run_id is None for it in outcomes] == [False, False, False, True, True]
        return [it.status for it in outcomes] + [outcomes[2].run_id]

    async with open_box([parent, job]) as box:
        began = box.now
        *found, unfinished = await box.run(parent())
        assert found == ["completed", "failed", "timed_out", "timed_out", "timed_out"]
        assert (box.now - began, notes(box)) == (timedelta(minutes=1), [])
        await box.advance(HOUR)
        assert await status(await box.engine.get(unfinished)) == straggler


async def test_cancelling_a_fan_out_cancels_what_runs_and_starts_no_more(open_box):
    @kit.workflow
    async def parent() -> None:
        await kit.fan_out((waiter(str(n)) for n in range(5)), limit=2)

    async with open_box([parent, waiter]) as box:
        await (await box.start(parent())).cancel()
        await box.settle()
        assert list((await statuses(box)).values()) == ["cancelled"] * 3


@pytest.mark.parametrize("children", [False, True])
@pytest.mark.parametrize("width", [1_000, 10_000])
async def test_a_wide_fan_out_keeps_order_and_repeats_nothing_across_a_crash(width, children):
    @kit.step
    async def double(n: int) -> int:
        await kit.sleep(n % 2 * 2 * MINUTE)
        return 2 * n

    @kit.workflow
    async def doubled(n: int) -> int:
        return await double(n)

    @kit.workflow
    async def wide() -> list[int]:
        return [it.value for it in await kit.fan_out((doubled if children else double)(n) for n in range(width))]

    async with Sandbox([wide, doubled]) as box:
        run = await box.start(wide())
        await box.crash()
        assert await box.finish(run) == list(range(0, 2 * width, 2))
        assert sorted(call["n"] for call in box.calls(double) if call["n"] % 2 == 0) == list(range(0, width, 2))


async def test_a_small_run_finishes_while_a_wide_fan_out_is_under_way(database):
    under_way = asyncio.Event()

    @kit.step
    async def announce() -> None:
        under_way.set()

    @kit.workflow
    async def item() -> None:
        await announce()

    @kit.workflow
    async def wide() -> None:
        await kit.fan_out(item() for _ in range(5000))

    @kit.workflow
    async def small() -> int:
        await kit.sleep(0.001)
        return await number.receive()

    async with kit.Engine(database, [wide, item, small]) as engine:
        await engine.start(wide())
        await under_way.wait()
        assert await engine.run(small(), signal=(number, 1)) == 1
        assert len(await engine.list(status="completed", workflow=item, limit=5000)) < 4000


async def test_a_long_loop_is_never_replayed_while_it_is_busy():
    entries = []

    @kit.workflow
    async def loop() -> None:
        entries.append(None)
        for _ in range(20_000):
            await note("")
            await kit.sleep(1)

    async with Sandbox([loop]) as box:
        await box.run(loop())
        assert len(entries) == 1


async def test_mistakes_with_fan_out_name_their_cause(open_box):
    @kit.step
    async def decline() -> int:
        raise LookupError("no such card")

    @kit.workflow
    async def careless(listed: bool) -> int:
        call = decline()
        try:
            return (await kit.fan_out([call] if listed else call))[0].value
        finally:
            call.close()

    async with open_box([careless]) as box:
        with pytest.raises(AttributeError, match=r"failed.*no such card"):
            await box.run(careless(True))
        with pytest.raises(kit.UsageError, match="list of calls"):
            await box.run(careless(False))
