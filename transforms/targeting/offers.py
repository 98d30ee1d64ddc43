"""Scored rows as offers: for each unit and arm, the expected gain and the cost."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from liftline.errors import UsageError
from liftline.stats.budget import MICROS, Offers, micros
from liftline.stats.hashing import Salt, pair_keys, uniform
from liftline.stats.sorting import run_starts
from liftline.transforms.columns import values
from liftline.transforms.spill import KEY
from liftline.transforms.uplift.identity import Identity
from liftline.transforms.uplift.units import unit_keys

GAIN, COST, SUPPRESSED, OWN = "gain_{}", "cost_{}", "suppressed", "own_{}"
LARGEST_COST = 1e9

Amount = float | str  # a number, or the column that holds one for each row


@dataclasses.dataclass(frozen=True)
class Campaign:
    value: Amount  # of one unit of the outcome
    costs: Mapping[str, Amount]  # for each arm on offer
    budget: float | None = None
    count: int | None = None  # the most units to treat, instead of a budget
    holdback: float = 0.0
    seed: int = 0

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(each for each in (self.value, *self.costs.values()) if isinstance(each, str)))

    @property
    def limit(self) -> int | None:
        """In the units of `Offers.size`."""
        if self.count is not None:
            return self.count * MICROS
        return None if self.budget is None else int(micros(self.budget, up=False))

    def amounts(self, rows: int, column: Callable[[str], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value, and its cost by [row, arm]."""
        value, *costs = (
            column(each) if isinstance(each, str) else np.full(rows, each)
            for each in (self.value, *self.costs.values())
        )
        return value, np.stack(costs, axis=1)

    def offers(self, keys: np.ndarray, gain: np.ndarray, cost: np.ndarray) -> Offers:
        size = micros(cost, up=True) if self.count is None else np.full(cost.shape, MICROS)
        treated = uniform(pair_keys(np.array([self.seed]), keys), Salt.HOLDBACK) >= self.holdback
        return Offers(keys, gain - cost, size, treated)

    def packed(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """The gain and cost by [row, arm], from `offer_rows`."""
        arms = range(len(self.costs))
        gain, cost = (np.stack([batch[name.format(arm)].to_numpy() for arm in arms], axis=1) for name in (GAIN, COST))
        return gain, cost

    def offers_in(self, batch: pa.RecordBatch) -> Offers:
        return self.offers(batch[KEY].to_numpy(), *self.packed(batch))


def offer_rows(batch: pa.RecordBatch, scores: pa.RecordBatch, campaign: Campaign, identity: Identity) -> pa.RecordBatch:
    def checked(name: str) -> np.ndarray:
        numbers, least = values.numbers(batch, name), 0 if name in campaign.costs.values() else -LARGEST_COST
        fix = "Give every row a value, and a cost of 0 or more."
        values.refuse(
            batch, ~((numbers >= least) & (numbers <= LARGEST_COST)), f"{name!r} is blank or out of range", fix
        )
        return numbers

    value, cost = campaign.amounts(len(batch), checked)
    columns = {KEY: unit_keys(batch, identity.id), SUPPRESSED: np.zeros(len(batch), bool)}
    for number, arm in enumerate(campaign.costs):
        columns |= {
            GAIN.format(number): value * scores[f"uplift_{arm}"].to_numpy(),
            COST.format(number): cost[:, number],
        }
    return pa.record_batch(
        columns | {OWN.format(name): values.plain(each) for name, each in identity.columns(batch).items()}
    )


def suppressing_rows(batch: pa.RecordBatch, column: str, campaign: Campaign, identity: Identity) -> pa.RecordBatch:
    """Rows in the shape of `offer_rows` that only mark their keys."""
    keys = values.keys(batch, column).drop_null()
    amounts = {name.format(arm): np.zeros(len(keys)) for arm in range(len(campaign.costs)) for name in (GAIN, COST)}
    own = {OWN.format(name): pa.nulls(len(keys), kind) for name, kind in identity.copied.items()}
    return pa.record_batch({KEY: keys, SUPPRESSED: np.ones(len(keys), bool), **amounts, **own})


def eligible(rows: pa.RecordBatch, campaign: Campaign, identity: Identity) -> tuple[pa.RecordBatch, dict[str, int]]:
    """From rows sorted by key: each unit once, unless it is suppressed. And what was left out."""
    keys, marks = rows[KEY].to_numpy(), rows[SUPPRESSED].to_numpy(zero_copy_only=False)
    barred, offered = np.unique(keys[marks]), rows.filter(~marks)
    starts = run_starts(keys[~marks])
    amounts, first = np.hstack(campaign.packed(offered)), np.repeat(starts, np.diff(starts, append=len(offered)))
    if (differs := ~np.isclose(amounts, amounts[first], rtol=1e-3, atol=1e-5).all(axis=1)).any():
        example = offered[OWN.format(identity.id)][int(differs.argmax())].as_py()
        raise UsageError(f"The id {example!r} has several rows that differ. Give one row for each unit to target.")
    suppressed = np.isin(keys[~marks][starts], barred)
    counts = {
        "read": len(offered),
        "repeats": len(offered) - len(starts),
        "suppressed": int(suppressed.sum()),
        "suppression_ids_not_found": len(barred) - int(suppressed.sum()),
        "eligible": int((~suppressed).sum()),
    }
    return offered.take(starts[~suppressed]), counts
