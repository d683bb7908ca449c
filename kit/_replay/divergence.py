"""Telling the user how today's code differs from a run's history."""

from typing import TYPE_CHECKING

from .._model.records import Issued, Turn
from . import stacks
from .calls import describe

if TYPE_CHECKING:
    from .execution import Execution

ADVICE = (
    "Restore the code that recorded this run, or guard the change with kit.patched(), then resume it. "
    "Workflow code must take times, ids and random numbers from kit.now(), kit.uuid() and kit.random()."
)


class Blocked(Exception):
    """The run cannot go on as it is. Never raised inside workflow code, which could catch it."""


def check(execution: "Execution", recorded: Turn, issued: list[Issued]) -> None:
    """Raise `Blocked` unless the turn just replayed did what was recorded."""
    ended = execution.ending is not None
    missing, extra = _first_difference(recorded.calls, issued)
    if missing or extra:
        before, now = _contrast(missing, extra, ended)
    elif recorded.ended != ended:
        before, now = ("the run's end", "went on") if recorded.ended else ("a wait", "ended instead")
    else:
        return
    if execution.error is not None:
        now += f" ({type(execution.error).__name__}: {execution.error})"
    raise diverged(execution, before, now, extra)


def diverged(execution: "Execution", recorded: str, attempted: str, call: Issued | None = None) -> Blocked:
    pending = execution.pending.get(call.id) if call else None
    line = stacks.line_of(pending.branch) if pending else " or ".join(execution.lines()[:3])
    if not line and execution.error is not None:
        line = stacks.raising_line(execution.error)
    where = f", at {line}" if line else ""
    return Blocked(f"checkpoint {execution.seq} recorded {recorded}, but the code {attempted}{where}. {ADVICE}")


def _first_difference(recorded: list[Issued], issued: list[Issued]) -> tuple[Issued | None, Issued | None]:
    """A recorded call that was not issued, and the call issued in its place. Either may be missing.

    Order within a turn does not count, since it varies between Pythons. Nor do patch markers, so that
    `kit.patched` can be removed, or the fingerprint of a step that has `check_args=False` on either side.
    """
    ours = {(call.id, call.kind == "stop"): call for call in issued if call.kind != "patch"}
    for call in recorded:
        if call.kind == "patch":
            continue
        twin = ours.pop((call.id, call.kind == "stop"), None)
        if twin is None:
            known = {other.id for other in recorded}
            return call, next((other for other in ours.values() if other.id not in known), None)
        unchecked = call.kind == "step" and not (call.fingerprint and twin.fingerprint)
        same_call = (twin.kind, twin.name, twin.target) == (call.kind, call.name, call.target)
        if not (same_call and (unchecked or twin.fingerprint == call.fingerprint)):
            return call, twin
    return None, next(iter(ours.values()), None)


def _contrast(recorded: Issued | None, issued: Issued | None, ended: bool) -> tuple[str, str]:
    before = "no further call" if recorded is None else describe(recorded)
    if issued is None:
        return before, "ended instead" if ended else "made no such call"
    if recorded is not None and describe(issued) == before:
        return before, f"called {before} " + ("with other arguments" if issued.id == recorded.id else "elsewhere")
    return before, f"called {describe(issued)}"
