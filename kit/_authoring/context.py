"""Where the calling code is: in a workflow, in a step, or in neither."""

import logging
import random as stdlib_random
import uuid as stdlib_uuid
from collections.abc import MutableMapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

from .._model import limits
from .._model.errors import UsageError
from .._model.records import derive
from .._model.times import to_datetime
from .._model.values.shapes import type_name
from .._replay.execution import Execution, current_execution
from .step_scope import Current, step_scope

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


def require_workflow(what: str, instead: str = "") -> Execution:
    execution = current_execution()
    if execution is None:
        raise UsageError(f"{what} works only in workflow code" + (f"; {instead}" if instead else ""))
    return execution


async def durable(what: str, instead: str = "") -> Execution:
    """The execution in which to make a durable call. One that is being unloaded refuses."""
    execution = require_workflow(what, instead)
    if execution.loop.is_closed():
        await execution.refuse()
    return execution


def forbid_workflow(what: str) -> None:
    if execution := current_execution():
        problem = f"{what} cannot be used in workflow code, because its answer could differ on replay"
        raise execution.misused(UsageError(f"{problem}; move this into a @kit.step"))


def current() -> Current:
    """The run, and in a step its attempt and idempotency key."""
    if execution := current_execution():
        return Current(execution.run_id)
    if scope := step_scope.get():
        return Current(scope.run_id, scope)
    raise UsageError("kit.current() works only in a workflow, or in a step that a workflow called")


def resource(kind: "TypeForm[T]") -> T:
    """The object of this type in `Engine(resources=[...])`."""
    forbid_workflow("kit.resource()")
    scope = step_scope.get()
    if scope is None:
        raise UsageError("kit.resource() works only in a step that a workflow called")
    matches: list[Any] = [it for it in scope.resources if type(it) is kind]
    matches = matches or [it for it in scope.resources if _provides(it, kind)]
    if len(matches) != 1:
        problem = f"{len(matches)} resources are" if matches else "no resource is"
        raise UsageError(f"{problem} a {type_name(kind)}; pass exactly one in Engine(resources=[...])")
    return matches[0]  # type: ignore[no-any-return]


def _provides(it: object, kind: Any) -> bool:
    try:
        return isinstance(it, kind)
    except TypeError:  # A protocol that is not runtime-checkable.
        return all(hasattr(it, name) for name in dir(kind) if not name.startswith("_"))


def now() -> datetime:
    """In a workflow, the time of the latest event, which is the same on replay. Elsewhere, the time."""
    if execution := current_execution():
        return to_datetime(execution.now)
    scope = step_scope.get()
    return to_datetime(scope.now()) if scope else datetime.now(UTC)


def random() -> stdlib_random.Random:
    """In a workflow, this task's generator, which gives the same numbers on replay."""
    execution = current_execution()
    if execution is None:
        return stdlib_random.Random()
    branch = execution.loop.branch()
    if branch.random is None or branch.random[0] != execution.seed:
        seed = int(derive(execution.seed, f"random/{branch.path}"), 16)
        branch.random = execution.seed, stdlib_random.Random(seed)
    return branch.random[1]


def uuid() -> stdlib_uuid.UUID:
    """A random UUID that, in a workflow, is the same on replay."""
    execution = current_execution()
    if execution is None:
        return stdlib_uuid.uuid4()
    branch = execution.loop.branch()
    branch.draws += 1
    return stdlib_uuid.UUID(derive(execution.seed, f"uuid/{branch.path}/{branch.draws}"), version=4)


def patched(name: str) -> bool:
    """False while replaying history that was recorded before this patch existed, else True."""
    return require_workflow("kit.patched()").patched(limits.check_name("a patch's name", name))


class _RunLogger(logging.LoggerAdapter[logging.Logger]):
    def isEnabledFor(self, level: int) -> bool:
        execution = current_execution()
        return (execution is None or execution.live) and super().isEnabledFor(level)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        where = current_execution() or step_scope.get()
        kwargs["extra"] = {"run_id": where and where.run_id, **(kwargs.get("extra") or {})}
        return msg, kwargs


logger = _RunLogger(logging.getLogger("kit.workflow"))
"""Silent while a run replays or unloads. Its records carry `run_id`."""
