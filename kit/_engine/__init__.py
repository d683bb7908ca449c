"""The engine: it owns runs, executes their steps, batches commits and wakes what is due."""
