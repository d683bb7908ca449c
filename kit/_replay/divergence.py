"""Telling the user how today's code differs from a run's history."""

from .._model.records import Issued
from .calls import describe

ADVICE = (
    "Restore the code that recorded this run, or guard the change with kit.patched(), then resume it. "
    "Workflow code must take times, ids and random numbers from kit.now(), kit.uuid() and kit.random()."
)


class Blocked(Exception):
    """The run cannot go on as it is. Never raised inside workflow code, which could catch it."""


def diverged(seq: int, recorded: str, attempted: str, line: str | None) -> Blocked:
    where = f", at {line}" if line else ""
    return Blocked(f"checkpoint {seq} recorded {recorded}, but the code {attempted}{where}. {ADVICE}")


def first_difference(recorded: list[Issued], issued: list[Issued]) -> tuple[Issued | None, Issued | None]:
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


def contrast(recorded: Issued | None, issued: Issued | None, ended: bool) -> tuple[str, str]:
    before = "no further call" if recorded is None else describe(recorded)
    if issued is None:
        return before, "ended instead" if ended else "made no such call"
    if recorded is not None and describe(issued) == before:
        return before, f"called {before} " + ("with other arguments" if issued.id == recorded.id else "elsewhere")
    return before, f"called {describe(issued)}"
