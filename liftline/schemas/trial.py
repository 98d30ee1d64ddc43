"""What a trial is: which columns say who got what, by what chance, and what came of it."""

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
    weight: str | None = None  # how many units a row stands for
    strata: str | None = None  # groups within which all rows had the same chances
    propensity: str | None = None  # each row's chance of the arm that it received
    observational: bool = False  # the chances are unknown, and depend on the features alone
    crossover: bool = False  # rows were randomised singly, so an id may be in several arms
    first_test_file: int | None = None  # files from this number on are the test rows; None splits by hash
    # Known once the arms are tallied: for each usable stratum ("" if there are none), a factor for each of the
    # `labels`. A row's logged propensity, or 1, times its factor is its chance of its arm among the arms in use.
    shares: dict[str, tuple[float, ...]] | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        optional = self.id, self.weight, self.strata, self.propensity
        return (self.treatment, self.outcome, *filter(None, optional))

    @property
    def labels(self) -> tuple[str, ...]:
        """The arms in the order that numbers them: the control is arm 0."""
        return (self.control, *self.arms)
