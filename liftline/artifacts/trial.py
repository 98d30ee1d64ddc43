"""The description of a trial: which columns say who got which arm, with what propensity, and what came of it.

A `Trial` starts as what the user declared. Once the rows are tallied it is settled: its labels are spelled as in the
data, and it knows the arms' shares in each stratum. The settled trial is stored in checks.json, and every later stage
derives a row's propensity, split and fold from it.
"""

import base64
import dataclasses
import enum
import functools
import re
from collections.abc import Iterable

import numpy as np

from liftline.errors import UsageError, quote_names
from liftline.ingest.features import Feature, Kind

# A label with one number in it, such as 10%, $1,000, 0,5, 2:1 or discount_20.
AMOUNT = re.compile(
    r"(?P<sign>-?)(?P<before>\D*?)"
    r"(?:(?P<grouped>[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)|(?P<plain>\d*[.,]?\d+))(?P<after>:1|\D*)"
)
POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # in much of Europe, 1.500 is fifteen hundred


class Split(enum.IntEnum):
    """What a row is used for."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


@dataclasses.dataclass(frozen=True)
class KeyedRows:
    """A row of numbers for each 64-bit key. Index it with an array of keys to get their rows, by [key, column].

    It is stored packed, and without the keys that have the default row, since a trial may have a million strata.

    Attributes:
        default: The row of every key that is not listed.
        keys: The listed keys, sorted, in Base64.
        rows: Their rows, in Base64.
    """

    default: tuple[float, ...]
    keys: str = ""
    rows: str = ""

    @classmethod
    def from_arrays(cls, keys: np.ndarray, rows: np.ndarray, default: np.ndarray) -> "KeyedRows":
        """Pack distinct `keys` with their `rows`."""
        listed = np.flatnonzero((rows != default).any(axis=1))
        listed = listed[np.argsort(keys[listed])]
        arrays = keys[listed].astype("<u8"), rows[listed].astype("<f8")
        return cls(tuple(default.tolist()), *(base64.b64encode(array.tobytes()).decode() for array in arrays))

    @property
    def listed(self) -> np.ndarray:
        """The keys that have another row than the default."""
        return _unpack(self)[0]

    def updated(self, keys: np.ndarray, rows: np.ndarray) -> "KeyedRows":
        """Return a copy in which these keys have these rows."""
        listed, table = _unpack(self)
        kept = ~np.isin(listed, keys)
        return KeyedRows.from_arrays(np.append(listed[kept], keys), np.vstack([table[:-1][kept], rows]), table[-1])

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        if not self.keys:
            return np.broadcast_to(self.default, (len(keys), len(self.default)))
        listed, table = _unpack(self)
        index = np.searchsorted(listed, keys).clip(max=len(listed) - 1)
        return table[np.where(listed[index] == keys, index, -1)]


@functools.lru_cache(maxsize=4)
def _unpack(packed: KeyedRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the listed keys, and their rows with the default last."""
    rows = np.frombuffer(base64.b64decode(packed.rows), "<f8").reshape(-1, len(packed.default))
    return np.frombuffer(base64.b64decode(packed.keys), "<u8"), np.vstack([rows, packed.default])


@dataclasses.dataclass(frozen=True)
class Trial:
    """The columns and the design of a trial, as `CheckTrial` and `EvaluateUplift` take them.

    The first three fields are enough for a trial in which every row was randomised with the same probabilities.
    The five from `shares` to `cross_fitted` are filled in by the checks, and are not for users to set.

    Args:
        treatment: The column that holds each row's arm.
        control: The label of the control arm.
        outcome: The column that holds the outcome.
        id: The column that names the unit. Its rows stay in one split and count as one in intervals.
        arms: The treated arms to use. If empty, all labels but the control's are.
        blank_outcome: What a blank outcome means: "stop", "zero" or "drop".
        weight: The column of sampling weights, which say how many units a row stands for.
        strata: The column of groups within which all rows had the same propensities.
        propensity: The column with each row's probability of the arm that it received.
        observational: Whether the propensities are unknown, and depend on the features alone.
        crossover: Whether rows were randomised singly, so that an id may be in several arms.
        first_test_file: The number of the first file of test rows. If None, a hash picks the test rows.
        cluster: The column of the unit that was randomised, where that is not the id.
        allocation: Pairs of an arm and the share of the units that was planned for it.
        accept: The checks to overrule, each as "check" or "check:column".
        estimand: Whose average effect an observational study estimates: "all", "treated" or "overlap".
        shares: By the key of a stratum's label ("" without strata), a factor for each of the `labels`. A row's logged
            propensity, or 1, times its factor is its propensity among the arms in use. 0 leaves the arm out there.
        blocks: By the same key, 1 if the stratum is a block, which stays whole as a matched pair does.
        nested: Whether each unit lies in one stratum.
        fixed_splits: By unit key, the split, the fold, and the fold if `cross_fitted`, of units that are too few for a
            hash to divide evenly.
        cross_fitted: Whether there are no test rows, as in a small trial. The model then trains on all rows, and is
            evaluated by their out-of-fold scores.
        minimize: Whether a lower outcome is better.
        segments: The columns in whose levels, or quantiles, the effects are estimated too.
        guardrails: The columns of other outcomes.
        dose: Whether the arms' labels are amounts, which share one response curve.
        segment_features: How to read the `segments`. One that is not here is read as the feature of its name, or else
            as a category.
    """

    treatment: str
    control: str
    outcome: str
    id: str | None = None
    arms: tuple[str, ...] = ()
    blank_outcome: str = "stop"
    weight: str | None = None
    strata: str | None = None
    propensity: str | None = None
    observational: bool = False
    crossover: bool = False
    first_test_file: int | None = None
    cluster: str | None = None
    allocation: tuple[tuple[str, float], ...] = ()
    accept: tuple[str, ...] = ()
    estimand: str = "all"

    shares: KeyedRows | None = None
    blocks: KeyedRows = KeyedRows((0.0,))
    nested: bool = True
    fixed_splits: KeyedRows = KeyedRows((-1.0, -1.0, -1.0))
    cross_fitted: bool = False

    minimize: bool = False
    segments: tuple[str, ...] = ()
    guardrails: tuple[str, ...] = ()
    dose: bool = False
    segment_features: tuple[Feature, ...] = ()

    @property
    def direction(self) -> int:
        """The sign that turns an effect, which is treated minus control, into an improvement."""
        return -1 if self.minimize else 1

    @property
    def unit(self) -> str | None:
        """The column whose rows count as one observation: the cluster, or else the id."""
        return self.cluster or self.id

    @property
    def columns(self) -> tuple[str, ...]:
        """All columns that have a role in the design, and the guardrails."""
        optional = self.id, self.cluster, self.weight, self.strata, self.propensity
        return (self.treatment, self.outcome, *filter(None, optional), *self.guardrails)

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Those of the `columns` and `segments` that name things, and so are read as the text that the files hold."""
        categories = (segment.name for segment in self.segment_features if segment.kind is Kind.CATEGORY)
        return (self.treatment, *filter(None, (self.id, self.cluster, self.strata)), *categories)

    @property
    def labels(self) -> tuple[str, ...]:
        """The arms in the order that numbers them. The control is arm 0."""
        return (self.control, *self.arms)

    @property
    def doses(self) -> tuple[float, ...]:
        """The amount of each of the `labels`, as it is written: 10% is 10. A control that is no amount is 0.

        Raises:
            UsageError: A treated arm is no amount, or the amounts are ambiguous, in several units or not all different.
        """
        amounts = [AMOUNT.fullmatch(label) for label in self.labels]
        if others := [arm for arm, amount in zip(self.arms, amounts[1:], strict=True) if not amount]:
            raise UsageError(
                f"--dose needs arms that are amounts, such as 10%, 0.5 or $5, but {self.treatment!r} has "
                f"{quote_names(others)}. Name the amounts with --arms, or leave --dose out."
            )
        pointed = [amount for amount in amounts if amount and "." in (amount["grouped"] or amount["plain"])]
        if pointed and all(POINT_OR_THOUSANDS.fullmatch(amount["plain"] or "") for amount in pointed):
            raise UsageError(
                f"--dose cannot tell whether the point in {pointed[0].string!r} marks thousands or decimals. Write "
                "thousands without it, as in 1500, or decimals with more or fewer places than three, as in 1.5."
            )
        doses = tuple(_parse_amount(amount) if amount else 0.0 for amount in amounts)
        units = {_unit_of(amount) for amount, dose in zip(amounts, doses, strict=True) if amount and dose}
        if len(units) > 1 or len(set(doses)) < len(doses):
            raise UsageError(
                f"--dose needs different amounts in one unit, but the arms are {quote_names(self.labels)}. "
                "Name those of one kind with --arms, or leave --dose out."
            )
        return doses

    @property
    def is_settled(self) -> bool:
        """Whether the rows have been tallied, so that the labels and the shares are known."""
        return self.shares is not None

    @property
    def overall_shares(self) -> tuple[float, ...]:
        """Each arm's share of the rows. The trial must be settled, and have no strata."""
        assert self.shares is not None and not self.strata
        return self.shares.default

    @property
    def is_reweighted(self) -> bool:
        """Whether the effects are averaged over another population than that of all rows."""
        return self.observational and self.estimand != "all"

    def comparison(self, arm: str) -> "Trial":
        """Return the trial in which an arm's effect is estimated.

        That is the whole, unless it `is_reweighted`. Each arm then has its own population, and meets only the control.
        """
        if not self.is_reweighted:
            return self
        shares = np.take(self.overall_shares, [0, self.labels.index(arm)])
        return dataclasses.replace(self, arms=(arm,), shares=KeyedRows(tuple((shares / shares.sum()).tolist())))

    @property
    def comparisons(self) -> list["Trial"]:
        """The distinct `comparison`s of all treated arms."""
        return list(map(self.comparison, self.arms)) if self.is_reweighted else [self]

    def columns_with(self, features: Iterable[Feature]) -> list[str]:
        """Return the `columns`, followed by those of the `features`."""
        return [*self.columns, *(feature.name for feature in features)]

    def segments_as(self, features: Iterable[Feature]) -> list[Feature]:
        """Return how to read each of the `segments`, given the trial's `features`."""
        known = {feature.name: feature for feature in (*features, *self.segment_features)}
        return [known.get(name, Feature(name, Kind.CATEGORY)) for name in self.segments]

    def stratum_shares(self, stratum_keys: np.ndarray) -> np.ndarray:
        """Return the `shares` of these strata, by [stratum, arm]. The trial must be settled."""
        assert self.shares is not None
        return self.shares[stratum_keys]

    def is_block(self, stratum_keys: np.ndarray) -> np.ndarray:
        """Return for each of these strata whether it is a block."""
        return self.blocks[stratum_keys][:, 0] > 0


def _parse_amount(amount: re.Match[str]) -> float:
    digits = amount["grouped"].replace(",", "") if amount["grouped"] else amount["plain"].replace(",", ".")
    return float(amount["sign"] + digits)


def _unit_of(amount: re.Match[str]) -> str:
    return f"{amount['before'].strip()} {amount['after'].strip()}".casefold().removesuffix("s")
