"""Why a row got its score: each feature's Shapley value in the predicted uplift.

A feature's contribution is how far the score moves when that feature goes from a reference row's value to the row's
own, averaged over reference rows and over the orders in which the features might be switched (Strumbelj and Kononenko
2014, "Explaining prediction models and individual predictions with feature contributions"). The contributions add up
to the score less the reference rows' mean score. They describe the model, and not what changing a feature would do.

The model is only called, so any stored one can be explained. Three things make a few calls for each feature enough:

1. Each order is also walked backwards, which is exact for interactions of two features (Mitchell et al. 2022,
   "Sampling permutations for Shapley value estimation").
2. The walks start from a Latin hypercube of the reference rows, which has nearly their distribution of each feature.
3. A feature's true contributions average to zero over the reference rows, so the estimates' own mean there is taken
   off. That removes the error of the small sample wherever a feature's part of the score is additive.

Nothing depends on the other rows that are scored, unless `read_reference` has to borrow from them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri

from liftline import storage
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.record import CHECKS_FILE, run_of
from liftline.artifacts.serialization import from_json
from liftline.errors import UsageError
from liftline.ingest.features import Feature, Kind, feature_number
from liftline.ingest.values import feature_values
from liftline.stats.common.drift import ColumnSketch
from liftline.uplift.drift_profile import read_training_profile, sample_held_out

if TYPE_CHECKING:
    from liftline.uplift.scorer import Scorer

REASON, CONTRIBUTION = "reason_{}", "contribution_{}"  # by rank, from 1
REFERENCE_UPLIFT = "reference_uplift"

REFERENCE_ROWS = 1000
WALKS = 8  # each from a reference row of its own, and in both directions
MAX_PLAYERS = 32  # of more features, only the most influential are switched singly, and all others together
BLOCK_VALUES = 1 << 22  # of the rows that are explained at once
OTHER_LABEL = "\0"  # stands for the categories that are too rare to be listed, and is in no vocabulary


def reason_columns(count: int) -> list[str]:
    """Return the names of the columns that `--explain` adds for so many reasons."""
    ranked = [name.format(rank) for rank in range(1, count + 1) for name in (REASON, CONTRIBUTION)]
    return [REFERENCE_UPLIFT, *ranked] if count else []


@dataclasses.dataclass(frozen=True)
class Reference:
    """The rows that a row is compared with.

    Attributes:
        rows: `REFERENCE_ROWS` values of each feature, as `feature_values` gives them.
        borrowed: The features whose values in training are not stored, and so come from the rows to explain.
    """

    rows: pa.RecordBatch
    borrowed: tuple[str, ...]


def read_reference(model: str, card: ModelCard, new_rows: Sequence[pa.RecordBatch]) -> Reference:
    """Return rows like those that a model trained on, from the best source that there is for each feature.

    That is its run's held-out rows, then the stored quantiles or commonest labels, and last some of the `new_rows`.
    """
    rng, run = np.random.default_rng(0), run_of(model)
    held_out = sample_held_out(run, [feature.name for feature in card.features if not feature.is_list], REFERENCE_ROWS)
    sketches, checks = read_training_profile(model).features, storage.join(run, CHECKS_FILE)
    profiles = (
        from_json(Checks, storage.read(checks), checks).profiles if run != model and storage.exists(checks) else []
    )
    commonest = {profile.feature: profile.commonest for profile in profiles if profile.arm == card.labels[0]}

    columns, borrowed = {}, []
    for feature in card.features:
        name = feature.name
        if name in held_out.schema.names:
            column = feature_values(held_out, feature)
        elif (column := _from_summary(feature, sketches.get(name), commonest.get(name, []))) is not None:
            column = column.take(rng.permutation(len(column)))
        elif new_rows:
            parts = [pa.table({name: feature_values(batch, feature)}) for batch in new_rows]
            column = pa.concat_tables(parts, promote_options="permissive")[name].combine_chunks()
            borrowed.append(name)
        else:
            raise UsageError(f"{model} has no values of {name!r} to compare a row with. Use `uplift score --explain`.")
        columns[name] = column.take(np.arange(REFERENCE_ROWS) * len(column) // REFERENCE_ROWS)
    return Reference(pa.record_batch(columns), tuple(borrowed))


def _from_summary(feature: Feature, sketch: ColumnSketch | None, commonest: list[tuple[str, float]]) -> pa.Array | None:
    """Return a feature's values at even steps of probability, or None if its summary does not give them."""
    if feature.is_list or sketch is None:
        return None
    steps = (np.arange(REFERENCE_ROWS) + 0.5) / REFERENCE_ROWS
    if feature.kind is Kind.CATEGORY:
        labels, shares = zip(*commonest, ("", sketch.blank), strict=True)
        return pa.array([*labels, OTHER_LABEL]).take(np.searchsorted(np.cumsum(shares), steps)) if commonest else None
    steps = steps[steps < 1 - sketch.blank] / max(1 - sketch.blank, 1e-9)
    if quantiles := sketch.numbers.quantiles:
        known = np.take(quantiles, (steps * len(quantiles)).astype(int))
    elif sketch.moments:
        known = sketch.moments[0] + sketch.moments[1] * ndtri(steps)
    else:
        return None
    return pa.array(np.pad(known, (0, REFERENCE_ROWS - len(known)), constant_values=np.nan))


def walk_contributions(score: Callable[[np.ndarray], np.ndarray], order: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return each player's mean step, by [player, ...], as all are switched on in this `order` and in its reverse.

    Args:
        score: Gives the scores when the players of a mask have the rows' own values, and the others the reference's.
        order: A permutation of the players.
        own: The scores with all players on.
    """
    players = np.arange(len(order))
    steps, start = np.zeros((len(order), *own.shape), own.dtype), score(players < 0)
    for direction in (order, order[::-1]):
        between = (score(np.isin(players, direction[:count])) for count in players[1:])
        for player, (before, after) in zip(
            direction, itertools.pairwise(itertools.chain([start], between, [own])), strict=True
        ):
            steps[player] += (after - before) / 2
    return steps


class Explainer:
    """Estimates the features' Shapley values in a loaded model's uplifts.

    Args:
        scorer: The model.
        reference: The rows to compare with.
        count: The number of features that must have a value of their own.

    Attributes:
        names: The features that have one. Any others hardly move a reference row's score.
        mean_uplifts: Each treated arm's mean score among the reference rows.
    """

    def __init__(self, scorer: "Scorer", reference: Reference, count: int) -> None:
        self._scorer, self._count, features, rng = scorer, count, scorer.card.features, np.random.default_rng(0)
        rows = scorer.inputs_from_values(reference.rows.columns)
        self.mean_uplifts = self._scorer.uplifts(scorer.tensors(rows)).mean(axis=0)

        numbers = np.arange(len(features))
        if len(features) > (players := max(MAX_PLAYERS, count)):
            changes = np.array([np.abs(change).max(axis=1) for change in scorer.shuffled_changes(rows)])
            numbers = np.sort(np.argsort(-np.linalg.norm(changes, 4, axis=1))[:players])  # a rare, large move counts
        self.names = [features[number].name for number in numbers]
        player_of = {int(number): player for player, number in enumerate(numbers)}
        self._players = {key: player_of.get(feature_number(key), len(numbers)) for key in rows.schema.names}
        self._orders = [rng.permutation(max(self._players.values()) + 1) for _ in range(WALKS)]
        self._starts = scorer.inputs_from_values([_stratified_sample(column, rng) for column in reference.rows.columns])
        self._offsets = self._walk(rows).mean(axis=1, keepdims=True)

    def contributions(self, rows: pa.RecordBatch, arm: np.ndarray) -> np.ndarray:
        """Return the Shapley values by [one of `names`, row], given `input_columns` and each row's treated `arm`."""
        size, parts = max(BLOCK_VALUES // rows.num_columns, 1), []
        for start in range(0, max(len(rows), 1), size):
            by_arm, chosen = self._walk(rows[start : start + size]) - self._offsets, arm[start : start + size]
            parts.append(by_arm[: len(self.names), np.arange(len(chosen)), chosen])
        return np.hstack(parts)

    def reasons(self, rows: pa.RecordBatch, best_arm: np.ndarray) -> pa.RecordBatch:
        """Return the `reason_columns` of a batch of `input_columns`, for the uplift of each row's `best_arm`."""
        contributions, columns = self.contributions(rows, best_arm), [self.mean_uplifts[best_arm]]
        for feature in np.argsort(-np.abs(contributions), axis=0, stable=True)[: self._count]:
            columns.append(pa.DictionaryArray.from_arrays(feature.astype(np.int16), self.names))
            columns.append(contributions[feature, np.arange(len(rows))])
        return pa.record_batch(columns, reason_columns(len(columns) // 2))

    def _walk(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return the mean of all walks' `walk_contributions`."""
        tensors = self._scorer.tensors(rows)
        own = self._scorer.uplifts(tensors)

        def walk(number: int, order: np.ndarray) -> np.ndarray:
            start = self._scorer.tensors(self._starts.take(np.full(len(rows), number)))

            def score(is_on: np.ndarray) -> np.ndarray:
                return self._scorer.uplifts(
                    {key: (tensors if is_on[at] else start)[key] for key, at in self._players.items()}
                )

            return walk_contributions(score, order, own)

        return np.asarray(sum(itertools.starmap(walk, enumerate(self._orders))) / WALKS)


def _stratified_sample(column: pa.Array, rng: np.random.Generator) -> pa.Array:
    """Return a value from the middle of each of `WALKS` equal slices of the sorted column, in random order."""
    order = pc.sort_indices(pc.list_value_length(column) if pa.types.is_nested(column.type) else column)
    return column.take(order.take((2 * rng.permutation(WALKS) + 1) * len(column) // (2 * WALKS)))
