"""Tests that need the `crowded` extra. They are run by `make test-crowded`, and not by `make test`."""
