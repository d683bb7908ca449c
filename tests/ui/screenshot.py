"""Makes docs/images/dashboard.png from real runs on a fake clock: `python -m tests.ui.screenshot [FOLDER]`.

With a folder, it writes every page there instead, in light and dark.
"""

import asyncio
import contextlib
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import kit
from kit.testing import Sandbox
from kit.ui import dashboard

from ..support import ROOT
from .browser import chromium, serving

approval = kit.Signal("approval", dict)
delivered = kit.Signal("delivered")


@kit.step
async def reserve_stock(order: int) -> list[str]:
    await kit.sleep(1.4)
    return ["kettle", "teapot"]


@kit.step
async def score_risk(order: int) -> float:
    await kit.sleep(2.3)
    return 0.71


@kit.step(retry=3)
async def charge_card(order: int) -> dict:
    await kit.sleep(1.6)
    if kit.current().attempt < 3 or order % 6 == 1:
        raise ConnectionError("gateway returned 503")
    return {"charge": f"ch_{order}f9Kq", "amount": 18400, "currency": "EUR"}


@kit.step
async def send_receipt(order: int) -> None:
    await kit.sleep(0.9)


@kit.workflow
async def ship_parcel(item: str) -> str:
    await kit.sleep(len(item) / 2 + item.count("a"))
    return f"{item} shipped"


@kit.workflow
async def fulfil_order(order: int) -> str:
    items, _ = await asyncio.gather(reserve_stock(order), score_risk(order))
    await approval.receive()
    await charge_card(order)
    await asyncio.gather(*map(ship_parcel, items), send_receipt(order))
    await kit.sleep(timedelta(days=1))
    await delivered.receive(timeout=timedelta(days=14))
    return "delivered"


async def fill(box):
    await box.engine.schedule("restock", ship_parcel("samples"), cron="0 6 * * *", tz="Europe/Berlin")
    runs = [await box.start(fulfil_order(order), id=f"order-{order}") for order in range(4211, 4219)]
    await box.advance(timedelta(hours=3, minutes=12))
    for run in runs[1:]:
        await run.send(approval, {"approved": True})
    await box.advance(timedelta(hours=29))
    await runs[1].pause()
    await runs[4].send(delivered)
    await runs[3].cancel()
    await box.settle()


async def main(folder):
    async with Sandbox([fulfil_order, ship_parcel], database="shop.db") as box, chromium() as browser:
        await fill(box)
        async with serving(dashboard(box.engine, authorize=lambda _: True)) as url:
            pages = {"dashboard": "run?id=order-4218"}
            if folder:
                pages |= {"runs": "", "failed": "run?id=order-4213&done=send", "schedules": "schedules"}
            for scheme in ("dark", "light") if folder else ("dark",):
                size = {"width": 1280, "height": 968}
                page = await browser.new_page(
                    color_scheme=scheme, viewport=size, device_scale_factor=1 if folder else 2
                )
                for name, path in pages.items():
                    await page.goto(f"{url}/{path}")
                    if name == "dashboard":
                        await page.locator("details.step", has_text="charge_card").locator("summary").click()
                        await page.mouse.move(0, 0)
                    target = folder / f"{name}-{scheme}.png" if folder else IMAGE
                    await page.screenshot(path=target, full_page=bool(folder), animations="disabled")


IMAGE = ROOT / "docs/images/dashboard.png"

if __name__ == "__main__":
    output = Path(os.path.abspath(sys.argv[1])) if sys.argv[1:] else None
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        asyncio.run(main(output))
