"""Small workflows that several suites use."""

import kit

go = kit.Signal("go")
number = kit.Signal("number", int)


@kit.step
async def note(text: str) -> str:
    return text


@kit.step
async def work(seconds: float, label: str = "") -> str:
    await kit.sleep(seconds)
    return label


@kit.workflow
async def echo(text: str) -> str:
    return await note(text)


@kit.workflow
async def waiter(label: str = "") -> str:
    try:
        await go.receive()
    except BaseException:
        await note(f"cleanup {label}")
        raise
    return label


def notes(box):
    return [call["text"] for call in box.calls(note)]


async def status(run):
    return (await run.info()).status


async def statuses(box, **filters):
    return {info.id: info.status for info in await box.engine.list(**filters)}
