"""The Shapley values of `--explain`, against their definition."""

import itertools
import math
import pathlib
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from stored_runs import unpack

import liftline
from liftline.ingest.features import Feature, Kind
from liftline.uplift import explanation, reasons
from liftline.uplift.scorer import Scorer


class FormulaScorer(Scorer):
    """A model of numbers whose uplift is a given function of a matrix."""

    def __init__(self, formula, features):
        self.card = types.SimpleNamespace(features=[Feature(f"f{number}", Kind.NUMBER) for number in range(features)])
        self._formula = formula

    def inputs_from_values(self, values):
        return pa.record_batch({f"x{number}": column for number, column in enumerate(values)})

    def tensors(self, columns):
        return {name: columns[name].to_numpy() for name in columns.schema.names}

    def uplifts(self, tensors):
        return self._formula(np.array(list(tensors.values())))[:, np.newaxis]


def exact_shapley(score, row, reference):
    """Average each feature's marginal contribution over all coalitions and all `reference` rows."""
    count, values = len(row), np.zeros(len(row))
    for mask in map(np.array, itertools.product([False, True], repeat=count)):
        worth, size = score(np.where(mask, row, reference).T).mean(), mask.sum()
        joining, leaving = (
            1 / (count * math.comb(count - 1, others)) if 0 <= others < count else 0 for others in (size - 1, size)
        )
        values += np.where(mask, joining, -leaving) * worth
    return values


def estimate(formula, rows, reference, count):
    scorer = FormulaScorer(formula, rows.shape[1])
    explainer = reasons.Explainer(scorer, reasons.Reference(scorer.inputs_from_values(reference.T), ()), count)
    return explainer, explainer.contributions(scorer.inputs_from_values(rows.T), np.zeros(len(rows), int)).T


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("formula", "tolerance"),
    [
        (lambda x: np.sin(2 * x[0]) + x[1] ** 2 + 3 * (x[2] > 1.5), 1e-9),
        (lambda x: x[0] + x[1] * x[2] + (x[3] > 0) * x[0], 0.1),
        (lambda x: np.tanh(x[0] + x[1] + x[2]) + (x[3] > 0) * (x[4] > 0) * x[0], 0.25),
    ],
    ids=["additive", "pairs", "triples"],
)
def test_the_estimates_are_near_the_exact_values_and_add_up(formula, tolerance, seed, monkeypatch):
    monkeypatch.setattr(reasons, "BLOCK_VALUES", 60)
    rng = np.random.default_rng(seed)
    rows, reference = rng.normal(size=(25, 5)), rng.normal(size=(1000, 5))
    _, found = estimate(formula, rows, reference, 5)
    exact = np.array([exact_shapley(formula, row, reference) for row in rows])
    assert np.linalg.norm(found - exact) < tolerance * np.linalg.norm(exact)
    np.testing.assert_allclose(found.sum(axis=1), formula(rows.T) - formula(reference.T).mean(), atol=1e-9)


def test_among_many_features_a_rare_strong_one_keeps_a_value_of_its_own():
    rng = np.random.default_rng(0)
    reference = np.column_stack([rng.normal(size=(1000, 59)), np.arange(1000) % 200 == 0])
    explainer, found = estimate(lambda x: 0.1 * x[:59].sum(axis=0) + x[59], reference[:1], reference, 3)
    assert len(explainer.names) == reasons.MAX_PLAYERS
    assert dict(zip(explainer.names, found[0], strict=True))["f59"] == pytest.approx(0.995)


def test_a_model_of_format_1_is_explained(tmp_path):
    root = unpack(pathlib.Path(__file__).parents[1] / "formats/version-1.tar.xz", tmp_path)
    result = liftline.uplift.score(root / "uplift", root / "in/customers/2027-01-01", explain=9, out=root / "out")
    scores = result.scores
    total = scores.reference_uplift + scores.filter(like="contribution_").sum(axis=1)
    np.testing.assert_allclose(total, scores.uplift, atol=1e-3)
    held_out = pd.read_parquet(root / "uplift/held_out")
    for arm, rows in scores.groupby("best_arm"):
        mean, deviation = held_out[f"uplift_{arm}"].agg(["mean", "std"])
        assert abs(rows.reference_uplift.iloc[0] - mean) < deviation / 2
    assert scores.similar_uplift_mail.isna().all() and "no values of 'joined', so" in result.verdict


def test_a_groups_trait_never_sets_a_mean_against_the_same_figure():
    units = np.arange(1000)

    def traits(numbers):
        return [text for _, text in explanation._number_trait("x", pa.array(numbers), units, units % 4 == 3)]

    assert traits(2024 + units % 4 / 10) == ["x averages 2,024.3 (others: 2,024.1)"]
    assert traits(20260101.0 + units % 4) == []
