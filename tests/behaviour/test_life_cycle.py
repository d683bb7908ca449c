import asyncio
import logging
from datetime import timedelta

import pytest

import kit

from ..support import DAY, HOUR, MINUTE
from .common import echo, go, note, notes, number, status, statuses, waiter, work

progress = kit.Feed("progress", str)


@kit.step(retry=2)
async def fragile(label: str = "") -> str:
    keys = kit.resource(list)
    keys.append((kit.current().idempotency_key, kit.current().attempt))
    if len(keys) <= 2:
        raise OSError("down")
    return "up"


async def test_a_timeout_counts_from_leaving_the_queue_and_lets_clean_up_run(open_box):
    async with open_box([waiter]) as box:
        began = box.now
        with pytest.raises(kit.RunTimedOut) as raised:
            await box.run(waiter("a"), timeout=HOUR, delay=DAY)
        assert (box.now - began, notes(box)) == (timedelta(days=1, hours=1), ["cleanup a"])
    assert not isinstance(raised.value, TimeoutError)


async def test_a_timeout_spans_continuations(open_box):
    @kit.workflow(timeout=HOUR)
    async def polling() -> None:
        await kit.sleep(25 * MINUTE)
        kit.continue_as_new(polling())

    async with open_box([polling]) as box:
        began = box.now
        with pytest.raises(kit.RunTimedOut):
            await box.run(polling())
        assert box.now - began == timedelta(hours=1)


async def test_a_workflow_retry_restarts_with_a_fresh_history(open_box):
    @kit.workflow(retry=3, timeout=HOUR)
    async def persistent() -> int:
        await kit.start(waiter())
        if (value := await number.receive()) < 0:
            raise ValueError
        return value

    async with open_box([persistent, waiter]) as box:
        run = await box.start(persistent())
        await box.advance(HOUR)
        assert "retry" in (await run.info()).waiting_on
        await run.send(number, -1)
        await run.send(number, 5)
        assert await box.finish(run) == 5
        assert (await run.info()).attempt == 3
        assert [it.value for it in await run.history() if it.kind == "signal"] == [5]
        assert list((await statuses(box, parent=run.id)).values()) == ["terminated"] * 3


async def test_continue_as_new_unwinds_first_and_a_pending_cancel_wins(open_box):
    @kit.workflow
    async def rounds(left: int) -> str:
        progress.publish(f"{left} left")
        try:
            if left:
                kit.continue_as_new(rounds(left - 1))
            return "done"
        finally:
            await asyncio.shield(work(MINUTE))

    async with open_box([rounds]) as box:
        run = await box.start(rounds(2))
        assert await box.finish(run) == "done"
        assert [(it.seq, it.value) async for it in run.stream(progress)] == [
            (1, "2 left"),
            (2, "1 left"),
            (3, "0 left"),
        ]
        run = await box.start(rounds(2))
        await run.cancel()
        with pytest.raises(kit.RunCancelled):
            await box.finish(run)


async def test_pause_starts_nothing_and_loses_nothing(open_box):
    @kit.workflow
    async def staged() -> list[str | int]:
        return [await work(MINUTE, "first"), await note("second"), await number.receive(timeout=HOUR)]

    async with open_box([staged]) as box:
        run = await box.start(staged())
        await run.pause()
        await run.send(number, 3)
        await box.advance(DAY)
        await box.crash()
        assert (await status(run), notes(box)) == ("paused", [])
        await run.resume()
        assert await box.finish(run) == ["first", "second", 3]
        assert len(box.calls(work)) == 1


@pytest.mark.parametrize("paused_for", [0, MINUTE, 2 * MINUTE])
async def test_resume_while_steps_are_still_running_repeats_none(open_box, paused_for):
    @kit.workflow
    async def both() -> list[str]:
        return await asyncio.gather(work(MINUTE, "a"), work(HOUR, "b"))

    async with open_box([both]) as box:
        run = await box.start(both())
        await run.pause()
        await box.advance(paused_for)
        await run.resume()
        assert await box.finish(run) == ["a", "b"]
        assert len(box.calls(work)) == 2


async def test_a_pending_run_can_be_paused(open_box):
    async with open_box([echo]) as box:
        run = await box.start(echo("x"), delay=HOUR)
        await run.pause()
        await box.advance(DAY)
        assert notes(box) == []
        await run.resume()
        assert await box.finish(run) == "x"


async def test_resume_runs_the_failed_step_again_with_its_key_and_fresh_attempts(open_box):
    @kit.workflow(timeout=HOUR)
    async def job() -> list[str]:
        await note("before")
        return await asyncio.gather(fragile(), work(MINUTE, "sibling"))

    async with open_box([job], resources=[keys := []]) as box:
        run = await box.start(job())
        with pytest.raises(OSError, match="down"):
            await box.finish(run)
        await box.advance(DAY)
        await run.resume()
        assert await box.finish(run) == ["up", "sibling"]
        assert notes(box) == ["before"]
        assert any(it.superseded and it.error == "OSError: down" for it in await run.history())
    assert [attempt for _, attempt in keys] == [1, 2, 1]
    assert len({key for key, _ in keys}) == 1


@pytest.mark.parametrize("last", ["start", "step", "signal", "timer", "child"])
async def test_resume_after_a_bug_repeats_and_loses_nothing(open_box, last):
    fixed = []

    @kit.workflow
    async def buggy() -> str:
        events = {
            "step": lambda: note("x"),
            "signal": go.receive,
            "timer": lambda: kit.sleep(1),
            "child": lambda: echo("x"),
        }
        if last in events:
            await events[last]()
        return fixed[0]

    async with open_box([buggy, echo]) as box:
        run = await box.start(buggy(), signal=(go, None))
        for _ in range(2):
            with pytest.raises(IndexError):
                await box.finish(run)
            await run.resume()
            await box.settle()
        fixed.append("fixed")
        await run.resume()
        assert await box.finish(run) == "fixed"
        assert notes(box) == (["x"] if last in ("step", "child") else [])


async def test_resume_refuses_once_a_parent_or_a_close_policy_has_acted(open_box):
    @kit.workflow
    async def failing(with_child: bool) -> None:
        if with_child:
            await kit.start(waiter())
        raise KeyError

    @kit.workflow
    async def parent() -> None:
        await (await kit.start(failing(False), id="child")).result()

    async with open_box([failing, parent, waiter]) as box:
        await box.start(parent())
        for run, effect in ((await box.engine.get("child"), "told"), (await box.start(failing(True)), "close policy")):
            with pytest.raises(kit.UsageError, match=f"{effect}.*fork"):
                await run.resume()


async def test_a_fork_keeps_the_past_and_gets_new_keys_after_it(open_box):
    @kit.step
    async def key() -> str:
        return kit.current().idempotency_key

    @kit.workflow
    async def job() -> list[str]:
        progress.publish("early")
        values = [str(kit.uuid()), await key(), await work(MINUTE), await key(), str(kit.uuid())]
        progress.publish("late")
        return [*values, str(await number.receive())]

    async with open_box([job]) as box:
        run = await box.start(job())
        await run.send(number, 1)
        original = await box.finish(run)
        fork = await run.fork(at=[it.seq for it in await run.history() if it.name == "key"][1], id="fork")
        await box.crash()
        forked = await box.finish(fork)
        assert [a == b for a, b in zip(original, forked, strict=True)] == [True, True, True, False, False, True]
        assert [it.value async for it in fork.stream(progress)] == ["early", "late"]
        assert len(box.calls(work)) == 1
        with pytest.raises(kit.RunExists):
            await run.fork(at=1, id="fork")
        with pytest.raises(kit.UsageError, match="checkpoints 0 to"):
            await run.fork(at=99)


async def test_a_fork_can_cut_anywhere_but_across_a_child(open_box):
    @kit.workflow
    async def parent() -> str:
        return await note("a") + await echo("b")

    async with open_box([parent, echo]) as box:
        run = await box.start(parent())
        for checkpoint in await run.history():
            if checkpoint.kind == "child":
                with pytest.raises(kit.UsageError, match="child"):
                    await run.fork(at=checkpoint.seq)
            else:
                assert await box.finish(await run.fork(at=checkpoint.seq)) == "ab"


async def test_a_blocked_run_queues_input_suspends_its_timeout_and_is_tried_at_the_next_start(open_box):
    label = ["old"]

    @kit.workflow(timeout=HOUR)
    async def job() -> list[int]:
        await note(label[0])
        return [await number.receive(), await number.receive()]

    async with open_box([job]) as box:
        run = await box.start(job())
        label[0] = "new"
        await box.crash()
        await run.send(number, 1)
        with pytest.raises(kit.RunBlocked, match="other arguments"):
            await box.finish(run)
        await box.advance(DAY)
        label[0] = "old"
        await box.crash()
        await box.advance(MINUTE)
        await run.send(number, 2)
        assert await box.finish(run) == [1, 2]


async def test_the_history_limit_warns_then_blocks_and_loses_nothing(open_box, caplog):
    @kit.workflow
    async def long() -> int:
        return len([await note(str(n)) for n in range(60)])

    async with open_box([long], history_limit=50) as box:
        with pytest.raises(kit.RunBlocked, match="continue_as_new"):
            await box.run(long(), id="long")
        before = notes(box)
    warning = next(it for it in caplog.records if it.levelno == logging.WARNING)
    assert "continue_as_new" in warning.message
    async with open_box([long]) as box:
        assert await box.finish(await box.engine.get("long")) == 60
        assert before + notes(box) == [str(n) for n in range(60)]


async def test_jitter_spreads_sleeps_and_replays(open_box):
    @kit.workflow
    async def nap() -> float:
        began = kit.now()
        await kit.sleep(HOUR, jitter=MINUTE)
        return (kit.now() - began).total_seconds()

    async with open_box([nap]) as box:
        runs = [await box.start(nap()) for _ in range(5)]
        await box.crash()
        lengths = {await box.finish(run) for run in runs}
    assert len(lengths) == 5
    assert all(HOUR <= length <= HOUR + MINUTE for length in lengths)
