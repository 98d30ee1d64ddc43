"""What a model has learned, from its test rows: who is in each predicted group, and which features drive the uplift.

The four groups are the customary ones of uplift modelling. They are predictions, since nobody's own effect is ever
observed:

| group           | predicted uplift | predicted outcome if untreated |
|-----------------|------------------|--------------------------------|
| persuadables    | positive         | any                            |
| sure things     | negligible       | at least the control's mean    |
| lost causes     | negligible       | below it                       |
| do-not-disturbs | negative         | any                            |

A group's `observed_uplift` is the mean difference of its rows' AIPW scores, with a jackknife interval. In a
cross-fitted trial all rows are test rows, and their out-of-fold scores put them in the groups.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks
from liftline.ingest import values
from liftline.ingest.features import Feature, Kind, model_inputs
from liftline.report.formatting import format_number
from liftline.stats.common import disclosure
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate, Metric, jackknife_buckets
from liftline.stats.uplift.effects import OutcomeSums
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.scorer import Scorer
from liftline.uplift.tensors import input_columns

GROUPS = ("persuadables", "sure_things", "lost_causes", "do_not_disturbs")
NEGLIGIBLE_UPLIFT = 0.05  # of the control's mean outcome
MIN_MEASURED_ROWS = 200  # below this a group often has no outcome at all, and its interval would be falsely narrow
MIN_REWEIGHTED_ROWS = 20  # a group may have many rows, and yet hardly any weight under the estimand
MAX_TRAITS = 3
MIN_TRAIT_GAP = 0.25  # in standard deviations, between a group and all rows
# Each feature is shuffled in a pass of its own over all features, so the sample shrinks with their number squared.
SAMPLED_ROWS, MIN_SAMPLED_ROWS, SHUFFLED_VALUES = 20_000, 500, 50_000_000

_UNIT, _GROUP = "unit", "group_{}"  # the sample's columns beside the model's inputs. The second is by arm
_NO_GROUP = -1  # of a sampled row that is not in the estimand's population


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What the report says of a model beyond its curves.

    Attributes:
        metrics: The groups' shares, baselines and uplifts, and each feature's `importance`.
        traits: By (arm, group), a few phrases for what sets the group apart.
    """

    metrics: list[Metric]
    traits: dict[tuple[str, str], list[str]]


@dataclasses.dataclass(frozen=True)
class UpliftGroupSums(Mergeable):
    """What an `Explanation` needs from the test rows of some batches. `+` merges two.

    Attributes:
        sums: By (arm, metric), the sums by [group, jackknife bucket].
        sample: A sample of the model's inputs, with each row's unit key and groups.
    """

    sums: dict[tuple[str, str], OutcomeSums]
    sample: HashSample

    @classmethod
    def from_batch(cls, fitted: CrossFittedBatch, checks: Checks) -> "UpliftGroupSums":
        """Sum and sample the test rows of one batch."""
        sums = {}
        for part in fitted.comparisons:
            baseline = part.test_scores["baseline"].to_numpy()
            weight, bucket = part.test_weights, jackknife_buckets(part.units.keys[part.test_rows])
            for number, arm in enumerate(part.trial.arms, 1):
                predicted = part.test_scores[f"uplift_{arm}"].to_numpy()
                observed = part.aipw_scores[:, number] - part.aipw_scores[:, 0]
                cell = assign_groups(predicted, baseline, checks) * JACKKNIFE_BUCKETS + bucket
                columns = {"predicted_uplift": predicted, "observed_uplift": observed, "baseline": baseline}
                for name, column in columns.items():
                    flat = OutcomeSums.from_rows(cell, column, weight, cells=len(GROUPS) * JACKKNIFE_BUCKETS)
                    sums[arm, name] = OutcomeSums(*(array.reshape(len(GROUPS), -1) for array in flat.arrays))
        return cls(sums, _sample_inputs(fitted, checks))

    def explain(self, model: str, name: str, checks: Checks, curve_metrics: Sequence[Metric]) -> Explanation:
        """Describe the groups and measure the features' importance, given the sums of all test rows.

        Args:
            model: The model's folder.
            name: What metrics.csv calls the model.
            checks: Those of the trial that it was trained on.
            curve_metrics: The metrics of its curves. No group's interval gets more degrees of freedom than its arm's
                `gain` has, since those follow the thinner arm.
        """
        scorer, sample = Scorer(model), self.sample.rows()
        features, units = scorer.card.features, sample[_UNIT].to_numpy()
        inputs = sample.select([model_input.key for model_input in model_inputs(features)]).to_batches()[0]
        predictions = scorer.predict(scorer.tensors(inputs))

        traits = {}
        for arm in checks.trial.arms:
            groups = sample[_GROUP.format(arm)].to_numpy()
            kept = np.flatnonzero(groups != _NO_GROUP)
            for number, group in enumerate(GROUPS):
                traits[arm, group] = _traits(features, inputs.take(kept), units[kept], groups[kept] == number)
        degrees = {metric.arm: metric.estimate.degrees for metric in curve_metrics if metric.metric == "gain"}
        metrics = self._group_metrics(name, degrees, checks)
        return Explanation([*metrics, *_importances(scorer, inputs, predictions, name)], traits)

    def _group_metrics(self, model: str, degrees: Mapping[str, float], checks: Checks) -> Iterator[Metric]:
        for (arm, metric), sums in self.sums.items():
            for number, group in enumerate(GROUPS):
                of_group = OutcomeSums(*(array[number] for array in sums.arrays))
                mean = Estimate.from_replicates(of_group.replicate_means(of_group.rows > 0), degrees[arm])
                share = of_group.mass.sum() / sums.mass.sum()
                if metric != "observed_uplift":
                    mean = Estimate(mean.value)  # predictions need no interval
                elif checks.trial.is_reweighted and of_group.mass.sum() < MIN_REWEIGHTED_ROWS * checks.mean_weight:
                    mean = Estimate(np.nan)
                elif of_group.rows.sum() < MIN_MEASURED_ROWS:
                    units = int(np.count_nonzero(of_group.rows))  # those in one bucket count once, to be safe
                    mean = Estimate(mean.value if disclosure.may_show(units) else np.nan)
                elif checks.trial.cross_fitted:
                    mean = mean.widened_for_cross_fitting(share)
                yield Metric(metric, mean, arm, model, group)
                if metric == "baseline":
                    yield Metric("group_share", Estimate(share), arm, model, group)


def assign_groups(uplift: np.ndarray, baseline: np.ndarray, checks: Checks) -> np.ndarray:
    """Return each row's index in `GROUPS`, from its predicted uplift and its predicted outcome if untreated."""
    means = (metric for metric in checks.metrics if metric.metric in ("mean_outcome", "raw_mean"))
    control_mean = next(means).estimate.value
    negligible = NEGLIGIBLE_UPLIFT * abs(control_mean)
    return np.select([uplift > negligible, uplift < -negligible, baseline >= control_mean], [0, 3, 1], 2)


def _sample_inputs(fitted: CrossFittedBatch, checks: Checks) -> HashSample:
    """Sample a batch's test rows with their groups, and convert only those that are drawn to the model's inputs."""
    units, test, features = fitted.units, fitted.test_rows, checks.features
    limit = max(min(SAMPLED_ROWS, SHUFFLED_VALUES // len(features) ** 2), MIN_SAMPLED_ROWS)
    row_keys = pair_keys(units.keys, values.position_keys(units.batch))
    drawn = HashSample.from_columns({"row": np.arange(len(test))}, row_keys[test], limit).trimmed()
    chosen = drawn.table["row"].to_numpy()
    rows, scores = test[chosen], fitted.test_scores.take(chosen)
    keys = [model_input.key for model_input in model_inputs(features)]
    columns = dict(zip(keys, input_columns(units.batch.take(rows), features), strict=True))
    for part in fitted.comparisons:
        population = np.zeros(len(units.rows))  # a probability, with which rejection sampling draws that population
        population[np.searchsorted(units.rows, part.units.rows)] = part.weights.population if part.weights else 1
        is_kept = hash_uniform(row_keys[rows], Salt.THINNING) < population[rows]
        for arm in part.trial.arms:
            uplift, baseline = (scores[name].to_numpy() for name in (f"uplift_{arm}", "baseline"))
            columns[_GROUP.format(arm)] = pa.array(
                np.where(is_kept, assign_groups(uplift, baseline, checks), _NO_GROUP)
            )
    return drawn.with_columns(columns | {_UNIT: pa.array(units.keys[rows])})


def _importances(
    scorer: Scorer, inputs: pa.RecordBatch, predictions: Mapping[str, np.ndarray], model: str
) -> Iterator[Metric]:
    """Yield each feature's permutation importance: how far the predicted uplift moves when it alone is shuffled.

    That is sqrt(mean((shuffled - original)^2) / 2). For an additive feature it is the standard deviation of its term.
    """
    rolled = inputs.take(np.roll(np.arange(len(inputs)), 1))  # the sample is in random order
    original, shuffled = scorer.tensors(inputs), scorer.tensors(rolled)
    for number, feature in enumerate(scorer.card.features):
        keys = original.keys() & {f"x{number}", f"x{number}_weights"}
        changed = scorer.predict(original | {key: shuffled[key] for key in keys})
        for arm, column in scorer.card.uplift_columns.items():
            spread = np.sqrt(np.mean((changed[column] - predictions[column]) ** 2) / 2)
            yield Metric("importance", Estimate(spread), arm, model, feature.name)


def _traits(features: Sequence[Feature], inputs: pa.RecordBatch, units: np.ndarray, members: np.ndarray) -> list[str]:
    """Describe how the `members` of a group differ most from all rows, within the disclosure rule."""
    if not disclosure.has_enough_units(units[members]):
        return []
    traits: list[tuple[float, str]] = []
    for number, feature in enumerate(features):
        if describe := {Kind.CATEGORY: _category_trait, Kind.NUMBER: _number_trait}.get(feature.kind):
            traits += describe(feature.name, inputs[f"x{number}"].flatten(), units, members)
    return [text for gap, text in sorted(traits, reverse=True)[:MAX_TRAITS] if gap >= MIN_TRAIT_GAP]


def _category_trait(name: str, column: pa.Array, units: np.ndarray, members: np.ndarray) -> Iterator[tuple[float, str]]:
    """Yield the gap in standard deviations and a phrase for the label that the `members` most overrepresent."""
    labels = pc.dictionary_encode(column)
    codes = labels.indices.to_numpy()
    everybody, group = (np.bincount(rows, minlength=codes.max() + 1) / len(rows) for rows in (codes, codes[members]))
    gaps = (group - everybody) / np.sqrt(everybody * (1 - everybody) + 0.01)
    if len(shown := np.flatnonzero(disclosure.may_show_codes(codes[members], units[members]))):
        top = int(shown[gaps[shown].argmax()])
        label = labels.dictionary[top].as_py().decode() or "blank"
        yield gaps[top], f"{name} is {label} for {group[top]:.0%} (all: {everybody[top]:.0%})"


def _number_trait(name: str, column: pa.Array, units: np.ndarray, members: np.ndarray) -> Iterator[tuple[float, str]]:
    """Yield the gap in standard deviations and a phrase for the mean of the `members`."""
    numbers = column.to_numpy().astype(np.float64)
    known = ~np.isnan(numbers)
    everybody, group, holders = numbers[known], numbers[members & known], units[members & known]
    if not (disclosure.has_enough_units(holders) and everybody.std() and disclosure.may_show_moments(numbers, units)):
        return
    gap = abs(group.mean() - everybody.mean()) / everybody.std()
    if gap >= MIN_TRAIT_GAP and (np.isin(group, (0, 1)).all() or disclosure.may_show_moments(group, holders)):
        yield gap, f"{name} averages {format_number(group.mean())} (all: {format_number(everybody.mean())})"
