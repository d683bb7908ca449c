"""The same four workflows on each engine. Each module gives `opened(database)`, `start`, `signal` and `result`.

- "chain": n sequential steps that each add one.
- "fan": n children that each run a chain of one; returns their sum.
- "wait": returns the value of one signal.
- "doomed": a chain, then a step that kills the process if `DOOMED` is set.
"""

import os
import signal

POLL = 0.001


def die_if_doomed() -> None:
    if os.environ.get("DOOMED"):
        os.kill(os.getpid(), signal.SIGKILL)
