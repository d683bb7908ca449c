"""What a running step knows of itself, and who may have its idempotency key."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import msgspec

from .._model.errors import UsageError
from .._model.values.fingerprints import Arguments

_taking_a_key = threading.Lock()


class StepScope(Protocol):
    """What the engine offers to a running step."""

    key_holder: "StepCaller | None"
    """The call that has taken the idempotency key."""

    @property
    def run_id(self) -> str: ...
    @property
    def number(self) -> int: ...
    @property
    def idempotency_key(self) -> str: ...
    @property
    def resources(self) -> tuple[object, ...]: ...
    def now(self) -> int: ...
    def publish(self, feed: str, value: bytes) -> None: ...
    async def sleep_until(self, when: int) -> None: ...


class StepCaller(msgspec.Struct, eq=False):
    """A step that another step has called. With no name, the step that the workflow called."""

    name: str = ""
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    failed: bool = False

    def retries(self, earlier: "StepCaller") -> bool:
        if not earlier.failed or earlier.name != self.name:
            return False
        ours, theirs = ({"*": args, **kwargs} for args, kwargs in (self.arguments, earlier.arguments))
        return Arguments(ours, {}).fingerprint() == Arguments(theirs, {}).fingerprint()


step_scope: ContextVar[StepScope | None] = ContextVar("kit.step", default=None)
_caller: ContextVar[StepCaller] = ContextVar("kit.caller", default=StepCaller())  # noqa: B039 (it is never changed)


@contextmanager
def inner_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Surrounds a step that no workflow called, and that so has no idempotency key of its own."""
    outer, call = _caller.get(), StepCaller(name, (args, kwargs))
    _caller.set(call)
    try:
        yield
    except BaseException:
        call.failed = True
        raise
    finally:
        _caller.set(outer)


class Current:
    """`attempt` and `idempotency_key` are those of the step. In workflow code, reading them raises."""

    __slots__ = ("_caller", "_scope", "run_id")

    def __init__(self, run_id: str, scope: StepScope | None = None) -> None:
        self.run_id = run_id
        self._scope = scope
        self._caller = _caller.get()

    @property
    def attempt(self) -> int:
        return self._step("attempt").number

    @property
    def idempotency_key(self) -> str:
        scope, caller = self._step("idempotency_key"), self._caller
        with _taking_a_key:
            holder = scope.key_holder
            if holder is not None and holder is not caller and not caller.retries(holder):
                first, second = (f"{it.name}()" if it.name else "the outer step" for it in (holder, caller))
                raise UsageError(
                    f"{second} would get the idempotency key that {first} has used, and be taken for a repeat of it, "
                    "because steps that a step calls share its key. Call each from the workflow, or pass it a key "
                    "of its own, such as f'{kit.current().idempotency_key}/{item}'."
                )
            scope.key_holder = caller
        return scope.idempotency_key

    def _step(self, name: str) -> StepScope:
        if self._scope is None:
            raise UsageError(f"kit.current().{name} exists only in a step; in a workflow, use kit.uuid()")
        return self._scope

    def __repr__(self) -> str:
        return f"<in run {self.run_id!r}>"
