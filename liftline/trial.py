"""What a trial is: which columns say who got what, and what came of it."""

import dataclasses
import enum


class Split(enum.IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


@dataclasses.dataclass(frozen=True)
class Trial:
    treatment: str
    control: str
    outcome: str
    id: str | None = None
    arms: tuple[str, ...] = ()  # the treated arms to use; empty for all
    blank_outcome: str = "stop"  # or "zero", or "drop"
    crossover: bool = False  # rows were randomised singly, so an id may be in several arms
    first_test_file: int | None = None  # files from this number on are the test rows; None splits by hash

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.treatment, self.outcome, *filter(None, [self.id]))

    @property
    def labels(self) -> tuple[str, ...]:
        """The arms in the order that numbers them: the control is arm 0."""
        return (self.control, *self.arms)
