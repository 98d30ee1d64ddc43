"""How often a segment's interval covers the truth, and how often segments that are alike are said to differ.

Each simulated trial gets two columns that bear on nothing: a category whose levels hold from 50% down to 1% of the
rows, and a number. So the true effect in every level is the average one. Observational cells use the true propensities
and a misspecified outcome model.
"""

import argparse
import dataclasses

import numpy as np
import pyarrow as pa
from trial_designs import OUTCOMES, ROWS, Cell, draw

from liftline.artifacts.checks import Checks, Levels
from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature, Kind
from liftline.stats.common.intervals import ALPHA
from liftline.uplift import segments
from liftline.uplift.aipw import CrossFittedBatch
from liftline.uplift.batches import TrialBatch
from liftline.uplift.levels import BLANK, OTHER
from liftline.uplift.tally import TrialTally

PLANS = {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.04, "e": 0.01}
SEGMENTS = (
    Levels(Feature("plan", Kind.CATEGORY), (*PLANS, OTHER, BLANK)),
    Levels(Feature("age", Kind.NUMBER), (*"1234", OTHER, BLANK), edges=(0.25, 0.5, 0.75)),
)
DESIGNS = (
    ("simple", 0.5),
    ("simple", 0.05),
    ("stratified", 0.5),
    ("paired", 0.5),
    ("clustered", 0.5, 40, True),
    ("logged propensities", 0.5),
    ("observational", 0.5),
)


@dataclasses.dataclass(frozen=True)
class Rates:
    """The share of estimable levels that were covered, and of trials with a false difference or a false stop."""

    coverage: float
    false_difference: float
    false_stop: float


def estimate(cell: Cell, seed: int) -> tuple[Checks, float]:
    """Simulate a trial, and return checks that hold only its segments' results, and its true effect."""
    simulated, random = draw(cell, seed), np.random.default_rng(seed)
    plan = pa.array(list(PLANS)).take(random.choice(len(PLANS), ROWS, p=list(PLANS.values())))
    rows = simulated.rows.append_column("plan", plan).append_column("age", pa.array(random.random(ROWS)))
    declared = Trial("arm", "C", "y", "id", **simulated.options)
    units = TrialBatch.from_batch(rows, declared)
    tally = TrialTally.from_batch(units, declared).settle(declared)
    checks = Checks(tally.trial, (), tally.outcome.binary, {}, [], [], [], 1.0, 1.0, segments=SEGMENTS)
    checks = dataclasses.replace(checks, main_strata=segments.main_strata(tally))
    if not declared.observational:
        return segments.with_segments(segments.sum_segments(rows, checks), checks), simulated.effect

    trial, share = tally.trial, simulated.treated_share
    fitted = CrossFittedBatch(trial, units, 0.7 * simulated.means, np.column_stack([1 - share, share]))
    sums = {
        (levels.feature.name, trial.arms): segments.SegmentSums.from_batch(
            units, levels, trial, (), fitted.predictions, fitted.weights
        )
        for levels in SEGMENTS
    }
    return dataclasses.replace(checks, segment_metrics=segments.segment_metrics(sums, checks)), simulated.effect


def measure(cell: Cell, seeds: range) -> Rates:
    """Simulate a trial for each seed."""
    covered, differed, stopped = [], [], []
    for seed in seeds:
        checks, truth = estimate(cell, seed)
        effects = (row.estimate for row in checks.segment_metrics if row.metric == "effect")
        covered += [effect.low < truth < effect.high for effect in effects if not np.isnan(effect.value)]
        p_values = (row.estimate.value for row in checks.segment_metrics if row.metric == "segment_difference_p")
        differed.append(min(p_values, default=1) < ALPHA)
        stopped.append(bool(checks.stops))
    return Rates(np.mean(covered), np.mean(differed), np.mean(stopped))


def main() -> None:
    """Print a Markdown table. Each cell has the coverage, and the rate of false differences."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the design's name")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.draws)
    print(f"| design | split | {' | '.join(OUTCOMES)} | false stops |\n{'|---' * (3 + len(OUTCOMES))}|")
    for design, *rest in (design for design in DESIGNS if options.only in design[0]):
        cells = [Cell(design, outcome, *rest) for outcome in OUTCOMES]
        rates = [measure(cell, seeds) for cell in cells]
        figures = " | ".join(f"{rate.coverage:.1%}, {rate.false_difference:.1%}" for rate in rates)
        stops = round(sum(rate.false_stop for rate in rates) * len(seeds))
        print(f"| {cells[0]} | {cells[0].split} | {figures} | {stops} |", flush=True)


if __name__ == "__main__":
    main()
