"""Steps and helpers for the replay tests, which need only the core and SQLite."""

import inspect

import kit
from kit.testing import Sandbox, crash_everywhere

go = kit.Signal("go")


@kit.step
async def echo(value):
    return value


@kit.step
async def after(seconds, value=None):
    await kit.sleep(seconds)
    return value


@kit.step
async def fail(seconds=0):
    await kit.sleep(seconds)
    raise ValueError("failed on purpose")


def echoed(box):
    return [call["value"] for call in box.calls(echo)]


async def outcome(function, *others):
    """What `function` returns as a workflow, which must be the same wherever a crash falls."""
    workflow = kit.workflow(function)
    return (await crash_everywhere(lambda box: box.run(workflow()), [workflow, *others])).result


async def run_once(function):
    workflow = kit.workflow(function)
    async with Sandbox([workflow]) as box:
        return await box.run(workflow())


def marked_line(function):
    """How messages name the line of `function` that ends in "# here"."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if line.rstrip().endswith("# here")]
    return f"{inspect.getsourcefile(inspect.unwrap(function))}:{first + offset} "
