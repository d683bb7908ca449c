"""The order workflow. It knows nothing of HTTP."""

from dataclasses import dataclass
from datetime import timedelta

import kit

from .shop import Shop

COUNTRIES = {"DE", "FR", "US"}


@dataclass
class Order:
    id: str
    customer: str
    item: str
    country: str


class PaymentDeclined(Exception):
    pass


class Undeliverable(Exception):
    pass


paid = kit.Signal("paid", bool)
progress = kit.Feed("progress", str)
QUEUE = kit.RunQueue("orders", per_key=1)  # With the customer as the key: one order at a time, oldest first.


def tell_shop(action: str, order: Order) -> None:
    kit.resource(Shop).perform(action, order.id, kit.current().idempotency_key)


@kit.step(retry=5)
def reserve(order: Order) -> None:
    tell_shop("reserve", order)


@kit.step(retry=20)
def release(order: Order) -> None:
    tell_shop("release", order)


@kit.step(retry=5)
def charge(order: Order) -> None:
    """Only begins the payment. The provider reports its outcome to the webhook."""
    tell_shop("charge", order)


@kit.step(retry=20)
def reverse_charge(order: Order) -> None:
    """Cancels the payment, or refunds it if it went through."""
    tell_shop("reverse_charge", order)


@kit.step(retry=5, no_retry=Undeliverable)
def ship(order: Order) -> None:
    if order.country not in COUNTRIES:
        raise Undeliverable(f"no carrier serves {order.country}")
    tell_shop("ship", order)


@kit.workflow(queue=QUEUE.name)
async def fulfil(order: Order) -> None:
    async with kit.Saga() as saga:
        # Each undo is registered first, because a step that fails may still have had its effect.
        saga.on_failure(release, order)
        await reserve(order)
        progress.publish("reserved")

        saga.on_failure(reverse_charge, order)
        await charge(order)
        progress.publish("awaiting payment")
        if not await paid.receive(timeout=timedelta(minutes=30)):
            raise PaymentDeclined(f"the payment for {order.id} was declined")
        progress.publish("paid")

        await ship(order)
    progress.publish("shipped")
