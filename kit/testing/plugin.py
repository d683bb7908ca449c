"""The pytest plugin. Its fixture is not async, so it works under any plugin that runs async tests."""

import pytest

from ._sandbox import Sandbox


@pytest.fixture
def sandbox() -> type[Sandbox]:
    """A factory of sandboxes: `async with sandbox(workflows=[...]) as box:`."""
    return Sandbox
