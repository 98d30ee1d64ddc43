"""The validity gates of `recs incremental`: when a run must stop, and which findings it may claim.

The estimates compare shown pairs with unshown ones that are weighted to resemble them. That is right only if the two
are alike but for the impression, and if most impressions have such counterparts. In the order of a run:

1. Before training, `check_outcome_rows`, `check_event_order` and `check_pair_counts` stop logs that cannot mean what
   the options say.
2. After it, `check_comparability` stops a run with too little overlap, or in which a `BalanceCheck` fails.
   `check_placebo` stops one with periods unless it shows that items were not moving much before they were shown.
3. A bias that is too small to stop the run still counts: `widen_for_bias` puts it into the intervals, and `Evidence`
   claims only the effects that survive it.

A check that cannot be computed has not passed.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import HashSample
from liftline.artifacts.checks import Finding
from liftline.artifacts.impression_files import MIN_IMPRESSIONS, UPLIFT, ImpressionColumns
from liftline.errors import UsageError
from liftline.incremental.inputs import NEEDS_HOLDBACK, Occasions
from liftline.ingest import values
from liftline.ingest.features import Feature
from liftline.recs.non_clicks import NonClickSign
from liftline.report.formatting import MetricLookup, significant_sign
from liftline.stats.common.hashing import pair_keys
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, Estimate, Metric, jackknife_buckets, jackknife_replicates
from liftline.stats.incremental.assignment import Assignment
from liftline.stats.incremental.effects import widen_for_adjustment
from liftline.stats.incremental.metrics import MIN_EFFECTIVE_USERS, MIN_OVERLAP, SHOWN_LABEL, is_estimable

CHECK_ALPHA = 1e-4  # the probability that one check fails a sound log
MIN_EFFECTIVE_IMPRESSIONS = 10  # in the held-out slots of a ranking's lists

# The bias that is allowed for, as a multiple of what a check measures.
TASTE_BIAS_FACTOR = 4.0  # a model learns only a part of a user's taste, and what follows that part follows the rest too
TIMING_BIAS_FACTOR = 0.5  # a user's few impressions tell only a part of when she was there, so some seasonality is left
EARLIER_BIAS_FACTOR = 2.0  # interest that rises toward an impression is only partly there in the window before
# In log ratio. Estimating propensities by classes leaves up to half of this, which a large log would find significant.
CLASS_MATCHING_BIAS = 0.03
# Of the lift while shown. Twice the placebo, which is allowed for, would then explain most of the effect.
MAX_PLACEBO_SHARE = 1 / 3

EFFECT_METRICS = (
    "effect",
    "later_effect",
    "net_effect",
    "caused_per_list",
    "caused_per_held_out_list",
    "caused_per_list_difference",
)
REPEAT_METRICS = ("later_effect", "net_effect", "effect_by_repeats")
HOLD_BACK = (
    "Hold back a random share of the candidates, log them all with 1 or 0 in `shown` and their chance of "
    "being shown, and name that column with --propensity."
)
SAMPLED_EVENTS = 500_000
PERMUTATIONS = 4


@dataclasses.dataclass(frozen=True)
class BalanceCheck:
    """A test that shown pairs and their weighted counterparts agree in something that no impression can change.

    It finds an imbalance if the statistic is both significant at `CHECK_ALPHA` and larger than `limit`.

    Attributes:
        name: Its name in the report.
        metric: The statistic's name in metrics.csv.
        limit: The size from which an imbalance matters.
        two_sided: Whether a negative statistic is an imbalance too.
        wording: A sentence with the statistic as `value`, or its exponential as `times`.
    """

    name: str
    metric: str
    limit: float
    two_sided: bool
    wording: str

    def statistic(self, metrics: Sequence[Metric]) -> Estimate:
        """Return the check's statistic."""
        return MetricLookup(metrics).get(self.metric, SHOWN_LABEL)

    def is_computable(self, metrics: Sequence[Metric]) -> bool:
        """Return whether the statistic has a finite interval."""
        return all(map(math.isfinite, self.statistic(metrics).bounds(CHECK_ALPHA)))

    def finds_imbalance(self, metrics: Sequence[Metric]) -> bool:
        """Return whether the statistic is significant, and large enough to matter."""
        statistic = self.statistic(metrics)
        low, high = statistic.bounds(CHECK_ALPHA)
        return bool((low > 0 or (self.two_sided and high < 0)) and abs(statistic.value) > self.limit)

    def passes(self, metrics: Sequence[Metric]) -> bool:
        """Return whether the check could be computed, and finds no imbalance."""
        return self.is_computable(metrics) and not self.finds_imbalance(metrics)

    def describe(self, metrics: Sequence[Metric]) -> str:
        """Return a sentence on what the check measured."""
        if not self.is_computable(metrics):
            return f'The check "{self.name}" could not be computed from this log.'
        value = self.statistic(metrics).value
        return self.wording.format(value=value, times=math.exp(value))


PROPENSITY_CHECK = BalanceCheck(
    name="Propensities",
    metric="weight_imbalance",
    limit=0.1,
    two_sided=True,
    wording="There are {times:.2f} times as many impressions as the propensities imply.",
)
TASTE_CHECK = BalanceCheck(
    name="Taste",
    metric="taste_imbalance",
    limit=0.1,
    two_sided=True,
    wording="Going by each user's other purchases, the odds that she buys an item anyway are {times:.2f} times as high "
    "if it was shown to her.",
)
AUDIENCE_CHECK = BalanceCheck(
    name="Audiences",
    metric="pattern_imbalance",
    limit=0.2,
    two_sided=False,
    wording="A user's other impressions tell shown pairs from their matches by {value:z.2f} standard deviations.",
)
# It stops no run. Its bias is allowed for instead.
EARLIER_OUTCOMES_CHECK = BalanceCheck(
    name="Earlier outcomes",
    metric="earlier_imbalance",
    limit=0.1,
    two_sided=True,
    wording="In the window before the impression, shown pairs were bought {times:.2f} times as often as their matches.",
)
# With periods and no holdback, it stands in for the check on earlier outcomes.
PLACEBO_CHECK = BalanceCheck(
    name="Placebo",
    metric="placebo",
    limit=0.05,
    two_sided=True,
    wording="In the period before an impression, the pair was bought {times:.2f} times as often as expected.",
)
# It stops no run, but a holdback that was drawn only once cannot tell repeats apart.
FRESH_DRAWS_CHECK = BalanceCheck(
    name="Fresh draws",
    metric="repeat_imbalance",
    limit=0.05,
    two_sided=True,
    wording="A shown draw follows {value:z.2f} more impressions of its pair than a held-back one.",
)


def check_outcome_rows(signs: Sequence[NonClickSign]) -> None:
    """Stop if a column of OUTCOMES, such as `purchased`, marks some of its rows as no outcome."""
    if signs:
        sign = signs[0]
        raise UsageError(
            f"The column {sign.column!r} of OUTCOMES is {sign.holding} in {sign.share:.0%} of the rows, "
            "which seem not to be outcomes. Remove those rows or, if every row is an outcome, drop that column."
        )


def sample_events(batch: pa.RecordBatch, columns: ImpressionColumns, time: Feature, is_shown: bool) -> HashSample:
    """Sample whole users' events for `estimate_earlier_purchases`. A row without a time tells nothing of order."""
    events = pa.record_batch(
        {
            "user": values.keys(batch, columns.user),
            "item": values.keys(batch, columns.item),
            "time": pa.array(values.times(batch, time), from_pandas=True),
            "is_shown": np.full(len(batch), is_shown),
        }
    ).drop_null()
    sampled = {name: events[name] for name in events.schema.names}
    return HashSample.from_columns(sampled, events["user"].to_numpy(), SAMPLED_EVENTS)


def estimate_earlier_purchases(sample: HashSample) -> Estimate:
    """Estimate how much more often shown pairs had been bought before their impression than chance would have it.

    Estimand: log(O / E). O counts the shown pairs whose first purchase precedes their first impression. E is the same
    count once the items are permuted among the impressions, which keeps each user's times and each item's popularity.
    One is added to both, and the interval is a jackknife over users.
    """
    events = sample.rows().sort_by("time")
    user, item, time, is_shown = (events[name].to_numpy() for name in ("user", "item", "time", "is_shown"))
    pair = pair_keys(user, item)
    impressions = np.flatnonzero(is_shown)[np.unique(pair[is_shown], return_index=True)[1]]
    bought, first_purchase = np.unique(pair[~is_shown], return_index=True)
    # A last key that no pair has, so that every search finds a row.
    bought, bought_at = np.append(bought, np.uint64(2**64 - 1)), np.append(time[~is_shown][first_purchase], np.inf)
    bucket = jackknife_buckets(user[impressions])

    def count_bought_before(items: np.ndarray) -> np.ndarray:
        wanted = pair_keys(user[impressions], items)
        row = np.searchsorted(bought, wanted)
        return np.bincount(bucket, (bought[row] == wanted) & (bought_at[row] < time[impressions]), JACKKNIFE_BUCKETS)

    rng = np.random.default_rng(0)
    observed = count_bought_before(item[impressions])
    expected = np.mean([count_bought_before(rng.permutation(item[impressions])) for _ in range(PERMUTATIONS)], axis=0)
    counts = jackknife_replicates(np.c_[expected, observed], np.bincount(bucket, minlength=JACKKNIFE_BUCKETS) > 0)
    return Estimate.from_replicates(np.diff(np.log(counts + 1))[:, 0])


def check_event_order(earlier_purchases: Estimate, shown_time: str, outcome_time: str) -> None:
    """Stop if times that the user did not name show that purchases led to impressions.

    Without --time, such a purchase would count as the impression's outcome.

    Args:
        earlier_purchases: The result of `estimate_earlier_purchases`.
        shown_time: The column of SHOWN that it went by.
        outcome_time: That of OUTCOMES.
    """
    if earlier_purchases.bounds(CHECK_ALPHA)[0] > 0 and earlier_purchases.value > EARLIER_OUTCOMES_CHECK.limit:
        options = f"--time {shown_time}" + ("" if outcome_time == shown_time else f" --outcome-time {outcome_time}")
        raise UsageError(
            f"Going by {shown_time!r}, shown pairs had been bought beforehand {math.exp(earlier_purchases.value):.2f} "
            "times as often as other pairs, and those purchases would pass for the effect of showing. "
            f"Give {options} and a --window, or drop these columns if they are not the times of the rows."
        )


def check_pair_counts(counts: Mapping[str, int], occasions: Occasions, logged: bool) -> None:
    """Stop if the counts of the prepared pairs show that the two logs do not belong together as the options say."""
    impressions, window = counts["showings"], occasions.window
    if impressions < min(counts["unfinished_windows"], MIN_IMPRESSIONS):
        raise UsageError(
            f"Only {impressions:,} impressions have a whole window of {window:g} days between the first "
            "and the last outcome. Check that the logs cover the same days, with times written alike, "
            "or give a shorter --window."
        )
    if logged and not counts["held_back"]:
        raise UsageError(f"SHOWN has no pair that was held back by chance. {NEEDS_HOLDBACK}")
    if window and impressions and not counts["outcomes_in_windows"]:
        raise UsageError(f"No outcome falls in a window of {window:g} days. Check that the logs cover the same days.")
    if occasions.are_named and impressions and not counts["outcomes_in_windows"]:
        raise UsageError("No outcome has the user, item and occasion of a candidate. Spell them alike in both logs.")
    if counts["showings_with_outcomes"] == impressions >= MIN_IMPRESSIONS:
        raise UsageError(
            "Every impression is in OUTCOMES too. Check that it holds only outcomes, and SHOWN all impressions."
        )


def check_comparability(evidence: "Evidence") -> None:
    """Stop unless shown pairs have unshown counterparts, and pass the checks that the two are alike."""
    metrics, logged = evidence.metrics, evidence.logged
    remedy = "Give a longer log, or hold back a larger share of the candidates." if logged else HOLD_BACK
    if not (logged or evidence.has_placebo):
        remedy += " If the items take turns, as in a mailer, give --period."
    overlap, users = evidence.get("overlap").value, evidence.get("effective_users").value
    has_lists = is_estimable(evidence.get("overlap", UPLIFT).value, evidence.get("effective_users", UPLIFT).value)
    if not (overlap >= MIN_OVERLAP or has_lists):
        raise UsageError(
            f"Too little overlap to tell what showing causes: {np.nan_to_num(overlap):.0%} of the impressions have "
            f"comparable unshown pairs, and {MIN_OVERLAP:.0%} must. The others were all but certain, as when a "
            f"campaign shows everybody in it the same items. {remedy}"
        )
    if evidence.has_placebo and not users:  # the baseline is left open, which `check_placebo` explains
        check_placebo(evidence)
    if evidence.assignment.by_item_period and not users >= MIN_EFFECTIVE_USERS:
        raise UsageError(
            "Too few item-periods to tell what showing causes. Users were shown an item together, so each run of its "
            f"periods is one trial. The log is worth {math.floor(users)} of them, and needs {MIN_EFFECTIVE_USERS}. "
            "Give more items or more periods."
        )
    if not users >= MIN_EFFECTIVE_USERS:
        raise UsageError(
            f"Too few users to tell what showing causes: the held-out pairs of one arm are worth {math.floor(users)}, "
            f"and each arm needs {MIN_EFFECTIVE_USERS}. {remedy if logged else 'Give a log of more users.'}"
        )

    checks = _stopping_checks(evidence)
    imbalances = " ".join(check.describe(metrics) for check in checks if check.finds_imbalance(metrics))
    if imbalances and logged:
        raise UsageError(
            f"The logged propensities do not fit the log. {imbalances} Give the chances by which candidates were "
            "drawn, and keep every candidate in SHOWN, also those held back."
        )
    if imbalances:
        raise UsageError(
            "Showing was personalised, so what users would have bought anyway would pass for its effect. "
            f"{imbalances} {HOLD_BACK} Or give a log of a slot that is not personalised."
        )
    if unknown := " ".join(check.describe(metrics) for check in checks if not check.passes(metrics)):
        raise UsageError(f"{unknown} So shown and unshown pairs are not known to be alike. {remedy}")


def check_placebo(evidence: "Evidence") -> None:
    """Stop if the period before an impression cannot be checked, or has over `MAX_PLACEBO_SHARE` of the lift."""
    metrics = evidence.metrics
    if evidence.has_placebo and not PLACEBO_CHECK.is_computable(metrics):
        raise UsageError(
            "The placebo check could not be computed: the log has no periods before an impression with others to "
            "compare them to, as when two sets of items simply alternate. So the effect cannot be told from sales that "
            "were already moving, or only pulled forward. Check that --period is the time from one showing to the "
            f"next, and give a log in which some items stay unshown for two periods or more. {HOLD_BACK}"
        )
    if PLACEBO_CHECK.finds_imbalance(metrics):
        before, during = (evidence.get("lift", slice=f"period={distance}").value for distance in (-1, 0))
        if not abs(before) <= MAX_PLACEBO_SHARE * abs(during):
            raise UsageError(
                f"The placebo check failed. {PLACEBO_CHECK.describe(metrics)} While shown, it was bought "
                f"{1 + during:.2f} times as often. So items were shown when their sales were already moving, and that "
                "would pass for the effect of showing. Check that the times of SHOWN are when each showing began. "
                f"{HOLD_BACK}"
            )


def list_findings(evidence: "Evidence", timed: bool) -> list[Finding]:
    """Return the result of each balance check that applies, for the report."""
    metrics, checks = evidence.metrics, _stopping_checks(evidence)
    if timed:
        checks.append(PLACEBO_CHECK if evidence.has_placebo else EARLIER_OUTCOMES_CHECK)
    if FRESH_DRAWS_CHECK.is_computable(metrics):
        checks.append(FRESH_DRAWS_CHECK)
    return [
        Finding(check.name, "pass" if check.passes(metrics) else "warn", check.describe(metrics)) for check in checks
    ]


def _stopping_checks(evidence: "Evidence") -> list[BalanceCheck]:
    """Return the checks that stop a run. Estimated propensities are fitted to the log, so they are not tested on it."""
    of_personalisation = [TASTE_CHECK, AUDIENCE_CHECK] if evidence.assignment.may_be_personal else []
    return [PROPENSITY_CHECK, *of_personalisation] if evidence.logged else of_personalisation


def combine_metrics(held_out: Sequence[Metric], panel: Sequence[Metric]) -> list[Metric]:
    """Return the metrics that hold for the log's design.

    Those of any `panel`, which has all units, replace their namesakes from the `held_out` ones. A holdback that was not
    drawn afresh loses its figures on repeats, since a pair's later draws then only repeat its first.
    """
    dropped = {(metric.metric, "") for metric in panel}
    if panel:
        dropped.add((EARLIER_OUTCOMES_CHECK.metric, ""))
    if FRESH_DRAWS_CHECK.finds_imbalance(held_out):
        dropped.update((name, "") for name in REPEAT_METRICS)
    return [*(metric for metric in held_out if (metric.metric, metric.model) not in dropped), *panel]


def earlier_outcomes_bias(metrics: Sequence[Metric]) -> float:
    """Return the log bias that earlier outcomes imply: none unless their check or the placebo finds one."""
    check, placebo = EARLIER_OUTCOMES_CHECK, PLACEBO_CHECK.statistic(metrics)
    if significant_sign(placebo):
        return float(EARLIER_BIAS_FACTOR * placebo.value)
    return EARLIER_BIAS_FACTOR * check.statistic(metrics).value if check.finds_imbalance(metrics) else 0.0


def widen_for_bias(metrics: Sequence[Metric]) -> list[Metric]:
    """Return the metrics with each effect's interval widened, on one side, by the bias that may be left in it.

    The log bias b is the larger of what matching on time leaves and what earlier outcomes imply. It would move an
    effect by -(exp(b) - 1) times the outcomes that its pairs have anyway. A season that begins before an impression
    lasts beyond it, so the same goes for the periods after.

    Lists are compared with all unshown periods, also those just after an impression. So their effects are first moved
    by the `carryover` in those, with intervals that hold without that too.
    """
    lookup = MetricLookup(metrics)
    timing_bias = TIMING_BIAS_FACTOR * np.nan_to_num(lookup.get("timing_adjustment", SHOWN_LABEL).value)
    excess = math.expm1(max(earlier_outcomes_bias(metrics), timing_bias, key=abs))

    anyway = {metric.model: metric.estimate.value for metric in lookup.all("anyway_per_list")}
    anyway |= {
        f"{ours} - {theirs}": anyway[ours] - anyway[theirs] for ours, theirs in itertools.permutations(anyway, 2)
    }
    anyway[""] = lookup.get("mean_outcome", SHOWN_LABEL).value - lookup.get("effect", SHOWN_LABEL).value
    carryover = np.nan_to_num(lookup.get("carryover", SHOWN_LABEL).value)

    later = np.nan_to_num(lookup.get("anyway_later", SHOWN_LABEL).value)
    with_later = {"later_effect": later, "net_effect": anyway[""] + later}

    def widened(metric: Metric) -> Metric:
        estimate, baseline = metric.estimate, with_later.get(metric.metric, anyway[metric.model])
        if metric.model and carryover:
            estimate = widen_for_adjustment(estimate, carryover * baseline, carryover * baseline)
        return dataclasses.replace(metric, estimate=widen_for_adjustment(estimate, -excess * baseline, 0))

    return [widened(metric) if metric.metric in EFFECT_METRICS else metric for metric in metrics]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What a run's metrics allow it to claim.

    A `ranking` is one of `RANKINGS`, for the effect of its lists, or "" for the effect of the logged impressions.

    Attributes:
        metrics: The rows of metrics.csv.
        logged: Whether the propensities were logged, and not estimated.
        assignment: How the impressions were assigned.
    """

    metrics: Sequence[Metric]
    logged: bool
    assignment: Assignment = dataclasses.field(default_factory=Assignment)

    @property
    def has_placebo(self) -> bool:
        """Whether the log has periods and no holdback, so that its effect is that of `estimate_panel`."""
        return bool(MetricLookup(self.metrics).all(PLACEBO_CHECK.metric))

    def get(self, metric: str, ranking: str = "", slice: str = "all") -> Estimate:
        """Return a metric, which is NaN if the run has none of that name."""
        return MetricLookup(self.metrics).get(metric, SHOWN_LABEL, ranking, slice)

    def has_overlap(self, ranking: str) -> bool:
        """Return whether enough of a ranking's listed pairs could have been in either arm."""
        return bool(self.get("overlap", ranking).value >= MIN_OVERLAP)

    def has_enough_impressions(self, ranking: str) -> bool:
        """Return whether enough held-out impressions stand behind the effect of a ranking's lists."""
        return bool(self.get("effective_showings", ranking).value >= MIN_EFFECTIVE_IMPRESSIONS)

    def plausible_bias(self) -> tuple[float, float]:
        """Return the least and the most hidden bias that the checks suggest, as ratios like `overturning_bias`.

        A statistic that is needed and missing leaves the bias unbounded.
        """
        log_biases, slack = [0.0, earlier_outcomes_bias(self.metrics)], 0.0
        if not self.logged and self.assignment.may_be_personal:
            taste, timing = TASTE_CHECK.statistic(self.metrics).value, self.get("timing_adjustment").value
            log_biases.append(TASTE_BIAS_FACTOR * taste + TIMING_BIAS_FACTOR * timing)
            slack = CLASS_MATCHING_BIAS
        if not all(map(math.isfinite, log_biases)):
            return 0.0, math.inf
        return math.exp(min(log_biases) - slack), math.exp(max(log_biases) + slack)

    def sign(self, ranking: str = "") -> int:
        """Return 1 or -1 for an effect that is significant and that no plausible bias would overturn, and else 0."""
        if ranking and not self.has_enough_impressions(ranking):
            return 0
        overturning, (lowest, highest) = self.get("overturning_bias", ranking).value, self.plausible_bias()
        robust_sign = int(overturning > highest) - int(overturning < lowest)
        effect = self.get("caused_per_list" if ranking else "effect", ranking)
        return robust_sign if robust_sign == significant_sign(effect) else 0
