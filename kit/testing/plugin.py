"""The pytest plugin. Its fixture is not async, so it works under any plugin that runs async tests.

pytest loads it in every project of an environment that holds kit. So it is installed as a top-level module
(see pyproject.toml), and imports kit only when its fixture is used.
"""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kit.testing import Sandbox


@pytest.fixture
def sandbox() -> "type[Sandbox]":
    """A factory of sandboxes: `async with sandbox(workflows=[...]) as box:`."""
    from kit.testing import Sandbox

    return Sandbox
