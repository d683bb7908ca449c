"""Ways to break each guarantee, and the tests that must notice. Run them with `make mutants`."""
