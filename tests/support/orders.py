"""A workload for the simulation and the chaos benchmark, and the audit that holds it to the guarantees.

Clients note each acknowledgement in a ledger. Every execution of a step notes a fresh token and returns it,
so a result says which executions were checkpointed, and the ledger says which ones happened.

Orders are quick and varied. Shipments are slow and large: they come in a burst that makes a backlog, or alone.
"""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import tenacity

import kit

from .ledger import Ledger

item = kit.Signal("item", int)
NO_MORE = -1
COOLING_OFF = 0.05

BURST = 40
CARGO_BYTES = 200_000
HAUL_SECONDS = 0.5
SAIL_SECONDS = 2.5
"""Longer than it takes to lose a lease, so that an old owner can come back while the new one is in the step."""
BACKLOG_TIMEOUT = 10
"""Of each run in a burst, in seconds. One engine needs `BURST * HAUL_SECONDS` to work a burst off."""


@dataclass
class Receipt:
    items: list[int] = field(default_factory=list)
    tokens: dict[str, str] = field(default_factory=dict)
    cooled_for: float | None = None
    cancelled: bool = False


@kit.step(retry=tenacity.Retrying(stop=tenacity.stop_after_attempt(2), wait=tenacity.wait_fixed(0.02)))
async def effect(order_id: str, name: str, after: list[str]) -> str:
    if name == "pay" and kit.current().attempt == 1:
        raise ConnectionError("the first attempt always fails")
    token = _note_effect(order_id, name, after)
    await asyncio.sleep(kit.resource(random.Random).uniform(0, 0.04))
    return token


def _note_effect(order_id, name, after):
    token = f"{kit.resource(random.Random).getrandbits(64):x}"
    kit.resource(Ledger).note("effect", order_id, name, token, after, kit.current().idempotency_key)
    return token


@kit.workflow
async def parcel(order_id: str, name: str, after: list[str], token: str | None = None) -> str:
    if token is None:
        kit.continue_as_new(parcel(order_id, name, after, await effect(order_id, name, after)))
    return token


@kit.workflow
async def order(order_id: str) -> Receipt:
    receipt = Receipt()

    async def do(name, call=effect):
        receipt.tokens[name] = await call(order_id, name, list(receipt.tokens.values()))

    try:
        await do("open")
        while (number := await item.receive()) != NO_MORE:
            receipt.items.append(number)
            await do(f"item {len(receipt.items)}")
        began = kit.now()
        await asyncio.sleep(COOLING_OFF)
        receipt.cooled_for = (kit.now() - began).total_seconds()
        await asyncio.gather(do("left", parcel), do("right", parcel))
        await do("pay")
    except asyncio.CancelledError:
        receipt.cancelled = True
        await do("undo")
    return receipt


@dataclass
class Delivery:
    token: str
    cargo: bytes


@kit.step(concurrency=1)
async def haul(shipment_id: str, cargo: bytes) -> Delivery:
    return await _carry(shipment_id, cargo, HAUL_SECONDS)


@kit.step
async def sail(shipment_id: str, cargo: bytes) -> Delivery:
    return await _carry(shipment_id, cargo, SAIL_SECONDS)


async def _carry(shipment_id, cargo, seconds):
    token = _note_effect(shipment_id, "carry", [])
    await asyncio.sleep(seconds)
    return Delivery(token, cargo[::-1])


@kit.workflow
async def by_road(shipment_id: str, cargo: bytes) -> Delivery:
    return await haul(shipment_id, cargo)


@kit.workflow
async def by_sea(shipment_id: str, cargo: bytes) -> Delivery:
    return await sail(shipment_id, cargo)


def _cargo_of(shipment_id):
    """Each shipment has its own, and the audit can make it again, so the ledger need not hold it."""
    return random.Random(shipment_id).randbytes(CARGO_BYTES)


def engine_options(ledger, dice):
    queues = [kit.RunQueue("limited", concurrency=2, per_key=2)]
    return {"workflows": [order, parcel, by_road, by_sea], "queues": queues, "resources": [ledger, dice]}


async def place(order_id, pick_engine, ledger, dice):
    """Act as one customer, who may die at any line."""

    async def soon():
        await asyncio.sleep(dice.uniform(0, 0.05))
        return await pick_engine().get(order_id)

    ledger.note("asked", order_id, "start")
    routing = {"queue": "limited", "queue_key": dice.choice("abcdefgh")} if dice.random() < 0.2 else {}
    await pick_engine().start(order(order_id), id=order_id, **routing)
    ledger.note("acknowledged", order_id, "start")
    ending = dice.choice([[NO_MORE]] * 4 + [["cancel"], [NO_MORE, "cancel"]])
    for action in [*range(dice.randint(0, 4)), *ending]:
        if dice.random() < 0.1:
            with suppress(kit.RunClosed):
                await (await soon()).pause()
                await (await soon()).resume()
        run = await soon()
        ledger.note("asked", order_id, action)
        await (run.cancel() if action == "cancel" else run.send(item, action))
        ledger.note("acknowledged", order_id, action)


async def ship(workflow, shipment_id, engine, ledger, timeout=None):
    ledger.note("asked to ship", shipment_id)
    await engine.start(workflow(shipment_id, _cargo_of(shipment_id)), id=shipment_id, timeout=timeout)
    ledger.note("agreed to ship", shipment_id)


def burst(name, engine, ledger, timeout=BACKLOG_TIMEOUT):
    """The starts that make a backlog, to be awaited together."""
    return [ship(by_road, f"{name}-{number}", engine, ledger, timeout) for number in range(BURST)]


@dataclass
class Audit:
    orders: int = 0
    shipments: int = 0
    acknowledgements: int = 0
    steps: int = 0
    rerun_in_flight: int = 0
    blamed: int = 0
    """Runs that were in so many crashes in a row that they blocked, and that the audit resumed."""
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)

    @property
    def faults(self):
        return self.lost + self.wrong + self.repeated


async def audit(engine, ledger, patience):
    """Finish the orders whose customers died, give every run `patience` seconds to close, and check them."""
    report = Audit()
    asked, acknowledged = _by_order(ledger, "asked"), _by_order(ledger, "acknowledged")
    runs = {}
    for order_id in asked:
        with suppress(kit.RunNotFound, kit.RunClosed):
            runs[order_id] = await engine.get(order_id, order)
            if not {(NO_MORE,), ("cancel",)} & set(acknowledged[order_id]):
                await runs[order_id].send(item, NO_MORE)
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            await _all_closed(engine, report)
    effects = _by_order(ledger, "effect")
    for order_id in asked:
        report.acknowledgements += len(acknowledged[order_id])
        if order_id in runs:
            report.orders += 1
            actions = [[action for (action,) in it[order_id]] for it in (asked, acknowledged)]
            await _check(report, runs[order_id], *actions, effects[order_id])
        elif acknowledged[order_id]:
            report.lost.append(f"{order_id}: its start was acknowledged, but it does not exist")
    agreed = _by_order(ledger, "agreed to ship")
    report.acknowledgements += len(agreed)
    for shipment_id in _by_order(ledger, "asked to ship"):
        try:
            await _check_shipment(report, await engine.get(shipment_id), effects[shipment_id])
        except kit.RunNotFound:
            if shipment_id in agreed:
                report.lost.append(f"{shipment_id}: its start was acknowledged, but it does not exist")
    return report


def _by_order(ledger, kind):
    grouped = defaultdict(list)
    for order_id, *rest in ledger.entries(kind):
        grouped[order_id].append(tuple(rest))
    return grouped


async def _all_closed(engine, report):
    while open_runs := await engine.list([status for status in kit.Status if not status.closed], limit=10_000):
        for info in open_runs:
            blamed = info.status is kit.Status.BLOCKED and "its process died" in info.error
            report.blamed += blamed
            if blamed or info.status is kit.Status.PAUSED:
                await (await engine.get(info.id)).resume()
        await asyncio.sleep(0.2)


async def _check(report, run, asked, acknowledged, effects):
    info = await run.info()
    if info.status is kit.Status.COMPLETED:
        receipt = await run.result()
    elif info.status is kit.Status.CANCELLED and not effects:  # Before any of its code ran.
        receipt = Receipt(cancelled=True)
    else:
        report.wrong.append(f"{run.id}: it is {info.status} ({info.error or info.waiting_on})")
        return
    arrived = receipt.items
    if receipt.cancelled:
        arrived = [it.value for it in await run.history() if it.kind == "signal"]
    elif "cancel" in acknowledged and NO_MORE not in asked:
        report.lost.append(f"{run.id}: its cancel was acknowledged, but never arrived")
    for number in acknowledged:
        if isinstance(number, int) and number != NO_MORE and number not in arrived:
            report.lost.append(f"{run.id}: signal {number} was acknowledged, but never arrived")
    if receipt.items != asked[1 : len(receipt.items) + 1] or (receipt.cancelled and "cancel" not in asked):
        report.wrong.append(f"{run.id}: it was sent {asked[1:]}, and gave {receipt}")
    if not receipt.cancelled and receipt.cooled_for < COOLING_OFF:
        report.wrong.append(f"{run.id}: its timer fired after {receipt.cooled_for} seconds")
    _check_effects(report, run.id, receipt.tokens, effects)


async def _check_shipment(report, run, effects):
    report.shipments += 1
    info = await run.info()
    if info.status is not kit.Status.COMPLETED:
        report.wrong.append(f"{run.id}: it is {info.status} ({info.error or info.waiting_on})")
        return
    delivery = await run.result()
    if delivery.cargo[::-1] != _cargo_of(run.id):
        report.wrong.append(f"{run.id}: its cargo has changed")
    _check_effects(report, run.id, {"carry": delivery.token}, effects)


def _check_effects(report, order_id, checkpointed, effects):
    for name, token in checkpointed.items():
        tokens = [it for effect_name, it, _, _ in effects if effect_name == name]
        report.steps += 1
        if token not in tokens:
            report.wrong.append(f"{order_id}: no execution of {name} returned {token}")
        elif token != tokens[-1]:
            report.repeated.append(f"{order_id}: {name} ran again after the execution that was checkpointed")
        else:
            report.rerun_in_flight += len(tokens) - 1
        if len({key for effect_name, _, _, key in effects if effect_name == name}) > 1:
            report.wrong.append(f"{order_id}: {name} ran under two idempotency keys")
    for name, _, after, _ in effects:
        if not set(after) <= set(checkpointed.values()):
            report.repeated.append(f"{order_id}: {name} acted on the result of a step that later ran again")
