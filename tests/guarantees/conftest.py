from ..support.fixtures import ledger, spawn

__all__ = ["ledger", "spawn"]
