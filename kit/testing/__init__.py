"""Testing workflows: the real engine on a fake clock, crashes at every commit, and replay of saved histories."""

from ._crashes import CrashReport, crash_everywhere
from ._replays import replay
from ._sandbox import Sandbox, Stalled

__all__ = ["CrashReport", "Sandbox", "Stalled", "crash_everywhere", "replay"]
