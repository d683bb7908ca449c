"""The architecture page shows the tables as they are."""

import re

from kit._engine.worker.run_machine import RUN_MOVES
from kit._engine.worker.step_machine import STEP_MOVES
from kit._store.moves import MOVES

from ..support import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def diagram(title):
    lines = re.search(rf"```text\n{title}\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()
    return {state.strip(): to.split(" | ") for state, to in (line.split(" -> ") for line in lines)}


def test_a_run_in_memory():
    assert diagram("run") == {state: list(to) for state, to in RUN_MOVES.items() if to}


def test_a_step():
    assert diagram("step") == {state: [f"{to} ({by})" for by, to in it.items()] for state, it in STEP_MOVES.items()}


def test_a_stored_run():
    reached = {}
    for moves in MOVES.values():
        for old, new in moves.items():
            reached.setdefault(old, set()).update([] if old is new else ["closed" if new.closed else new])
    assert {state: set(to) for state, to in diagram("stored").items()} == reached
