"""Real processes, each running one `async def` of the tests."""

import asyncio
import importlib
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from . import ROOT
from .ledger import Ledger, eventually
from .sql import is_postgres, writers_turn


class Process:
    """Runs `await function(database, ledger, **options)`."""

    def __init__(self, function, database, ledger, options, log):
        self._database, self._log = database, log
        arguments = json.dumps([function.__module__, function.__name__, database, ledger.path, options])
        with open(log, "w") as errors:
            self._popen = subprocess.Popen([sys.executable, "-m", __name__, arguments], cwd=ROOT, stderr=errors)
        self.pid = self._popen.pid

    @property
    def alive(self):
        return self._popen.poll() is None

    @property
    def errors(self):
        return self._log.read_text()

    async def exit_code(self, seconds=60):
        await eventually(lambda: not self.alive, seconds)
        return self._popen.returncode

    async def succeeds(self):
        assert await self.exit_code() == 0, self.errors

    def signal(self, number):
        self._popen.send_signal(number)

    def kill(self):
        self._popen.kill()
        self._popen.wait()

    def freeze(self):
        """SIGSTOP, between two SQLite transactions: inside one, it would hold up every other writer."""
        with ExitStack() as stack:
            if not is_postgres(self._database):
                stack.enter_context(writers_turn(self._database))
            self.signal(signal.SIGSTOP)
            os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self.signal(signal.SIGCONT)


@contextmanager
def spawning(ledger, folder):
    """Gives `spawn(function, database, **options)`, and kills whatever is left at the end."""
    processes = []

    def spawn(function, database, **options):
        processes.append(Process(function, database, ledger, options, folder / f"process-{len(processes)}.log"))
        return processes[-1]

    try:
        yield spawn
    finally:
        for process in processes:
            process.kill()
            print(process.errors, end="", file=sys.stderr)


if __name__ == "__main__":
    module, name, database, ledger_path, options = json.loads(sys.argv[1])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits SIG_IGN.
    asyncio.run(getattr(importlib.import_module(module), name)(database, Ledger(ledger_path), **options))
