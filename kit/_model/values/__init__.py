"""Users' values and exceptions as bytes: they come back equal and of the same type, or are refused."""
