"""The dashboard's pages and actions."""

import re
from typing import Any
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from .._engine.client.run import Run
from .._engine.engine import Engine
from .._model.errors import Error, InboxFull, RunClosed, RunExists, RunNotFound, StorageError, UsageError
from .._model.records import Status
from .._operator import admin
from .._operator.operations import APPLIES_TO, awaited_signals, ending, outcome
from .._operator.text import inert, value_text
from . import Authorize
from ._guard import Guard
from ._rendering import link, templates
from ._waterfall import waterfall

_RUNS = 50
_CHECKPOINTS = 200
_CHILDREN = 20
_FORM_BYTES = 4 * 1024 * 1024
_NOTICES = {
    "send": "Sent the signal. If its value has the wrong type, the timeline will show it as set aside.",
    "fork": "This is the new run.",
} | {f"{repair}-{status}": outcome(repair, status, "the run") for repair in APPLIES_TO for status in Status}
"""An action's redirect names its notice, so that a link cannot put words of its own in the page."""


def create_app(engine: Engine, authorize: Authorize) -> Starlette:
    pages = _Pages(engine)
    routes = [
        Route("/", pages.runs),
        Route("/run", pages.run),
        Route("/run", pages.act, methods=["POST"]),
        Route("/checkpoint", pages.checkpoint),
        Route("/queues", pages.queues),
        Route("/schedules", pages.schedules),
        Mount("/static", StaticFiles(packages=[("kit.ui", "static")])),
    ]
    return Starlette(routes=routes, middleware=[Middleware(Guard, authorize)], exception_handlers={Error: pages.error})


class _Pages:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def runs(self, request: Request) -> Response:
        status, workflow, parent, after = (
            request.query_params.get(name) or None for name in ("status", "workflow", "parent", "after")
        )
        runs = await admin.listed(self._engine, status, workflow, parent, _RUNS + 1, after)
        # No index counts one parent's children by status.
        counts = None if parent else await admin.counts(self._engine, workflow)
        return await self._render(
            "runs", runs=runs[:_RUNS], more=len(runs) > _RUNS, counts=counts, statuses=list(Status),
            capped=admin.MOST_COUNTED in (counts or {}).values(), now=admin.now(self._engine),
            status=status, workflow=workflow, parent=parent, after=after,
        )  # fmt: skip

    async def run(self, request: Request, problem: Error | None = None, form: dict[str, str] | None = None) -> Response:
        run = await self._run_of(request)
        info, history, now = await admin.report(run), await run.history(), admin.now(self._engine)
        children = await admin.listed(self._engine, parent=run.id, limit=_CHILDREN + 1)
        end = min(_whole_number(request.query_params.get("before") or str(len(history)), "before"), len(history))
        first, calls = max(0, end - _CHECKPOINTS), history.open_calls
        return await self._render(
            "run", _http_status(problem) if problem else 200, info=info, now=now, ending=ending(history),
            waterfall=waterfall(history[first:end], calls[:_CHECKPOINTS] if end == len(history) else None, info, now),
            first=first, end=end, total=len(history), page=_CHECKPOINTS, forkable=len(history.turns),
            calls_left_out=max(0, len(calls) - _CHECKPOINTS),
            children=children[:_CHILDREN], more_children=len(children) > _CHILDREN,
            awaited_signals=awaited_signals(info),
            notice=_NOTICES.get(request.query_params.get("done", "")),
            problem=problem and str(problem), form=form or {},
        )  # fmt: skip

    async def act(self, request: Request) -> Response:
        run, form = await self._run_of(request), await _form_of(request)
        try:
            return RedirectResponse(await _perform(run, form), 303)
        except Error as problem:
            return await self.run(request, problem, form)

    async def checkpoint(self, request: Request) -> Response:
        """All of a value or an error that the run's page cuts short."""
        history = await (await self._run_of(request)).history()
        if (seq := _whole_number(request.query_params.get("seq", ""), "seq")) >= len(history):
            raise RunNotFound(f"run {history.run_id!r} has no checkpoint {seq}")
        it, of_error = history[seq], request.query_params.get("part") == "error"

        def whole() -> str:
            return inert(it.traceback or it.error or "" if of_error else value_text(it.value).text, keep="\n\t")

        return PlainTextResponse(await run_in_threadpool(whole))

    async def queues(self, request: Request) -> Response:
        return await self._render("queues", queues=await admin.queues(self._engine))

    async def schedules(self, request: Request) -> Response:
        return await self._render("schedules", schedules=await self._engine.schedules(), now=admin.now(self._engine))

    async def error(self, request: Request, error: Exception) -> Response:
        return await self._render("error", _http_status(error), message=str(error))

    async def _run_of(self, request: Request) -> Run[Any]:
        return await self._engine.get(request.query_params.get("id", ""))

    async def _render(self, template: str, code: int = 200, /, **context: Any) -> Response:
        def render() -> str:
            return templates.get_template(f"{template}.html").render(context, database=admin.label(self._engine))

        return HTMLResponse(await run_in_threadpool(render), code)


async def _perform(run: Run[Any], form: dict[str, str]) -> str:
    """Take the form's action, and return the page to go to."""
    action = form.get("action", "")
    if action == "send":
        await admin.send_untyped(run, form.get("signal", ""), form.get("value", "").strip() or "null")
    elif action == "fork":
        run = await run.fork(_whole_number(form.get("at", ""), "the checkpoint"), form.get("new_id") or None)
    elif action in APPLIES_TO:
        before = await run.info()
        await getattr(run, action)()
        action = f"{action}-{before.status}"
    else:
        raise UsageError(f"there is no action {action!r}")
    return link("run", id=run.id, done=action)


async def _form_of(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _FORM_BYTES:
            raise UsageError(f"the form takes over {_FORM_BYTES:,} bytes; send a large value with `kit send`")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=20))
    except ValueError as error:
        raise UsageError(f"the form cannot be read: {error}") from None


def _whole_number(given: str, what: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", given):
        raise UsageError(f"{what} must be a whole number, not {given!r}")
    return int(given)


def _http_status(error: Exception) -> int:
    match error:
        case RunNotFound():
            return 404
        case RunExists() | RunClosed() | InboxFull():
            return 409
        case StorageError():
            return 503
    return 400
