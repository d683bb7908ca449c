"""The HTTP side. Each worker process opens its own engine on the same database."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, StringConstraints

import kit

from .orders import QUEUE, Order, fulfil, paid, progress
from .shop import Shop

Name = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]


class NewOrder(BaseModel):
    customer: Name
    item: Name
    country: Name


class PaymentEvent(BaseModel):
    event_id: Name
    order_id: Name
    paid: bool


async def current_engine(request: Request) -> kit.Engine:
    engine: kit.Engine = request.state.engine
    return engine


Engine = Annotated[kit.Engine, Depends(current_engine)]
router = APIRouter()


@router.put("/orders/{order_id}", status_code=202)
async def place_order(order_id: Name, new: NewOrder, engine: Engine) -> None:
    """The order's id is the run's, so a client can safely send this again."""
    order = Order(order_id, new.customer, new.item, new.country)
    await engine.start(fulfil(order), id=order_id, queue_key=order.customer)


@router.post("/webhooks/payment", status_code=204)
async def payment_webhook(event: PaymentEvent, engine: Engine) -> None:
    """Providers repeat their events; the key drops the repeats. A real service checks their signature first."""
    run = await engine.get(event.order_id)
    await run.send(paid, event.paid, idempotency_key=event.event_id)


@router.get("/orders/{order_id}")
async def show_order(order_id: Name, engine: Engine, request: Request) -> dict[str, Any]:
    run = await engine.get(order_id)
    info = await run.info()
    actions = await asyncio.to_thread(request.app.state.shop.actions, order_id)
    return {"status": info.status, "progress": await run.latest(progress), "error": info.error, "actions": actions}


@router.get("/orders/{order_id}/events")
async def order_events(
    order_id: Name, engine: Engine, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> StreamingResponse:
    """Server-sent events. A browser that reconnects, to any worker, goes on from where it was."""
    run = await engine.get(order_id)

    async def events() -> AsyncIterator[str]:
        async for entry in run.stream(progress, after=last_event_id):
            yield f"id: {entry.seq}\ndata: {json.dumps(entry.value)}\n\n"
        yield f"event: closed\ndata: {json.dumps((await run.info()).status)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, kit.RunNotFound) else 409)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, kit.Engine]]:
    async with kit.Engine("orders.db", [fulfil], resources=[app.state.shop], queues=[QUEUE]) as engine:
        yield {"engine": engine}


def create_app(shop: Shop | None = None) -> FastAPI:
    app = FastAPI(lifespan=lifespan)
    app.state.shop = shop or Shop(Path("shop.db"))
    app.include_router(router)
    for error in (kit.RunNotFound, kit.RunExists, kit.RunClosed):
        app.add_exception_handler(error, refuse)
    return app
