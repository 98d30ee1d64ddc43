"""What a model has learned, from its test rows: who is in each predicted group, and which features drive the uplift.

The four groups are the customary ones of uplift modelling. They are predictions, since nobody's own effect is ever
observed:

| group           | predicted uplift | predicted outcome if untreated |
|-----------------|------------------|--------------------------------|
| persuadables    | positive         | any                            |
| sure things     | negligible       | the control's mean, or better  |
| lost causes     | negligible       | worse than that                |
| do-not-disturbs | negative         | any                            |

A group's `observed_uplift` is the mean difference of its rows' AIPW scores, with a jackknife interval. So is the
measured uplift in each level of a main feature, though on a sample. In a cross-fitted trial all rows are test rows, and
their out-of-fold scores put them in the groups.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import HashSample, Mergeable
from liftline.artifacts.checks import Checks, Levels
from liftline.ingest import values
from liftline.ingest.features import MAX_EXACT_NUMBER, Feature, Kind, model_inputs
from liftline.report.formatting import format_number
from liftline.stats.common import disclosure
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate, Metric, jackknife_buckets
from liftline.stats.uplift.effects import OutcomeSums
from liftline.tensors import input_columns
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.levels import assign_levels, find_levels
from liftline.uplift.scorer import Scorer

GROUPS = ("persuadables", "sure_things", "lost_causes", "do_not_disturbs")
NEGLIGIBLE_UPLIFT = 0.05  # of the control's mean outcome
MIN_MEASURED_ROWS = 200  # below this a group often has no outcome at all, and its interval would be falsely narrow
MIN_REWEIGHTED_ROWS = 20  # a group may have many rows, and yet hardly any weight under the estimand
MAX_TRAITS = 3
MIN_TRAIT_GAP = 0.25  # in standard deviations, between a group and the other rows
MEAN_DIGITS = range(3, 7)
TOP, TOP_SHARE = "top", 0.3  # the rows with the highest scores, whose traits are described like a group's
MAIN_FEATURES, PLOTTED_LABELS, PLOTTED_RANGES = 4, 6, 5
SAMPLED_ROWS, SAMPLED_VALUES, MIN_SAMPLED_ROWS = 80_000, 1_200_000, 500
# Each feature is shuffled in a pass of its own over all features, so those rows shrink with their number squared.
SHUFFLED_ROWS, SHUFFLED_VALUES = 20_000, 50_000_000

# The sample's columns beside the model's inputs. The last four are by arm.
_UNIT, _GROUP, _PREDICTED, _OBSERVED, _WEIGHT = "unit", "group_{}", "predicted_{}", "observed_{}", "weight_{}"
_NO_GROUP = -1  # of a sampled row that is not in the estimand's population


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What the report says of a model beyond its curves.

    Attributes:
        metrics: The groups' shares, baselines and uplifts, each feature's `importance`, and the `feature_predicted` and
            `feature_observed` uplift in the levels of the main features.
        traits: By (arm, group or `TOP`), a few phrases for what sets the group apart.
        main_features: For each arm, the levels of the features that move its scores most.
    """

    metrics: list[Metric]
    traits: dict[tuple[str, str], list[str]]
    main_features: dict[str, list[Levels]]


@dataclasses.dataclass(frozen=True)
class UpliftGroupSums(Mergeable):
    """What an `Explanation` needs from the test rows of some batches. `+` merges two.

    Attributes:
        sums: By (arm, metric), the sums by [group, jackknife bucket].
        sample: A sample of the model's inputs, with each row's unit key, groups and uplifts.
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
                observed = _observed_uplift(part, number)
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
        degrees = {metric.arm: metric.estimate.degrees for metric in curve_metrics if metric.metric == "gain"}
        metrics = list(self._group_metrics(name, degrees, checks))

        shuffled = inputs[: max(min(SHUFFLED_ROWS, SHUFFLED_VALUES // len(features) ** 2), MIN_SAMPLED_ROWS)]
        # By [feature, arm]. For an additive feature this is the standard deviation of its term.
        importances = np.sqrt([np.mean(change**2, axis=0) / 2 for change in scorer.shuffled_changes(shuffled)])

        traits: dict[tuple[str, str], list[str]] = {}
        main_features: dict[str, list[Levels]] = {}
        for arm, importance in zip(checks.trial.arms, importances.T, strict=True):
            traits |= _group_traits(features, inputs[:SHUFFLED_ROWS], sample[:SHUFFLED_ROWS], arm)
            for feature, spread in zip(features, importance, strict=True):
                metrics.append(Metric("importance", Estimate(spread), arm, name, feature.name))
            ranked = [at for at in np.argsort(-importance) if importance[at] > 0 and not features[at].is_list]
            for number in ranked[:MAIN_FEATURES]:
                column = _plotted_values(inputs[f"x{number}"].flatten(), features[number])
                levels = find_levels(features[number], column, units, PLOTTED_LABELS, PLOTTED_RANGES)
                main_features.setdefault(arm, []).append(levels)
                by_level = _uplift_by_level(levels, assign_levels(levels, column), sample, arm, degrees[arm], checks)
                metrics += [Metric(metric, estimate, arm, name, part) for metric, part, estimate in by_level]
        return Explanation(metrics, traits, main_features)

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
    does_well_anyway = checks.trial.direction * (baseline - control_mean) >= 0
    return np.select([uplift > negligible, uplift < -negligible, does_well_anyway], [0, 3, 1], 2)


def _observed_uplift(fitted: CrossFittedBatch, arm: int) -> np.ndarray:
    """Return for each test row the difference of its AIPW scores, with the sign of an improvement."""
    return np.asarray(fitted.trial.direction * (fitted.aipw_scores[:, arm] - fitted.aipw_scores[:, 0]))


def _sample_inputs(fitted: CrossFittedBatch, checks: Checks) -> HashSample:
    """Sample a batch's test rows with their groups, and convert only those that are drawn to the model's inputs."""
    units, test, features = fitted.units, fitted.test_rows, checks.features
    limit = max(min(SAMPLED_ROWS, SAMPLED_VALUES // len(features)), MIN_SAMPLED_ROWS)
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
        compared = np.isin(units.rows[test], part.units.rows) if part is not fitted else slice(None)
        for number, arm in enumerate(part.trial.arms, 1):
            uplift, baseline = (scores[name].to_numpy() for name in (f"uplift_{arm}", "baseline"))
            measured = np.zeros((2, len(test)), np.float32)
            measured[:, compared] = _observed_uplift(part, number), part.test_weights
            group = np.where(is_kept, assign_groups(uplift, baseline, checks), _NO_GROUP).astype(np.int8)
            by_name = zip((_GROUP, _PREDICTED, _OBSERVED, _WEIGHT), (group, uplift, *measured[:, chosen]), strict=True)
            columns |= {name.format(arm): pa.array(column) for name, column in by_name}
    return drawn.with_columns(columns | {_UNIT: pa.array(units.keys[rows])})


def _plotted_values(column: pa.Array, feature: Feature) -> pa.Array:
    """Return a model's input as `find_levels` takes it."""
    if feature.kind is Kind.CATEGORY:
        return column.cast(pa.string())
    # Many units seem to share a number that single precision has merged, and it would be shown in full like a code.
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    is_merged = np.abs(numbers) >= MAX_EXACT_NUMBER
    numbers[is_merged] = [disclosure.round_significant(number) for number in numbers[is_merged]]
    return pa.array(numbers)


def _uplift_by_level(
    levels: Levels, level: np.ndarray, sample: pa.Table, arm: str, degrees: float, checks: Checks
) -> Iterator[tuple[str, str, Estimate]]:
    """Yield the name, the slice and the estimate of the mean predicted and measured uplift in a feature's levels."""
    predicted, observed, weight = (sample[name.format(arm)].to_numpy() for name in (_PREDICTED, _OBSERVED, _WEIGHT))
    bucket = jackknife_buckets(sample[_UNIT].to_numpy())
    for number, part in enumerate(levels.slices):
        rows = np.flatnonzero((level == number) & (weight > 0))
        sums = OutcomeSums.from_rows(bucket[rows], observed[rows], weight[rows])
        if not disclosure.may_show(len(rows) if checks.trial.cluster else int(np.count_nonzero(sums.rows))):
            continue
        yield "feature_predicted", part, Estimate(np.average(predicted[rows], weights=weight[rows]))
        mean = Estimate.from_replicates(sums.replicate_means(sums.rows > 0), degrees)
        effective_rows = weight[rows].sum() ** 2 / (weight[rows] @ weight[rows])
        yield "feature_observed", part, mean if effective_rows >= MIN_MEASURED_ROWS else Estimate(np.nan)


def _group_traits(
    features: Sequence[Feature], inputs: pa.RecordBatch, sample: pa.Table, arm: str
) -> dict[tuple[str, str], list[str]]:
    """Return one arm's part of `Explanation.traits`."""
    kept = np.flatnonzero(sample[_GROUP.format(arm)].to_numpy() != _NO_GROUP)
    groups, predicted, units = (sample[name.format(arm)].to_numpy()[kept] for name in (_GROUP, _PREDICTED, _UNIT))
    members = {group: groups == number for number, group in enumerate(GROUPS)}
    members[TOP] = predicted >= (np.quantile(predicted, 1 - TOP_SHARE) if len(kept) else 0)
    inputs = inputs.take(kept)
    return {(arm, group): _traits(features, inputs, units, rows) for group, rows in members.items()}


def _traits(features: Sequence[Feature], inputs: pa.RecordBatch, units: np.ndarray, members: np.ndarray) -> list[str]:
    """Describe how the `members` of a group differ most from the other rows, within the disclosure rule."""
    if not (disclosure.has_enough_units(units[members]) and disclosure.has_enough_units(units[~members])):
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
    shares = (
        np.bincount(rows, minlength=codes.max() + 1) / len(rows) for rows in (codes, codes[members], codes[~members])
    )
    everybody, group, others = shares
    gaps = (group - others) / np.sqrt(everybody * (1 - everybody) + 0.01)
    if len(shown := np.flatnonzero(disclosure.may_show_codes(codes[members], units[members]))):
        top = int(shown[gaps[shown].argmax()])
        label = labels.dictionary[top].as_py().decode() or "blank"
        yield gaps[top], f"{name} is {label} for {group[top]:.0%} (others: {others[top]:.0%})"


def _number_trait(name: str, column: pa.Array, units: np.ndarray, members: np.ndarray) -> Iterator[tuple[float, str]]:
    """Yield the gap in standard deviations and a phrase for the mean of the `members`."""
    numbers = column.to_numpy().astype(np.float64)
    known = ~np.isnan(numbers)
    sides = [(numbers[rows & known], units[rows & known]) for rows in (members, ~members)]
    if not (all(disclosure.has_enough_units(holders) for _, holders in sides) and numbers[known].std()):
        return
    group, others = (values.mean() for values, _ in sides)
    if (gap := abs(group - others) / numbers[known].std()) < MIN_TRAIT_GAP:
        return
    if np.isin(numbers[known], (0, 1)).all():
        yield gap, f"{name} is 1 for {group:.0%} (others: {others:.0%})"
    elif all(disclosure.may_show_moments(*side) for side in sides):
        for digits in MEAN_DIGITS:  # the fewest that tell the means apart. Large ones may be shown only as equal
            own, other = (format_number(disclosure.safe_mean(mean), digits) for mean in (group, others))
            if own != other:
                yield gap, f"{name} averages {own} (others: {other})"
                return
