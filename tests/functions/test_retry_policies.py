"""A tenacity policy means what it means in tenacity, or is refused where it is defined."""

import asyncio

import anyio
import pytest
import tenacity as t

import kit
from kit.testing import Sandbox

from ..behaviour.test_steps import calling

THRICE = {"stop": t.stop_after_attempt(3)}


class GaveUp(t.RetryError):
    pass


def failing(attempt):
    raise OSError(attempt)


def pending(attempt):
    return "pending"


def third_time_lucky(attempt):
    return "done" if attempt == 3 else failing(attempt)


def trying_again(attempt):
    raise t.TryAgain from KeyError()


CASES = {
    "the last error": (THRICE, failing),
    "success": (THRICE | {"wait": t.wait_exponential()}, third_time_lucky),
    "a rejected result": (THRICE | {"retry": t.retry_if_result(lambda it: it == "pending")}, pending),
    "an ill-typed rejected result": ({"retry": t.retry_if_result(lambda it: it is None)}, [0, None, "ok"].__getitem__),
    "a fallback": (THRICE | {"retry_error_callback": lambda state: f"after {state.attempt_number}"}, failing),
    "an error class": (THRICE | {"retry_error_cls": GaveUp, "reraise": False}, failing),
    "another type": (THRICE | {"retry": t.retry_if_exception_type(KeyError)}, failing),
    "TryAgain": (THRICE | {"retry": t.retry_never}, trying_again),
    "the arguments": (THRICE | {"wait": lambda state: len(state.args[0]) + state.kwargs["by"]}, failing),
    "idle_for": ({"stop": lambda state: state.idle_for >= 10, "wait": t.wait_fixed(2.5)}, failing),
    "statistics": ({"stop": lambda state: state.retry_object.statistics["attempt_number"] >= 4}, failing),
    "the last wait": ({"stop": t.stop_after_attempt(5), "wait": lambda s: (s.upcoming_sleep or 1) * 2}, failing),
    "a broken strategy": ({"wait": lambda state: 1 / 0}, failing),
    "a broken hook": (THRICE | {"before": lambda state: 1 / 0}, failing),
}
if hasattr(t.Retrying(), "enabled"):
    CASES["disabled"] = (THRICE | {"enabled": False}, failing)


def observed(kind, options, seen):
    def hook(name):
        def note(state):
            failed = state.outcome and state.outcome.failed
            sleep = state.next_action and state.next_action.sleep
            seen.append((name, state.fn.__name__, state.attempt_number, failed, sleep, state.idle_for))

        return note

    return kind(**{name: hook(name) for name in ("before", "after", "before_sleep")} | {"reraise": True} | options)


@pytest.mark.parametrize("kind", [t.Retrying, t.AsyncRetrying])
@pytest.mark.parametrize("case", CASES)
async def test_side_by_side(case, kind):
    options, behave = CASES[case]
    theirs, ours, waits = [], [], [0]

    def function(text: str, by: int) -> str:
        theirs.append("call")
        return behave(len(waits))

    try:
        expected = observed(t.Retrying, options | {"sleep": waits.append}, theirs)(function, "abc", by=1)
    except Exception as error:
        expected = type(error).__name__

    @kit.step(retry=observed(kind, options, ours))
    async def function(text: str, by: int) -> str:
        ours.append("call")
        return behave(kit.current().attempt)

    @kit.workflow
    async def flow() -> str:
        try:
            return await function("abc", by=1)
        except Exception as error:
            return type(error).__name__

    async with Sandbox([flow]) as box:
        began, run = box.now, await box.start(flow())
        for wait in waits[1:]:
            await box.crash()
            await box.advance(float(wait))
        assert await box.finish(run) == expected
        assert (box.now - began).total_seconds() == sum(waits)
    assert ours == theirs


async def test_running_out_on_a_rejected_result_can_be_caught_as_in_tenacity():
    step = kit.step(retry=t.Retrying(**THRICE, retry=t.retry_if_result(bool)))(pending)
    async with Sandbox([flow := calling(step, 1)]) as box:
        with pytest.raises(t.RetryError):
            await box.run(flow())


async def later(state): ...


class OwnLoop(t.Retrying):
    def __call__(self, function): ...


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (t.Retrying(sleep=lambda _: None), "sleep="),
        (t.AsyncRetrying(before_sleep=later), "before_sleep= is async"),
        (t.AsyncRetrying(retry=t.asyncio.retry_if_exception(later)), "retry= is async"),
        (t.Retrying(retry=t.retry_any(t.retry_never, t.retry_if_exception(later))), "retry= is async"),
        (OwnLoop(), "OwnLoop.__call__"),
        (t.retry(stop=t.stop_never), "tenacity.Retrying"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_the_definition(policy, cause):
    with pytest.raises(kit.UsageError, match=cause):
        kit.step(retry=policy)(failing)


@pytest.mark.parametrize(
    "options", [{"retry_error_callback": str}, {"before": str}, {"retry": t.retry_never | t.retry_if_result(bool)}]
)
def test_a_workflows_policy_is_refused_if_it_needs_more_than_failures(options):
    with pytest.raises(kit.UsageError, match="only when the run fails"):
        kit.workflow(retry=t.Retrying(**options))(later)


async def test_a_workflows_policy_sees_its_arguments_and_its_waits():
    seen = []
    policy = t.Retrying(
        stop=lambda state: state.idle_for >= 20,
        wait=lambda state: state.args[0],
        before_sleep=lambda state: seen.append((state.attempt_number, state.idle_for)),
    )

    @kit.workflow(retry=policy)
    async def doomed(wait: int) -> None:
        raise OSError

    async with Sandbox([doomed]) as box:
        with pytest.raises(OSError):
            await box.run(doomed(10))
    assert seen == [(1, 10), (2, 20)]


async def test_a_callback_that_changes_the_arguments_is_an_error():
    step = kit.step(retry=t.Retrying(before_sleep=lambda state: state.kwargs["attempt"].append(9)))(failing)
    async with Sandbox([flow := calling(lambda: step(attempt=[1]))]) as box:
        with pytest.raises(kit.UsageError, match="changed the arguments"):
            await box.run(flow())


@pytest.mark.parametrize("error", [PermissionError, kit.UsageError])
async def test_an_error_that_is_never_retried_is_not_retried_inside_a_group(error):
    async def denied():
        raise error

    @kit.step(retry=5, no_retry=[PermissionError])
    async def grouped() -> None:
        async with asyncio.TaskGroup(), anyio.create_task_group() as group:
            group.start_soon(denied)

    async with Sandbox([flow := calling(grouped)]) as box:
        with pytest.raises(ExceptionGroup):
            await box.run(flow())
        assert len(box.calls(grouped)) == 1
