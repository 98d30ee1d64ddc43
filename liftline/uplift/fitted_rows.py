"""Recognise, by their content, the files of a log that a model was fitted on.

A model that was fitted on a table in memory, or on copies of the files, cannot name them. On such files it would seem
better than it is, so two models must not be compared there. Its run's held_out/ has a sample of its rows, though.

Equal features do not settle it, since the same customers come back, and coarse features repeat. So a log's rows are
paired with fitted rows by their features, and a file counts as fitted if the pairs also agree in arm and outcome far
more often than chance would have it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from liftline.aggregates import KEY, HashSample
from liftline.artifacts.prepared import ModelCard
from liftline.ingest import values
from liftline.ingest.features import Feature
from liftline.ingest.table import Table
from liftline.stats.common.hashing import pair_keys
from liftline.uplift import held_out
from liftline.uplift.batches import LabelColumn
from liftline.uplift.retraining_window import WindowLog

SAMPLED_ROWS = 500_000
MIN_EXPECTED_DISAGREEMENTS = 20  # with fewer, their absence may be chance
MAX_DISAGREEMENT = 0.5  # of what chance would give


@dataclasses.dataclass(frozen=True)
class StoredRows:
    """A run's held_out/, with the model's `features` that it has, as they are named in a log."""

    table: Table
    features: tuple[Feature, ...]

    @classmethod
    def from_folder(cls, folder: str, card: ModelCard) -> Self | None:
        """Open the folder, or return None if it has no feature by which to pair rows."""
        table = Table.from_path(folder)
        header = set(table.header())
        features = tuple(feature for feature in card.features if held_out.COLUMN.format(feature.name) in header)
        return cls(table.with_types(_as_stored(features)), features) if features else None

    @property
    def columns(self) -> list[str]:
        """The columns to read."""
        return [held_out.ARM, held_out.OUTCOME, *(feature.name for feature in _as_stored(self.features))]


def sample_stored_rows(batch: pa.RecordBatch, features: Sequence[Feature], card: ModelCard) -> HashSample:
    """Sample a batch of `StoredRows` by its features, so that rows with equal features are drawn together."""
    keys = _feature_keys(batch, _as_stored(features))
    arm = LabelColumn.from_batch(batch, held_out.ARM, "--treatment").indices_in(card.labels)
    columns = {KEY: keys, held_out.ARM: arm, held_out.OUTCOME: values.numbers(batch, held_out.OUTCOME)}
    return HashSample.from_columns(columns, keys, SAMPLED_ROWS).trimmed()


@dataclasses.dataclass(frozen=True)
class FittedRows:
    """Fitted rows whose features no other has.

    Attributes:
        features: Those by which rows are paired.
        keys: The hash of each row's features, in order.
        observed: Its arm's number and its outcome, by [row, 2].
        disagreement: The share of the fitted rows that have another arm than it has, and another outcome.
    """

    features: tuple[Feature, ...]
    keys: np.ndarray
    observed: np.ndarray
    disagreement: np.ndarray

    @classmethod
    def from_sample(cls, sample: HashSample, features: tuple[Feature, ...]) -> Self:
        """Index what `sample_stored_rows` gave."""
        rows = sample.rows()
        keys, first, counts = np.unique(rows[KEY].to_numpy(), return_index=True, return_counts=True)
        observed = _observed(rows[held_out.ARM].to_numpy(), rows[held_out.OUTCOME].to_numpy())
        levels = (np.unique(column, return_inverse=True)[1] for column in observed.T)
        disagreement = np.column_stack([1 - np.bincount(level)[level] / len(level) for level in levels])
        single = first[counts == 1]
        return cls(features, keys[counts == 1], observed[single], disagreement[single])


def count_disagreements(batch: pa.RecordBatch, log: WindowLog, fitted: FittedRows) -> np.ndarray:
    """Count how often a batch's rows differ from their pairs, by [file, observed or expected, arm or outcome]."""
    counts, units = np.zeros((len(log.fresh), 2, 2)), log.randomised_rows(batch)[0]
    if len(fitted.keys) and len(units.keys):
        keys = _feature_keys(units.batch, fitted.features)
        pair = np.searchsorted(fitted.keys, keys).clip(max=len(fitted.keys) - 1)
        differs = _observed(log.arm_numbers(units.arm), units.outcome) != fitted.observed[pair]
        terms, is_paired = np.stack([differs, fitted.disagreement[pair]], axis=1), fitted.keys[pair] == keys
        np.add.at(counts, units.batch[values.FILE_NUMBER].to_numpy()[is_paired], terms[is_paired])
    return counts


def without_fitted_files(counts: np.ndarray | None, log: WindowLog) -> WindowLog:
    """Return the log with no file `fresh` that the total of `count_disagreements` shows to have been fitted."""
    if counts is None:
        return log
    observed, expected = counts.swapaxes(0, 1)
    is_fitted = (observed <= MAX_DISAGREEMENT * expected).all(axis=1)
    is_fitted &= expected.sum(axis=1) >= MIN_EXPECTED_DISAGREEMENTS
    return dataclasses.replace(log, fresh=tuple((np.array(log.fresh) & ~is_fitted).tolist()))


def _as_stored(features: Sequence[Feature]) -> list[Feature]:
    return [dataclasses.replace(feature, name=held_out.COLUMN.format(feature.name)) for feature in features]


def _observed(arm: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    return np.column_stack([arm, outcome]).astype(np.float32)


def _feature_keys(batch: pa.RecordBatch, features: Sequence[Feature]) -> np.ndarray:
    """Hash each row's features, with numbers in the precision that held_out/ has."""

    def column_keys(feature: Feature) -> np.ndarray:
        column = values.feature_values(batch, feature)
        if feature.is_categorical:
            return np.asarray(values.to_keys(column).fill_null(0))
        numbers = column.to_numpy(zero_copy_only=False).astype(np.float32)
        return np.where(np.isnan(numbers), np.float32(np.nan), numbers).view(np.uint32).astype(np.uint64)

    return functools.reduce(pair_keys, map(column_keys, features), np.zeros(len(batch), np.uint64))
