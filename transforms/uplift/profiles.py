"""The description of each feature in each arm that checks.json and the report show."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.schemas.checks import Profile
from liftline.schemas.features import Feature, Kind
from liftline.stats.moments import Moments
from liftline.transforms.columns import values
from liftline.transforms.columns.texts import commonest_values
from liftline.transforms.uplift.levels import items

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)


def feature_sums(column: pa.Array) -> tuple[int, Moments]:
    """How many rows have a value, and the moments of a number or of a list's length."""
    if values.is_text(column.type):
        return pc.not_equal(column, "").true_count, Moments()
    if values.is_list(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        return int(np.count_nonzero(lengths)), Moments.of(lengths)
    moments = Moments.of(column.to_numpy())
    return moments.count, moments


def profile(feature: Feature, arm: str, rows: int, count: int, moments: Moments, sample: pa.Table) -> Profile:
    """Describe a feature in one arm, of whose `rows` rows `count` have a value."""
    missing = rows - count
    column = sample[feature.name].combine_chunks()
    commonest = commonest_values(items(column) if feature.is_list else column)
    if feature.kind is Kind.CATEGORY or not moments.count:
        return Profile(feature.name, arm, count, missing, None, None, {}, commonest)
    found = pc.quantile(pc.list_value_length(column) if feature.is_list else column, QUANTILES).to_pylist()
    inner = {f"{share:.0%}": value for share, value in zip(QUANTILES, found, strict=True) if value is not None}
    quantiles = {"min": moments.low, **inner, "max": moments.high}
    return Profile(feature.name, arm, count, missing, moments.mean, moments.deviation, quantiles, commonest)
