"""Tests for the guarantees of docs/guarantees.md, through the public API. `tests/mutants` shows that they can fail."""
