"""`kit.RunQueue`."""

from dataclasses import dataclass

from . import limits
from .errors import UsageError
from .times import Duration, positive_span


@dataclass(frozen=True)
class RunQueue:
    """A queue that an engine serves. Its limits hold across all engines, so give each the same ones.

    `concurrency` counts runs that are executing code or steps. `per_key` counts runs of one `queue_key`
    from start to close. `rate` is the most first starts in any stretch of that duration.
    """

    name: str
    concurrency: int | None = None
    per_key: int | None = None
    rate: tuple[int, Duration] | None = None

    def __post_init__(self) -> None:
        limits.check_name("a queue's name", self.name)
        limits.check_count("concurrency", self.concurrency)
        limits.check_count("per_key", self.per_key)
        if self.rate is not None:
            if not isinstance(self.rate, tuple) or len(self.rate) != 2:
                raise UsageError(f"rate takes (count, duration), such as (10, 60), not {self.rate!r}")
            limits.require_count("a rate's count", self.rate[0])
            positive_span(self.rate[1], "a rate's duration")

    @property
    def limited(self) -> bool:
        return bool(self.concurrency or self.per_key or self.rate)
