"""An engine's options, checked."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ..._authoring.workflows import Workflow
from ..._model import limits
from ..._model.effects import DEFAULT_QUEUE
from ..._model.errors import UsageError
from ..._model.queues import RunQueue
from ..._model.times import Duration, optional_span, positive_span, span
from ..._store.seam import Durability

T = TypeVar("T", Workflow[..., Any], RunQueue)


class Settings:
    def __init__(
        self,
        workflows: Iterable[object],
        resources: Iterable[object],
        queues: Iterable[RunQueue],
        durability: Durability,
        retention: Duration | None,
        grace: Duration,
        lease: Duration,
        history_limit: int,
        max_steps: int,
        max_threads: int,
        max_runs: int,
        max_bytes: int,
    ) -> None:
        limits.check_choice("durability", durability, "full", "process")
        limits.require_count("history_limit", history_limit, least=10)
        self.workflows = workflows_by_name(workflows)
        self.queues = {DEFAULT_QUEUE: RunQueue(DEFAULT_QUEUE)} | _by_name(
            queues, RunQueue, "queues", "kit.RunQueue objects"
        )
        self.resources = tuple(resources)
        if isinstance(resources, Mapping) or any(isinstance(it, type) for it in self.resources):
            raise UsageError("resources= takes a list of objects, such as [Client()]; steps find them by their type")
        self.durability = durability
        self.retention = optional_span(retention, "retention")
        self.grace = max(0, span(grace, "grace"))
        self.lease = positive_span(lease, "lease")
        self.history_limit = history_limit
        self.max_steps, self.max_threads, self.max_runs, self.max_bytes = max_steps, max_threads, max_runs, max_bytes
        for name in ("max_steps", "max_threads", "max_runs", "max_bytes"):
            limits.require_count(name, getattr(self, name))

    def check_start(self, called: Workflow[..., Any], queue: str | None) -> None:
        """Refuse a start that would wait for ever in the default queue, or that would run other code."""
        if self.workflows and queue is None and called.name not in self.workflows:
            raise UsageError(
                f"this engine does not serve the workflow {called.name!r}; add it to Engine(workflows=[...]), "
                "or name a queue that another engine serves"
            )
        if queue is None or queue in self.queues:
            self.check_no_namesake(called)

    def check_no_namesake(self, called: Workflow[..., Any]) -> None:
        served = self.workflows.get(called.name, called)
        if served is not called and not served.stands_for(called):
            ours, theirs = (it.original.function.__module__ for it in (served, called))
            raise UsageError(
                f"this engine serves another workflow named {called.name!r}, from {ours}, and would run it in place "
                f"of the one from {theirs} that was called. Give one of them another name=; or, if the workflow "
                "has been defined again, open a new engine with the new definition."
            )


def workflows_by_name(workflows: Iterable[object]) -> dict[str, Workflow[..., Any]]:
    """Takes any objects because mypy sees a list of workflows with different parameters as `list[object]`."""
    return _by_name(workflows, Workflow, "workflows", "functions marked with @kit.workflow")


def _by_name(items: Iterable[object], kind: type[T], option: str, wanted: str) -> dict[str, T]:
    if not isinstance(items, Iterable) or isinstance(items, str):
        raise UsageError(f"{option}= takes a list; write {option}=[...]")
    named: dict[str, T] = {}
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(f"{option}= takes {wanted}, not {item!r}")
        if named.setdefault(item.name, item) != item:
            raise UsageError(f"two {option} are named {item.name!r}; give one of them another name=")
    return named
