"""Telling the user how today's code differs from a run's history."""

from .._model.records import Issued, Turn
from . import stacks
from .calls import wait_for
from .state import Blocked, RunState

ADVICE = (
    "Restore the code that recorded this run, or guard the change with kit.patched(), then resume it. "
    "Workflow code must take times, ids and random numbers from kit.now(), kit.uuid() and kit.random()."
)


def check(run: RunState, recorded: Turn, issued: list[Issued]) -> None:
    """Raise `Blocked` unless the turn just replayed did what was recorded."""
    ended = run.ending is not None
    missing, extra = _first_difference(recorded.calls, issued)
    if missing or extra:
        before, now = _contrast(missing, extra, ended)
    elif recorded.ended != ended:
        before, now = ("the run's end", "went on") if recorded.ended else ("a wait", "ended instead")
    else:
        return
    if run.error is not None:
        now += f" ({type(run.error).__name__}: {run.error})"
    raise diverged(run, before, now, extra)


def diverged(run: RunState, recorded: str, attempted: str, call: Issued | None = None) -> Blocked:
    pending = run.pending.get(call.id) if call else None
    line = stacks.line_of(pending.branch) if pending else " or ".join(run.lines()[:3])
    if not line and run.error is not None:
        line = stacks.raising_line(run.error)
    where = f", at {line}" if line else ""
    return Blocked(f"checkpoint {run.seq} recorded {recorded}, but the code {attempted}{where}. {ADVICE}")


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
    before = "no further call" if recorded is None else str(wait_for(recorded))
    if issued is None:
        return before, "ended instead" if ended else "made no such call"
    if recorded is not None and str(wait_for(issued)) == before:
        return before, f"called {before} " + ("with other arguments" if issued.id == recorded.id else "elsewhere")
    return before, f"called {wait_for(issued)}"
