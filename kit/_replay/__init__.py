"""The replay core: events in, calls out. It does no I/O and reads no clock."""
