"""The order service, with a shop that hangs once: after it has shipped an order, before the step can say so."""

import os
import threading
from pathlib import Path

from order_service.app import create_app
from order_service.shop import Shop


class HangingShop(Shop):
    def perform(self, action, order_id, idempotency_key):
        is_first_time = action not in self.actions(order_id)
        super().perform(action, order_id, idempotency_key)
        if (action, order_id) == ("ship", "doomed") and is_first_time:
            print(f"hanging in process {os.getpid()}", flush=True)
            threading.Event().wait()


def app():
    return create_app(HangingShop(Path("shop.db")))
