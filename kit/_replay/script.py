"""Recorded turns, sorted out for replay. For a long history that takes a while, so their reader does it."""

from .._model.records import Done, Resumed, Turn, standing_turns


class Script:
    __slots__ = ("answered", "length", "patches", "turns")

    def __init__(self, turns: list[Turn], first_seq: int = 0) -> None:
        self.length = len(turns)
        self.turns = standing_turns(turns, first_seq)
        self.answered = frozenset([turn.event.call for _, turn in self.turns if type(turn.event) is Done])
        self.patches = frozenset([call.name for _, turn in self.turns for call in turn.calls if call.kind == "patch"])

    def has_resume(self) -> bool:
        return any(type(turn.event) is Resumed for _, turn in self.turns)
