"""Simulated logs with propensities, in which a policy's true value is known, and their evaluation without Beam."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.aggregates import add
from liftline.ingest import values
from liftline.ingest.table import Table
from liftline.recs.off_policy.evaluation import PolicyEvaluator
from liftline.recs.off_policy.log import BanditLog, BanditLogSums, LogProfile
from liftline.recs.off_policy.policies import Policy, PolicySurvey, PolicyTable


@dataclasses.dataclass
class Bandit:
    """A log, a policy's table, and the true values of that policy and of the logging one."""

    log: pa.Table
    policy: pa.Table
    value: float
    logging_value: float


def simulate(
    seed,
    rows=20_000,
    items=40,
    positions=3,
    rate=0.03,
    skew=1.0,
    rows_per_user=1,
    amounts=False,
    unexplored=0.0,
    greedy=False,
):
    """Return a `Bandit` in which users fall into two segments, on which both policies and the rewards depend.

    Args:
        seed: Of everything.
        rows: The impressions.
        items: The size of the catalogue.
        positions: The length of a list. They count from 1.
        rate: The typical click rate.
        skew: The standard deviation of the logarithms of the propensities.
        rows_per_user: Their mean. Users differ much in how often they click.
        amounts: Whether a click earns a log-normal amount with the mean 1.
        unexplored: The share of the items that the logging policy never shows.
        greedy: Whether the policy has one item for each segment and position, as lists do.
    """
    random, shape = np.random.default_rng(seed), (2, positions, items)
    quality = random.normal(0, 0.5, items) + random.normal(0, 0.3, (2, 1, items))
    rates = np.minimum(rate * np.exp(quality) / np.sqrt(1 + np.arange(positions))[:, None], 1 / 3)
    logging = np.exp(skew * random.normal(size=shape)) * (np.arange(items) >= unexplored * items)
    target = np.exp(quality + random.normal(0, 0.5, shape))
    target = target == target.max(axis=2, keepdims=True) if greedy else target
    logging, target = (policy / policy.sum(axis=2, keepdims=True) for policy in (logging, target))

    users = rows // rows_per_user
    user = random.integers(users, size=rows) if rows_per_user > 1 else np.arange(rows)
    segment, position = user % 2, random.integers(positions, size=rows)
    slot = segment * positions + position
    item = np.searchsorted(logging.cumsum(), slot + random.random(rows)) - slot * items
    keenness = random.choice([0.0, 0.0, 3.0], users)[user]
    reward = (random.random(rows) < keenness * rates[segment, position, item]).astype(float if amounts else np.int8)
    log = {
        "user": user,
        "segment": segment,
        "item": item,
        "position": position + 1,
        "propensity": logging[segment, position, item],
        "reward": reward * random.lognormal(-0.5, 1, rows) if amounts else reward,
    }
    segment, position, item = np.indices(shape).reshape(3, -1)
    policy = {"segment": segment, "position": position + 1, "item": item, "probability": target.ravel()}
    return Bandit(pa.table(log), pa.table(policy), *((each * rates).sum(axis=2).mean() for each in (target, logging)))


def as_read(table, rows=None):
    """Return a table's batches as `ReadTable` would give them."""
    places = {values.FILE: pa.repeat("rows.csv", len(table)), values.ROW: np.arange(len(table))}
    places[values.FILE_NUMBER] = np.zeros(len(table), np.int32)
    return (
        pa.table(dict(zip(table.column_names, table.columns, strict=True)) | places).combine_chunks().to_batches(rows)
    )


def evaluate(log, policy, batch_rows=None, first_position=None, k=10):
    """Run both passes in this process. Return the `Policy`, its `PolicySums`, the `BanditLog` and the `LogProfile`."""

    def first(table, *names):
        return next((name for name in names if name in table.column_names), None)

    files = Table((storage.File("rows.csv", "/rows.csv", 0, 0),))
    user, position = first(log, "user"), first(log, "position")
    described = BanditLog(files, "item", "propensity", reward="reward", position=position, user=user)
    columns = first(policy, "position", "rank"), first(policy, "probability"), first(policy, "user")
    table = PolicyTable(files, "item", *columns, context=("segment",) * ("segment" in policy.column_names))

    batches = as_read(log, batch_rows)
    sums = functools.reduce(add, (BanditLogSums.from_batch(batch, described) for batch in batches))
    profile = LogProfile.from_sums(sums, described)
    survey = functools.reduce(add, (PolicySurvey.from_batch(batch, table) for batch in as_read(policy, batch_rows)))
    placed = Policy.from_table("policy", table, survey.positions, k, profile, first_position)
    evaluator = PolicyEvaluator(placed, profile, survey.held)
    parts = (evaluator.evaluate(described.read(batch, placed.by_user, placed.context)) for batch in batches)
    return placed, functools.reduce(add, parts), described, profile
