"""Sketch the rows' features and scores while they are scored, for the gates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import disclosure
from liftline.schemas.features import Feature, Kind
from liftline.stats.drift import Profile, Sketch
from liftline.transforms.columns import values
from liftline.transforms.columns.feature_values import feature_values
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summarise, Summary

if TYPE_CHECKING:
    from liftline.transforms.uplift.score import Scored

SAMPLED_ROWS = 20_000
SCORES = ("uplift", "baseline")
FEATURE, UNIT = "feature_{}", "unit"


class Watch(beam.PTransform):
    """From `Scored` to one `Profile`. Rows that share a value of `id_column` count as one unit in its redaction."""

    def __init__(self, features: Sequence[Feature], id_column: str | None) -> None:
        super().__init__()
        self._features, self._id = tuple(features), id_column

    def expand(self, scored: beam.PCollection) -> beam.PCollection:
        watched = scored | Summarise(_Watched.of, self._features, self._id)
        return watched | "Sketch" >> beam.Map(_profile, self._features)


def sketch(column: pa.Array, units: np.ndarray | None = None) -> Sketch:
    """Sketch `feature_values` or scores, redacted if the rows' `units` are given.

    A list goes by its length, and an empty one is blank.
    """
    if values.is_text(column.type):
        keys = values.to_keys(column)
        units = None if units is None else units[keys.is_valid().to_numpy(zero_copy_only=False)]
        return Sketch.of_labels(keys.drop_null().to_numpy(), len(column), units)
    if values.is_list(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        return Sketch.of_numbers(np.where(lengths, lengths, np.nan), units)
    return Sketch.of_numbers(column.to_numpy(zero_copy_only=False), units)


@dataclasses.dataclass(frozen=True)
class _Watched(Summary):
    rows: int
    not_finite: int
    unseen: dict[str, int]
    recased: dict[str, float]
    sample: Sample

    @classmethod
    def of(cls, scored: "Scored", features: Sequence[Feature], id_column: str | None) -> "_Watched":
        batch, scores = scored.batch, scored.scores
        drawn = Sample.of({"at": np.arange(len(batch))}, values.position_keys(batch), SAMPLED_ROWS).trimmed()
        rows = drawn.held["at"].to_numpy()
        some = batch.take(rows)
        columns = {FEATURE.format(each.name): feature_values(some, each) for each in features}
        columns[UNIT] = values.keys(some, id_column).fill_null(0) if id_column else pa.array(values.position_keys(some))
        finite = (np.isfinite(each.to_numpy()) for each in scores.columns if pa.types.is_floating(each.type))
        not_finite = int((~functools.reduce(np.logical_and, finite)).sum())
        sample = drawn.with_columns(columns | {name: scores[name].take(rows) for name in SCORES})
        return cls(len(batch), not_finite, scored.unseen, scored.recased, sample)


def _profile(watched: _Watched, features: Sequence[Feature]) -> Profile:
    sample = watched.sample.rows()

    def sketches(units: np.ndarray | None) -> dict[str, Sketch]:
        return {
            each.name: dataclasses.replace(
                sketch(sample[FEATURE.format(each.name)].combine_chunks(), units),
                unseen=watched.unseen.get(each.name, 0) / watched.rows,
                recased=watched.recased.get(each.name, 0) / watched.rows,
                dates=each.kind is Kind.TIME,
            )
            for each in features
        }

    scores = {name: sample[name].combine_chunks() for name in SCORES}
    return profile_of(sketches, scores, sample[UNIT].to_numpy(), watched.not_finite)


def profile_of(
    features: Callable[[np.ndarray | None], dict[str, Sketch]],
    scores: dict[str, pa.Array],
    units: np.ndarray,
    not_finite: int = 0,
) -> Profile:
    """Return a profile with its redaction. The first of the `scores` is the one that readers rank by.

    `features` gives the features' sketches, redacted if it is passed the rows' `units`.
    """
    main = next(iter(scores.values())).to_numpy(zero_copy_only=False)
    not_finite = not_finite or int((~np.isfinite(main)).sum())
    constant = len(main) > 1 and bool(np.ptp(main) <= 1e-6 * np.abs(main).max())
    mean = float(main.mean()) if len(main) and not not_finite else None
    exact, redacted = (
        Profile(features(keys), {name: sketch(each, keys) for name, each in scores.items()}, not_finite, constant)
        for keys in (None, units)
    )
    redacted = dataclasses.replace(redacted, mean=mean if disclosure.enough(units) else None)
    return dataclasses.replace(exact, mean=mean, redacted=redacted)
