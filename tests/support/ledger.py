"""A record of what happened, kept outside kit and shared by processes."""

import asyncio
import inspect
import json
import os
import time


async def eventually(condition, seconds=60):
    """Poll for something that another process or a thread brings about, and return it."""
    deadline = time.monotonic() + seconds
    while True:
        found = condition()
        if found := await found if inspect.isawaitable(found) else found:
            return found
        assert time.monotonic() < deadline, f"it did not happen within {seconds} seconds"
        await asyncio.sleep(0.01)


class Ledger:
    def __init__(self, path):
        self.path = os.fspath(path)

    def note(self, *entry):
        with open(self.path, "ab", buffering=0) as file:  # One write, so a kill leaves no half of a line.
            file.write(json.dumps(entry).encode() + b"\n")

    def entries(self, *prefix):
        """The rest of each entry that begins with `prefix`, oldest first."""
        with open(self.path, "a+") as file:
            file.seek(0)
            entries = [tuple(json.loads(line)) for line in file if line.endswith("\n")]
        return [entry[len(prefix) :] for entry in entries if entry[: len(prefix)] == prefix]

    def count(self, *prefix):
        return len(self.entries(*prefix))

    async def shows(self, *prefix, times=1):
        await eventually(lambda: self.count(*prefix) >= times)
