"""Fixtures for tests that involve other processes."""

import pytest

from .ledger import Ledger
from .processes import spawning


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def spawn(ledger, tmp_path):
    with spawning(ledger, tmp_path) as spawn:
        yield spawn
