import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import kit
from kit.ui import dashboard
from tests.cli import shop

PREFIX = "/admin/work flows"


@pytest.fixture
def gateway():
    return shop.Gateway()


@pytest.fixture
async def engine(database, gateway):
    async with kit.Engine(database, shop.workflows, resources=[gateway]) as engine:
        yield engine


@pytest.fixture
def app(engine):
    """A host application with the dashboard mounted in it."""
    return Starlette(routes=[Mount(PREFIX, dashboard(engine, authorize=lambda request: True))])
