"""The side of an engine that serves workflows: it claims runs, takes their turns and executes their steps."""
