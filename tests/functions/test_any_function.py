"""A step or a workflow is the function that its author wrote, whatever its signature and decorators."""

import asyncio
import functools
import inspect
import random

import pytest

import kit
from kit.testing import Sandbox

KINDS = ("only", "plain", "named")


def random_function(rng, is_async):
    """A function that returns what it was given, and a call that fits it."""
    names = {kind: [f"{kind}{n}" for n in range(rng.randrange(3))] for kind in KINDS}
    leading = names["only"] + names["plain"]
    optional = set(leading[rng.randint(0, len(leading)) :]) | {it for it in names["named"] if rng.random() < 0.5}
    rest, more = rng.random() < 0.3, rng.random() < 0.3

    def declared(kind):
        return [f"{it}='default'" if it in optional else it for it in names[kind]]

    parameters = [*declared("only"), *["/"][: len(names["only"])], *declared("plain")]
    parameters += [*(["*rest"] if rest else ["*"][: len(names["named"])]), *declared("named"), *["**more"] * more]
    exec(f"{'async ' * is_async}def function({', '.join(parameters)}): return dict(locals())", made := {})

    def value():
        return rng.choice([rng.randrange(9), "default", None, [rng.random()], {"key": (1, 2)}])

    count = rng.randint(len(set(names["only"]) - optional), len(leading))
    args = [value() for _ in range(count + (rng.randrange(3) if rest and count == len(leading) else 0))]
    by_keyword = [it for it in (*leading[count:], *names["named"]) if it not in names["only"]]
    keys = [it for it in by_keyword if it not in optional or rng.random() < 0.5] + ["extra"] * more
    return made["function"], args, {key: value() for key in rng.sample(keys, len(keys))}


def decorator(change):
    """`change(args, kwargs)` gives the call to pass on, and a note to add to the result."""

    def decorate(function):
        @functools.wraps(function)
        def plain(*args, **kwargs):
            args, kwargs, note = change(args, kwargs)
            return [note, function(*args, **kwargs)]

        @functools.wraps(function)
        async def awaiting(*args, **kwargs):
            args, kwargs, note = change(args, kwargs)
            return [note, await function(*args, **kwargs)]

        return awaiting if inspect.iscoroutinefunction(function) else plain

    return decorate


def watching(rng, args, kwargs):
    return decorator(lambda a, k: (a, k, [list(a), sorted(k)]))


def taking_an_option(rng, args, kwargs):
    kwargs[name := f"option{len(kwargs)}{rng.randrange(999)}"] = True
    return decorator(lambda a, k: (a, {key: it for key, it in k.items() if key != name}, k.get(name)))


def injecting_the_first(rng, args, kwargs):
    injected = [args.pop(0)] if args else []
    return decorator(lambda a, k: ((*injected, *a), k, len(a)))


def injecting_a_keyword(rng, args, kwargs):
    injected = dict([kwargs.popitem()] if kwargs else [])
    return decorator(lambda a, k: (a, k | injected, sorted(k)))


@pytest.mark.parametrize("seed", range(8))
async def test_a_durable_call_of_a_step_gives_what_a_direct_one_does(seed):
    rng, cases = random.Random(seed), []
    for _ in range(40):
        function, args, kwargs = random_function(rng, rng.random() < 0.7)
        step = None
        for layer in range(layers := rng.randint(1, 4)):
            if step is None and rng.randrange(layers - layer) == 0:
                step = kit.step(function)
            if rng.random() < 0.8:
                decorate = rng.choice([watching, taking_an_option, injecting_the_first, injecting_a_keyword])
                decorate = decorate(rng, args, kwargs)
                function, step = decorate(function), step and decorate(step)
        direct = function(*args, **kwargs)
        cases.append((step, args, kwargs, await direct if inspect.iscoroutine(direct) else direct))

    @kit.workflow
    async def calling():
        return [await step(*args, **kwargs) for step, args, kwargs, _ in cases]

    async with Sandbox([calling]) as box:
        assert await box.run(calling()) == [direct for *_, direct in cases]
    assert [await step(*args, **kwargs) for step, args, kwargs, _ in cases] == [direct for *_, direct in cases]


@pytest.mark.parametrize("seed", range(3))
async def test_a_decorator_under_a_workflow_sees_the_call_as_it_was_made(seed):
    rng, cases = random.Random(seed), []
    for index in range(60):
        function, args, kwargs = random_function(rng, True)
        function = watching(rng, args, kwargs)(function)
        cases.append((kit.workflow(name=f"w{index}")(function), args, kwargs, await function(*args, **kwargs)))
    async with Sandbox([workflow for workflow, *_ in cases]) as box:
        for workflow, args, kwargs, direct in cases:
            assert await box.run(workflow(*args, **kwargs)) == direct


async def test_from_json_required_arguments_go_by_position_and_options_by_keyword():
    @kit.workflow
    @decorator(lambda a, k: (a, k, [list(a), k]))
    async def purge(table: str, dry_run: bool = False):
        await asyncio.sleep(1)

    async with Sandbox([purge]) as box:
        noted, _ = await box.run(purge.from_json({"dry_run": True, "table": "orders"}))
    assert noted == [["orders"], {"dry_run": True}]
