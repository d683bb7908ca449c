"""What a running step knows of itself, and who may have its idempotency key."""

import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import msgspec

from .._model.errors import UsageError
from .._model.values.copies import Given
from .._model.values.fingerprints import Arguments
from .._model.values.standard import LEAVES

_taking_a_key = threading.Lock()


class StepScope(Protocol):
    """What the engine offers to a running step."""

    key_use: "KeyUse | None"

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
    async def wait_for_run(self, changed: Awaitable[None]) -> None: ...


class StepCaller(msgspec.Struct, eq=False):
    """A step that another step has called. With no name, the step that the workflow called."""

    name: str = ""
    given: Given = Given((), {})
    failed: bool = False

    def retries(self, earlier: "StepCaller") -> bool:
        return earlier.failed and earlier.name == self.name and earlier._identity() == self._identity()

    def _identity(self) -> object:
        """A fingerprint counts what is not data by its type alone, so that counts by its address here."""
        fingerprint = Arguments({"*": self.given.args, **self.given.kwargs}, {}).fingerprint()
        return fingerprint, [id(it) for it in self.given.copied().shared if type(it) not in LEAVES]


class KeyUse(msgspec.Struct):
    holder: StepCaller
    refusal: UsageError | None = None
    """It fails the step even if that catches it, since the refused call did not do its work."""


step_scope: ContextVar[StepScope | None] = ContextVar("kit.step", default=None)
_caller: ContextVar[StepCaller] = ContextVar("kit.caller", default=StepCaller())  # noqa: B039 (it is never changed)


@contextmanager
def inner_call(name: str, given: Given) -> Iterator[None]:
    """Surrounds a step that no workflow called, and that so has no idempotency key of its own."""
    outer, call = _caller.get(), StepCaller(name, given)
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
            use = scope.key_use = scope.key_use or KeyUse(caller)
            if use.holder is not caller and not caller.retries(use.holder):
                first, second = (f"{it.name}()" if it.name else "the outer step" for it in (use.holder, caller))
                use.refusal = UsageError(
                    f"{second} would get the idempotency key that {first} has read, and be taken for a repeat of it, "
                    "because steps that a step calls share its key. Call each from the workflow; or read the key in "
                    "the outer step alone, and pass each call one of its own, such as f'{key}/{item}'."
                )
                raise use.refusal
            use.holder = caller
        return scope.idempotency_key

    def _step(self, name: str) -> StepScope:
        if self._scope is None:
            raise UsageError(f"kit.current().{name} exists only in a step; in a workflow, use kit.uuid()")
        return self._scope

    def __repr__(self) -> str:
        return f"<in run {self.run_id!r}>"
