"""Sketch a night's features and scores while they are scored, for the gates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
FEATURE = "feature_{}"


class Watch(beam.PTransform):
    """From `Scored` to one `Profile`."""

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        self._features = tuple(features)

    def expand(self, scored: beam.PCollection) -> beam.PCollection:
        return scored | Summarise(_Watched.of, self._features) | "Sketch" >> beam.Map(_profile, self._features)


def sketch(column: pa.Array) -> Sketch:
    """Of `feature_values`, or of scores. A list goes by its length, and an empty one is blank."""
    if values.is_text(column.type):
        return Sketch.of_labels(values.to_keys(column).drop_null().to_numpy(), len(column))
    if values.is_list(column.type):
        lengths = pc.list_value_length(column).to_numpy()
        return Sketch.of_numbers(np.where(lengths, lengths, np.nan))
    return Sketch.of_numbers(column.to_numpy(zero_copy_only=False))


@dataclasses.dataclass(frozen=True)
class _Watched(Summary):
    rows: int
    not_finite: int
    unseen: dict[str, int]
    sample: Sample

    @classmethod
    def of(cls, scored: "Scored", features: Sequence[Feature]) -> "_Watched":
        batch, scores = scored.batch, scored.scores
        drawn = Sample.of({"at": np.arange(len(batch))}, values.position_keys(batch), SAMPLED_ROWS).trimmed()
        rows = drawn.held["at"].to_numpy()
        some = batch.take(rows)
        columns = {FEATURE.format(each.name): feature_values(some, each) for each in features}
        finite = (np.isfinite(each.to_numpy()) for each in scores.columns if pa.types.is_floating(each.type))
        not_finite = int((~functools.reduce(np.logical_and, finite)).sum())
        sample = drawn.with_columns(columns | {name: scores[name].take(rows) for name in SCORES})
        return cls(len(batch), not_finite, scored.unseen, sample)


def _profile(watched: _Watched, features: Sequence[Feature]) -> Profile:
    sample = watched.sample.rows()
    sketches = {
        each.name: dataclasses.replace(
            sketch(sample[FEATURE.format(each.name)].combine_chunks()),
            unseen=watched.unseen.get(each.name, 0) / watched.rows,
            dates=each.kind is Kind.TIME,
        )
        for each in features
    }
    return profile_of(sketches, {name: sample[name].combine_chunks() for name in SCORES}, watched.not_finite)


def profile_of(features: dict[str, Sketch], scores: dict[str, pa.Array], not_finite: int = 0) -> Profile:
    """The first of the `scores` is the one that readers rank by."""
    main = next(iter(scores.values())).to_numpy(zero_copy_only=False)
    not_finite = not_finite or int((~np.isfinite(main)).sum())
    constant = len(main) > 1 and bool(np.ptp(main) <= 1e-6 * np.abs(main).max())
    mean = float(main.mean()) if len(main) and not not_finite else None
    return Profile(features, {name: sketch(each) for name, each in scores.items()}, not_finite, constant, mean)
