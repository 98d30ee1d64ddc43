"""Evaluate a campaign's policy on the held-out rows that its model's run stored.

This module turns those rows into the inputs of `liftline.stats.uplift.policy`, which has the estimator.

The rows of a cross-fitted run have out-of-fold scores, which may be spread more or less widely than those of the
published model that makes the list. So only their order is used: the row with the kth highest out-of-fold uplift is
given the kth highest of the published ones. The policy then treats as many rows as the list would, and the weights
compare like with like, while no row's own outcome bears on its rank.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.aggregates import HashSample
from liftline.artifacts.serialization import StoredCurve
from liftline.ingest import values
from liftline.stats.common.corruption import is_rescaled_amount
from liftline.stats.common.hashing import run_starts
from liftline.stats.common.intervals import Estimate, Metric, jackknife_buckets
from liftline.stats.common.moments import Moments
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.policy import HeldOutOffers, compare_policies
from liftline.uplift import held_out
from liftline.uplift.targeting.offers import Campaign, OfferSummary

MAX_HELD_OUT_ROWS = 1_000_000


@dataclasses.dataclass(frozen=True)
class PolicyEvaluation:
    """What the policy and the baselines earn on held-out rows."""

    metrics: list[Metric]
    curves: list[StoredCurve]  # the points of profit.csv
    rows: int  # that were used
    missing_columns: list[str]  # value and cost columns that the held-out rows lack, so that no profit is estimable
    rescaled_columns: tuple[str, ...] = ()  # those that seem to be in another unit than in the held-out rows
    out_of_fold: bool = False  # whether the rows are all of a cross-fitted trial


def needed_columns(stored: Sequence[str], campaign: Campaign) -> list[str]:
    """Return the `stored` held-out columns without those of the user's columns that hold no value or cost."""
    amounts = {held_out.COLUMN.format(name).casefold() for name in campaign.columns}
    return [name for name in stored if not name.startswith(held_out.COLUMN.format("")) or name.casefold() in amounts]


def sample_held_out(batch: pa.RecordBatch, columns: Sequence[str]) -> HashSample:
    """Sample held-out rows. It goes by row, since a sample of whole units would keep few of a trial's stores."""
    plain = {name: values.to_plain(batch[name]) for name in columns}
    return HashSample.from_columns(plain, values.position_keys(batch), MAX_HELD_OUT_ROWS)


def evaluate_policy(
    sample: HashSample, labels: tuple[str, ...], campaign: Campaign, population: OfferSummary
) -> PolicyEvaluation:
    """Estimate what the campaign's policy earns on its `population`, from a sample of held-out rows.

    `labels` are the trial's arms, with the control first.
    """
    (rows,) = sample.rows().to_batches()
    amounts, missing = _read_amounts(rows, population.amounts)
    means = {name: moments.mean for name, moments in population.amounts.items()}
    rescaled = tuple(name for name, mean in means.items() if is_rescaled_amount(mean, amounts[name]))
    value, cost = campaign.amounts(len(rows), amounts.__getitem__)
    # A unit with a blank value or cost could not be on the list, so a held-out row with one stands for nobody.
    usable = np.isfinite(value) & (np.isfinite(cost) & (cost >= 0)).all(axis=1)
    if not usable.any():
        return PolicyEvaluation([], [], 0, campaign.columns)

    size = population.counts["eligible"] * (1 - campaign.holdback)
    offers = _held_out_offers(rows.filter(usable), value[usable], cost[usable], labels, campaign, size)
    assert population.best_profits
    offers = offers.post_stratify(population.best_profits.rows()["profit"].to_numpy())
    limit = np.inf if campaign.limit is None else campaign.limit
    metrics, curves = compare_policies(offers, list(campaign.costs), limit)
    if missing:  # with one value for all, the policy would rank other units first, and price their outcomes wrongly
        metrics, curves = [dataclasses.replace(metric, estimate=Estimate(np.nan)) for metric in metrics], []
    return PolicyEvaluation(metrics, curves, int(usable.sum()), missing, rescaled, offers.out_of_fold)


def _read_amounts(rows: pa.RecordBatch, population: Mapping[str, Moments]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the held-out rows' value and cost columns, with the population's mean in place of any that they lack.

    Also return the names of the lacking columns that vary in the population, for which the mean is no substitute.
    """
    stored_names = {name.casefold(): name for name in rows.schema.names}
    amounts, missing = {}, []
    for name, moments in population.items():
        stored = stored_names.get(held_out.COLUMN.format(name).casefold())
        amounts[name] = values.numbers(rows, stored) if stored else np.full(len(rows), np.nan)
        if not np.isfinite(amounts[name]).any():
            amounts[name] = np.full(len(rows), moments.mean)
            if moments.high > moments.low:
                missing.append(name)
    return amounts, missing


def _held_out_offers(
    rows: pa.RecordBatch, value: np.ndarray, cost: np.ndarray, labels: tuple[str, ...], campaign: Campaign, size: float
) -> HeldOutOffers:
    """Return the rows' predicted offers and AIPW profits, to stand for `size` units."""
    units = rows[held_out.UNIT].to_numpy()
    uplift = np.stack([_read_uplift(rows, f"uplift_{arm}") for arm in campaign.costs], axis=1)
    compared = [labels[0], *campaign.costs]
    control, *treated = (rows[held_out.AIPW_SCORE.format(labels.index(arm))].to_numpy() for arm in compared)
    trial_arm = pc.index_in(values.to_text(rows[held_out.ARM]), pa.array(compared)).fill_null(len(compared))
    return HeldOutOffers(
        offers=campaign.offers(_distinct_row_keys(units), value[:, np.newaxis] * uplift, cost),
        aipw_profit=(value * (np.array(treated) - control)).T - cost,
        baseline=value * rows["baseline"].to_numpy(),
        weight=rows[held_out.WEIGHT].to_numpy() if held_out.WEIGHT in rows.schema.names else np.ones(len(rows)),
        population=size,
        bucket=jackknife_buckets(units),
        outcome=rows[held_out.OUTCOME].to_numpy(),
        trial_arm=trial_arm.to_numpy() + NO_ARM,
        out_of_fold=_is_cross_fitted(rows),
        overlaps=np.asarray(rows[held_out.OVERLAPS]) if held_out.OVERLAPS in rows.schema.names else None,
    )


def _is_cross_fitted(rows: pa.RecordBatch) -> bool:
    return any(name.startswith(held_out.PUBLISHED.format("")) for name in rows.schema.names)


def _read_uplift(rows: pa.RecordBatch, name: str) -> np.ndarray:
    """Return a score of the rows, on the published model's scale. They are in random order, which breaks ties."""
    uplift = np.array(rows[name])
    if _is_cross_fitted(rows):
        uplift[np.argsort(uplift, stable=True)] = np.sort(rows[held_out.PUBLISHED.format(name)])
    return uplift


def _distinct_row_keys(units: np.ndarray) -> np.ndarray:
    """Return a key for each row. Ties are broken by key, and must not take in a whole store before the next."""
    order, keys = np.argsort(units, stable=True), units.astype(np.uint64)
    starts = run_starts(keys[order])
    keys[order] += (np.arange(len(units)) - np.repeat(starts, np.diff(starts, append=len(units)))).astype(np.uint64)
    return keys
