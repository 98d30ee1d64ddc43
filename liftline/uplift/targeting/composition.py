"""Who is on a list: the features in which its units differ most from the rest.

The features of a sample of the scored rows meet the arms of a sample of the listed units. Both samples are drawn by the
unit's key, and the second is at least as dense, so a sampled row that it lacks is not on the list.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind
from liftline.report.formatting import format_number
from liftline.stats.common import disclosure
from liftline.stats.uplift.budget import NO_ARM
from liftline.uplift.batches import unit_keys
from liftline.uplift.levels import safe_cuts, to_numbers, write_day
from liftline.uplift.scores import ScoredBatch
from liftline.uplift.targeting.offers import UNIT, AllocatedUnits

SAMPLED_UNITS, SAMPLED_VALUES = 100_000, 2_000_000
MAX_TRAITS = 6
MAX_GROUPS = 4  # arms with a column of their own. With more, the list is described as a whole
MIN_GAP = 0.1  # between the shares of two groups that have a trait
GAP_SIGMAS = 4.0  # the standard errors that the gap must pass too, since it is the largest of many
CUTS = (0.1, 0.25, 0.5, 0.75, 0.9)


@dataclasses.dataclass(frozen=True)
class Trait:
    """A statement about one feature, with the share of each group for which it holds. NaN is a withheld share."""

    text: str
    shares: list[float]


@dataclasses.dataclass(frozen=True)
class Composition:
    """What sets the listed units apart.

    Attributes:
        groups: The label of each arm that is described, "" for a list as a whole, and None for those who are left out.
            It is empty unless two groups have enough units in the sample.
        traits: The most telling ones, with at most one for each feature.
    """

    groups: list[str | None] = dataclasses.field(default_factory=list)
    traits: list[Trait] = dataclasses.field(default_factory=list)


def sample_features(scored: ScoredBatch, features: Sequence[Feature], id_column: str | None) -> HashSample:
    """Sample the scored rows' features that have one value a row."""
    keys, limit = unit_keys(scored.batch, id_column), min(SAMPLED_UNITS, SAMPLED_VALUES // len(features))
    plain = {str(number): feature for number, feature in enumerate(features) if not feature.is_list}
    columns = {name: values.feature_values(scored.batch, feature) for name, feature in plain.items()}
    return HashSample.from_columns({UNIT: keys, **columns}, keys, limit)


def sample_arms(units: AllocatedUnits) -> HashSample:
    """Sample the arms of the chosen units, whether or not they are held back."""
    keys = units.rows[UNIT].to_numpy()
    return HashSample.from_columns({UNIT: keys, "arm": units.arm}, keys, SAMPLED_UNITS)


def describe_list(
    sample: HashSample, listed: HashSample, features: Sequence[Feature], arms: Sequence[str]
) -> Composition:
    """Return the list's composition, from the sums of `sample_features` and of `sample_arms`."""
    rows, chosen = sample.rows(), listed.table.sort_by(UNIT)
    units, keys = rows[UNIT].to_numpy(), chosen[UNIT].to_numpy()
    arm, is_listed = np.full(len(units), NO_ARM), np.isin(units, keys)
    arm[is_listed] = chosen["arm"].to_numpy()[np.searchsorted(keys, units[is_listed])]
    groups: dict[str | None, np.ndarray] = {label: arm == number for number, label in enumerate(arms)}
    groups = {label: members for label, members in groups.items() if disclosure.has_enough_units(units[members])}
    if not 1 < len(groups) <= MAX_GROUPS:
        groups = {"": is_listed}
    groups[None] = ~is_listed
    groups = {label: members for label, members in groups.items() if disclosure.has_enough_units(units[members])}
    if len(groups) < 2:
        return Composition()

    sizes, traits = np.array([members.sum() for members in groups.values()]), []
    for number, feature in enumerate(features):
        if feature.is_list or not (statements := _statements(feature, rows[str(number)].combine_chunks(), units)):
            continue
        shares = np.array([[holds[members].mean() for members in groups.values()] for holds in statements.values()])
        gaps = np.ptp(shares, axis=1) - GAP_SIGMAS * np.sqrt(0.25 * np.sort(1 / sizes)[-2:].sum())
        # Of a statement and its opposite, take the one that is true of the list.
        best = int(np.argmax(gaps + 1e-6 * shares[:, 0]))
        if gaps[best] > 0 and np.ptp(shares[best]) >= MIN_GAP:
            text, holds = list(statements.items())[best]
            traits.append(
                (gaps[best], Trait(text, [_safe_share(holds, members, units) for members in groups.values()]))
            )
    traits.sort(key=lambda pair: -pair[0])
    return Composition(list(groups), [trait for _, trait in traits[:MAX_TRAITS]])


def _statements(feature: Feature, column: pa.Array, units: np.ndarray) -> dict[str, np.ndarray]:
    """Return statements about a feature that may be shown, each with the rows for which it holds."""
    name = feature.name
    if feature.kind is Kind.CATEGORY:
        labels = column.dictionary_encode()
        codes = labels.indices.to_numpy()
        shown = np.flatnonzero(disclosure.may_show_codes(codes, units) & (np.bincount(codes) >= len(codes) / 100))
        return {f"{name} is {labels.dictionary[code].as_py() or 'blank'}": codes == code for code in shown}

    def write(number: float) -> str:
        if feature.kind is Kind.TIME:
            return write_day(number)
        return f"{number:z,.0f}" if number.is_integer() else format_number(number, _digits(number))

    numbers = to_numbers(feature, column)
    cuts = safe_cuts(feature, numbers, units, CUTS).tolist()
    few = np.unique(numbers[~np.isnan(numbers)])
    statements = {}
    if len(few) <= len(CUTS):
        held = (value for value in few.tolist() if disclosure.has_enough_units(units[numbers == value]))
        statements = {f"{name} is {write(value)}": numbers == value for value in held}
    over, up_to = ("after", "up to") if feature.kind is Kind.TIME else ("over", "at most")
    for cut in cuts if len(few) > 2 else ():
        statements |= {
            f"{name} is {over} {write(cut)}": numbers > cut,
            f"{name} is {up_to} {write(cut)}": numbers <= cut,
        }
    return statements | {f"{name} is blank": np.isnan(numbers)}


def _digits(fraction: float) -> int:
    """Return how many significant digits spell a fraction in single precision, from 3 up to 7."""
    exact = (digits for digits in range(3, 7) if np.float32(f"{fraction:.{digits}g}") == np.float32(fraction))
    return next(exact, 7)


def _safe_share(holds: np.ndarray, members: np.ndarray, units: np.ndarray) -> float:
    """Return the share of the members for which a statement holds, or NaN if it would count a few of them."""
    sides = (units[members & holds], units[members & ~holds])
    is_safe = all(not len(side) or disclosure.has_enough_units(side) for side in sides)
    share = float(holds[members].mean())
    return share if is_safe or min(share, 1 - share) < 0.005 else np.nan  # the last shows as 0% or 100%
