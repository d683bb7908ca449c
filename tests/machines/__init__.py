"""The state machines on their own: no database, no loop and no clock."""
