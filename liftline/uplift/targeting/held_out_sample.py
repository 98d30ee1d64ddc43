"""A sample of a run's held-out rows, as the inputs of `liftline.stats.uplift.policy`.

The rows of a cross-fitted run have out-of-fold scores, which may be spread more or less widely than those of the
published model that makes the list. So only their order is used: the row with the kth highest out-of-fold uplift is
given the kth highest of the published ones. The policy then treats as many rows as the list would, and the weights
compare like with like, while no row's own outcome bears on its rank.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import HashSample
from liftline.artifacts.record import HELD_OUT, run_of
from liftline.errors import UsageError, suggestion
from liftline.ingest import values
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.table import Table
from liftline.stats.common.hashing import run_starts
from liftline.stats.common.intervals import jackknife_buckets
from liftline.stats.uplift.budget import NO_ARM
from liftline.stats.uplift.policy import HeldOutOffers
from liftline.uplift import held_out
from liftline.uplift.targeting.campaign import Campaign

MAX_HELD_OUT_ROWS = 1_000_000
MAX_HELD_OUT_VALUES = 40_000_000  # which leaves fewer rows of a wide table
SPEND = "held_out_spend"  # this and the next are metrics of a policy, measured on the rows
GUARDRAIL_EFFECT = "effect_{}"

_USERS = held_out.COLUMN.format("")


@dataclasses.dataclass(frozen=True)
class HeldOutTable:
    """A run's held-out rows, with the `columns` to read."""

    table: Table
    columns: list[str]

    @classmethod
    def from_model(cls, model: str, names: Iterable[str]) -> "HeldOutTable | None":
        """Open the rows, with those of the user's columns `names` that they have. A moved model has none."""
        folder = storage.join(run_of(model), HELD_OUT)
        if not storage.exists(folder):
            return None
        table = Table.from_path(folder)
        header = table.header()
        wanted = {stored_name(header, name) for name in names}
        return cls(table, [name for name in header if not name.startswith(_USERS) or name in wanted])

    def require(self, names: Iterable[str], option: str) -> None:
        """Raise unless the rows have each of these columns of the user's, which an `option` names."""
        for name in names:
            if not stored_name(self.columns, name):
                kept = [column.removeprefix(_USERS) for column in self.table.header() if column.startswith(_USERS)]
                raise UsageError(
                    f"{option} names {name!r}, which the run's held-out rows lack.{suggestion(name, kept)} "
                    "Put the column in the trial's log, and train with `uplift run --keep` to store it."
                )


def stored_name(columns: Sequence[str], name: str) -> str | None:
    """Return which of the held-out `columns` holds the user's column `name`, if any does."""
    if (exact := held_out.COLUMN.format(name)) in columns:
        return exact
    own = {
        normalize_column_name(column.removeprefix(_USERS)): column for column in columns if column.startswith(_USERS)
    }
    return own.get(normalize_column_name(name))


def sample_held_out(batch: pa.RecordBatch, columns: Sequence[str]) -> HashSample:
    """Sample held-out rows. It goes by row, since a sample of whole units would keep few of a trial's stores."""
    plain = {name: values.to_plain(batch[name]) for name in columns}
    limit = min(MAX_HELD_OUT_ROWS, MAX_HELD_OUT_VALUES // len(columns))
    return HashSample.from_columns(plain, values.position_keys(batch), limit)


def read_amounts(rows: pa.RecordBatch, campaign: Campaign) -> dict[str, np.ndarray]:
    """Return the campaign's columns of values and costs. One that the rows lack is all NaN."""
    stored = {name: stored_name(rows.schema.names, name) for name in campaign.columns}
    return {
        name: values.numbers(rows, column) if column else np.full(len(rows), np.nan) for name, column in stored.items()
    }


def held_out_offers(
    rows: pa.RecordBatch, amounts: Mapping[str, np.ndarray], labels: Sequence[str], campaign: Campaign, size: float
) -> HeldOutOffers | None:
    """Return the rows' predicted offers and AIPW profits, or None if no row has a value and costs.

    Args:
        rows: The sample.
        amounts: The campaign's columns in them.
        labels: The trial's arms, with the control first.
        campaign: The values and the costs.
        size: The number of units that the rows are to stand for.
    """
    # A unit with a blank value or cost could not be on the list, so a held-out row with one stands for nobody.
    usable = np.ones(len(rows), bool)
    for name, column in amounts.items():
        usable &= np.isfinite(column) & ((column >= 0) | (name not in campaign.cost_columns))
    if not usable.any():
        return None
    rows = rows.filter(usable)
    prices = campaign.prices(len(rows), lambda name: amounts[name][usable])
    units, compared = rows[held_out.UNIT].to_numpy(), [labels[0], *campaign.costs]

    def read_by_arm(names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        scores = np.stack([np.asarray(rows[name]) for name in names], axis=1)
        return scores[:, :1], scores[:, 1:]

    control, treated = read_by_arm(held_out.AIPW_SCORE.format(labels.index(arm)) for arm in compared)
    cost = prices.total_cost(treated)
    side_effects = {SPEND: cost}
    for guardrail in campaign.guardrails:
        before, after = read_by_arm(
            held_out.GUARDRAIL_AIPW_SCORE.format(guardrail, labels.index(arm)) for arm in compared
        )
        side_effects[GUARDRAIL_EFFECT.format(guardrail)] = after - before
    trial_arm = pc.index_in(values.to_text(rows[held_out.ARM]), pa.array(compared)).fill_null(len(compared))
    return HeldOutOffers(
        offers=campaign.offers(
            _distinct_row_keys(units), *campaign.predict(prices, lambda name: read_score(rows, name))
        ),
        aipw_profit=campaign.direction * prices.value[:, np.newaxis] * (treated - control) - cost,
        baseline=prices.value * rows["baseline"].to_numpy(),
        weight=rows[held_out.WEIGHT].to_numpy() if held_out.WEIGHT in rows.schema.names else np.ones(len(rows)),
        population=size,
        bucket=jackknife_buckets(units),
        outcome=rows[held_out.OUTCOME].to_numpy(),
        trial_arm=trial_arm.to_numpy() + NO_ARM,
        out_of_fold=any(name.startswith(held_out.PUBLISHED.format("")) for name in rows.schema.names),
        overlaps=np.asarray(rows[held_out.OVERLAPS]) if held_out.OVERLAPS in rows.schema.names else None,
        side_effects=side_effects,
        row=np.flatnonzero(usable),
    )


def read_score(rows: pa.RecordBatch, name: str) -> np.ndarray:
    """Return a score of the rows, on the published model's scale. They are in random order, which breaks ties."""
    score = np.array(rows[name])
    if (published := held_out.PUBLISHED.format(name)) in rows.schema.names:
        score[np.argsort(score, stable=True)] = np.sort(rows[published])
    return score


def _distinct_row_keys(units: np.ndarray) -> np.ndarray:
    """Return a key for each row. Ties are broken by key, and must not take in a whole store before the next."""
    order, keys = np.argsort(units, stable=True), units.astype(np.uint64)
    starts = run_starts(keys[order])
    keys[order] += (np.arange(len(units)) - np.repeat(starts, np.diff(starts, append=len(units)))).astype(np.uint64)
    return keys
