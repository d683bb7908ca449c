"""The side of an engine that users call: starting runs, steering them and hearing of them."""
