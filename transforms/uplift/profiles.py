"""The description of each feature in each arm that checks.json and the report show."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import disclosure
from liftline.schemas.checks import Profile
from liftline.schemas.features import Feature, Kind
from liftline.stats.moments import Moments
from liftline.transforms.columns import values
from liftline.transforms.columns.commonest import commonest_values
from liftline.transforms.uplift.levels import items
from liftline.transforms.uplift.samples import PERSON


def feature_sums(column: pa.Array) -> tuple[int, Moments]:
    """How many rows have a value, and the moments of a number or of a list's length."""
    if values.is_text(column.type):
        return pc.not_equal(column, "").true_count, Moments()
    if values.is_list(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        return int(np.count_nonzero(lengths)), Moments.of(lengths)
    moments = Moments.of(column.to_numpy())
    return int(moments.count), moments


def profile(feature: Feature, arm: str, rows: int, count: int, moments: Moments, sample: pa.Table) -> Profile:
    """Describe a feature in one arm, of whose `rows` rows `count` have a value, within the disclosure rule."""
    column, units = sample[feature.name].combine_chunks(), sample[PERSON].to_numpy()
    if feature.is_list:
        lengths = pc.list_value_length(column).to_numpy()
        commonest, numbers = commonest_values(items(column), units.repeat(lengths)), lengths
    else:
        commonest = commonest_values(column, units)
        numbers = np.full(len(column), np.nan) if feature.kind is Kind.CATEGORY else column.to_numpy()
    quantiles = disclosure.quantiles(numbers, units)
    shown = disclosure.may_average(numbers, units, moments)
    mean, deviation = (disclosure.mean_shown(moments.mean), moments.deviation) if shown else (None, None)
    return Profile(feature.name, arm, count, rows - count, mean, deviation, quantiles, commonest, screened=True)
