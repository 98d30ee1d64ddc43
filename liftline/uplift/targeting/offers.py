"""The offer rows that carry each unit from its scores to its arm.

An offer row has the unit's key, each arm's expected gain (`uplift * value`), cost and effect on any guardrails, and the
columns that identify the unit in the outputs. The rows go through three stages, which
`liftline.transforms.uplift.targeting` runs in Beam:

1. `build_offer_rows` makes them from scored rows. A suppression list's entries are given the same shape.
2. They are grouped by `KEY`, so that repeats of a unit, and the entries that may bar it, meet in one batch.
   `EligibleUnits` keeps each unit once, unless it is suppressed.
3. The budget is spent on the rest, in the passes that `liftline.stats.uplift.budget` describes, or `limits` if
   guardrails have any. That gives `AllocatedUnits`, of which the outputs are made.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline.aggregates import KEY, HashSample, Mergeable
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.stats.common.hashing import argsort_keys, pair_keys, run_starts
from liftline.stats.common.moments import Moments
from liftline.stats.uplift.budget import NO_ARM, BudgetCutoff, Offers, quantise, select_arm, spend_by_bin
from liftline.stats.uplift.limits import Choices, CoreProblem, LimitedAllocation, candidate_policies
from liftline.uplift.batches import unit_keys
from liftline.uplift.scores import RowIdentity, ScoredBatch
from liftline.uplift.targeting import suppression
from liftline.uplift.targeting.campaign import MAX_AMOUNT, Campaign

# The columns of an offer row.
UNIT = "unit"  # the unit's key. `KEY` only decides which rows meet
GAIN = "gain_{}"  # by the arm's number in the campaign
COST = "cost_{}"
EFFECT = "guardrail_{}"  # by the name of the score
IDENTITY = "own_{}"  # by the name of the user's column
NORMALISED_ID = "normalised"  # this and the next only with a suppression list
IS_ENTRY = "suppressed"  # whether the row is an entry of that list

EXPECTED_EFFECT = "expected_effect_{}"  # in targets/ and metrics.csv, by the name of a guardrail

MAX_SAMPLE_SIZE = 200_000
PRIORITY_BINS = 20_000


def build_offer_rows(
    scored: ScoredBatch, campaign: Campaign, identity: RowIdentity, has_suppression: bool
) -> pa.RecordBatch:
    """Return an offer row for each scored row. A blank or impossible value or cost is a `UsageError`."""
    batch = scored.batch

    def read_amounts(name: str) -> np.ndarray:
        numbers, minimum = values.numbers(batch, name), 0 if name in campaign.cost_columns else -MAX_AMOUNT
        is_valid = (numbers >= minimum) & (numbers <= MAX_AMOUNT)
        fix = "Give every row a value, and a cost of 0 or more."
        values.refuse_rows(batch, ~is_valid, f"{name!r} is blank or out of range", fix)
        return numbers

    gain, cost = campaign.predict(
        campaign.prices(len(batch), read_amounts), lambda name: scored.scores[name].to_numpy()
    )
    units = unit_keys(batch, identity.id)
    columns: dict[str, pa.Array | np.ndarray] = {UNIT: units}
    if has_suppression:
        columns |= _matching_columns(suppression.normalise_ids(batch[identity.id]), is_entry=False)
    else:
        columns[KEY] = units
    for number in range(len(campaign.costs)):
        columns[GAIN.format(number)] = gain[:, number]
        columns[COST.format(number)] = cost[:, number]
    for scores in campaign.guardrails.values():
        columns |= {EFFECT.format(name): scored.scores[name].cast(pa.float64()) for name in scores}
    for name, column in identity.columns(batch).items():
        columns[IDENTITY.format(name)] = values.to_plain(column)
    return pa.record_batch(columns)


def build_suppression_rows(
    batch: pa.RecordBatch, column: str, campaign: Campaign, identity: RowIdentity
) -> pa.RecordBatch:
    """Return the entries in a suppression list's `column`, in the shape of offer rows."""
    entries = suppression.read_entries(batch, column)
    count, arms = len(entries), range(len(campaign.costs))
    amounts = {name.format(arm): np.zeros(count) for arm in arms for name in (GAIN, COST)}
    amounts |= {EFFECT.format(name): np.zeros(count) for scores in campaign.guardrails.values() for name in scores}
    blanks = {IDENTITY.format(name): pa.nulls(count, arrow_type) for name, arrow_type in identity.copied.items()}
    matching = _matching_columns(entries, is_entry=True)
    return pa.record_batch({UNIT: np.zeros(count, np.uint64), **matching, **amounts, **blanks})


def _matching_columns(ids: pa.Array, is_entry: bool) -> dict[str, pa.Array | np.ndarray]:
    return {KEY: suppression.blocking_keys(ids), IS_ENTRY: np.full(len(ids), is_entry), NORMALISED_ID: ids}


def _gain_and_cost(rows: pa.RecordBatch, campaign: Campaign) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and the cost of offer rows, both by [row, arm]."""
    arms = range(len(campaign.costs))
    gain, cost = (np.stack([rows[name.format(arm)].to_numpy() for arm in arms], axis=1) for name in (GAIN, COST))
    return gain, cost


def _effects(rows: pa.RecordBatch, campaign: Campaign) -> dict[str, np.ndarray]:
    """Return the predicted effects of offer rows on each guardrail, by [row, arm]."""
    return {
        guardrail: np.stack([rows[EFFECT.format(name)].to_numpy() for name in scores], axis=1)
        for guardrail, scores in campaign.guardrails.items()
    }


def _to_offers(rows: pa.RecordBatch, campaign: Campaign) -> Offers:
    """Return the offers in offer rows, with sizes that add up exactly."""
    offers = campaign.offers(rows[UNIT].to_numpy(), *_gain_and_cost(rows, campaign))
    if campaign.limit is None:
        return offers
    return dataclasses.replace(offers, size=quantise(offers.size, campaign.limit, up=True))


def _to_choices(rows: pa.RecordBatch, campaign: Campaign) -> tuple[Choices, np.ndarray]:
    """Return the choices in offer rows under the campaign's limits, and which of the units count toward those."""
    offers = _to_offers(rows, campaign)
    use = campaign.resource_use(offers.size, _effects(rows, campaign))
    return Choices.from_arms(offers.keys, offers.profit, use), offers.charged


@dataclasses.dataclass(frozen=True)
class EligibleUnits:
    """One offer row for each unit of a batch that is not suppressed."""

    rows: pa.RecordBatch
    counts: dict[str, int]  # of these, and of what was left out
    id_kinds: np.ndarray | None = None  # `suppression.count_kinds` of the ids, and of the entries that match none

    @classmethod
    def from_rows(cls, rows: pa.RecordBatch, campaign: Campaign, identity: RowIdentity) -> "EligibleUnits":
        """Find them among all the offer rows and suppression rows of a range of keys, sorted by `KEY`."""
        is_entry, offered = None, rows
        if IS_ENTRY in rows.schema.names:
            is_entry = np.asarray(rows[IS_ENTRY])
            offered = rows.filter(~is_entry)
            offered = offered.take(argsort_keys(offered[UNIT].to_numpy()))
        units = _drop_repeats(offered, campaign, identity)
        counts = {"read": len(offered), "repeats": len(offered) - len(units)}
        if is_entry is None:
            counts |= {"suppressed": 0, "suppression_ids_not_found": 0, "eligible": len(units)}
            return cls(units.drop_columns(KEY), counts)

        barred, by_prefix, unmatched = suppression.match(units[NORMALISED_ID], rows[NORMALISED_ID].filter(is_entry))
        eligible = units.drop_columns([KEY, IS_ENTRY, NORMALISED_ID]).filter(~barred)
        counts |= {
            "suppressed": int(barred.sum()),
            "suppression_ids_not_found": len(unmatched),
            "eligible": len(eligible),
            "suppressed_by_prefix": int(by_prefix.sum()),
        }
        id_kinds = np.array([suppression.count_kinds(ids) for ids in (units[NORMALISED_ID], unmatched)])
        return cls(eligible, counts, id_kinds)


def _drop_repeats(rows: pa.RecordBatch, campaign: Campaign, identity: RowIdentity) -> pa.RecordBatch:
    """Return each unit's first row, from rows that are sorted by unit.

    Repeats must gain and cost the same, but for the rounding of scores.
    """
    starts = run_starts(rows[UNIT].to_numpy())
    if len(starts) == len(rows):
        return rows
    gain, cost = _gain_and_cost(rows, campaign)
    first = np.repeat(starts, np.diff(starts, append=len(rows)))

    def agrees(predicted: np.ndarray) -> np.ndarray:
        return np.isclose(predicted, predicted[first], rtol=1e-3, atol=1e-4 * np.abs(predicted).mean())

    is_same = agrees(gain) & (agrees(cost) if campaign.outcome_costs else cost == cost[first])
    if (differs := ~is_same.all(axis=1)).any():
        raise UsageError(
            f"Values of {identity.id!r} have several rows that differ: {len(np.unique(first[differs])):,}. "
            "Give one row for each unit to target."
        )
    return rows.take(starts)


@dataclasses.dataclass(frozen=True)
class OfferSummary(Mergeable):
    """What the allocation and the evaluation need to know of all units. The summaries of batches add up."""

    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # see `EligibleUnits`
    id_kinds: np.ndarray | None = None
    priorities: HashSample | None = None  # of the upgrades
    best_profits: HashSample | None = None  # of each unit's most profitable arm
    amounts: dict[str, Moments] = dataclasses.field(default_factory=dict)  # of the campaign's columns
    offer_rows: HashSample | None = None  # only if guardrails have limits

    @classmethod
    def from_scores(cls, scored: ScoredBatch, campaign: Campaign) -> "OfferSummary":
        """Summarise the value and cost columns of some scored rows."""
        return cls(amounts={name: Moments.from_values(values.numbers(scored.batch, name)) for name in campaign.columns})

    @classmethod
    def from_units(cls, units: EligibleUnits, campaign: Campaign) -> "OfferSummary":
        """Count some eligible units, and sample their offers."""
        offers = _to_offers(units.rows, campaign)
        upgrades = offers.upgrades()
        upgrade_keys = pair_keys(offers.keys[upgrades.unit], upgrades.arm)
        priorities = HashSample.from_columns({"priority": upgrades.priority}, upgrade_keys, MAX_SAMPLE_SIZE)
        best_profits = HashSample.from_columns({"profit": offers.profit.max(axis=1)}, offers.keys, MAX_SAMPLE_SIZE)
        summary = cls(units.counts, units.id_kinds, priorities.trimmed(), best_profits.trimmed())
        if not campaign.guardrail_limits:
            return summary
        columns = {
            name: units.rows[name] for name in units.rows.schema.names if not name.startswith(IDENTITY.format(""))
        }
        return dataclasses.replace(summary, offer_rows=HashSample.from_columns(columns, offers.keys, MAX_SAMPLE_SIZE))

    def validated(self, suppression_file: str | None, id_column: str | None) -> "OfferSummary":
        """Return this summary of all units, or raise if the suppression list seems not to work or bars everybody."""
        # Matches by a prefix alone may be coincidences, in a list of another system's ids.
        if suppression_file and self.counts["suppressed"] == self.counts["suppressed_by_prefix"]:
            raise UsageError(
                f"No id in {suppression_file} is among the {id_column!r} of DATA. "
                "Spell them alike or, if nobody needs suppressing, leave out --suppress."
            )
        if suppression_file and self.id_kinds is not None:
            of_ids, of_unmatched = self.id_kinds
            suppression.require_same_kinds(of_ids, of_unmatched, suppression_file, str(id_column))
        if not self.counts["eligible"]:
            raise UsageError("Every unit is suppressed, so there is nobody to target.")
        return self

    def priority_edges(self) -> np.ndarray:
        """Return the edges of about `PRIORITY_BINS` bins that hold equal numbers of upgrades."""
        assert self.priorities
        priorities = np.sort(self.priorities.rows()["priority"].to_numpy())
        return np.unique(priorities[:: len(priorities) // PRIORITY_BINS + 1])

    def candidate_policies(self, campaign: Campaign) -> np.ndarray:
        """Return the `candidate_policies` for the campaign's limits."""
        assert self.offer_rows
        choices, charged = _to_choices(self.offer_rows.rows().to_batches()[0], campaign)
        limits = campaign.resource_limits(campaign.quantised_limit)
        return candidate_policies(choices[charged], self.offer_rows.trimmed().rate, limits)


def core_problem(rows: pa.RecordBatch, campaign: Campaign, policies: np.ndarray) -> CoreProblem:
    """Return the `CoreProblem` of some eligible units' rows."""
    choices, charged = _to_choices(rows, campaign)
    return CoreProblem.from_units(choices[charged], policies)


def spend_histogram(rows: pa.RecordBatch, campaign: Campaign, edges: np.ndarray) -> np.ndarray:
    """Return the `spend_by_bin` of some eligible units' rows."""
    return spend_by_bin(_to_offers(rows, campaign), edges)


@dataclasses.dataclass(frozen=True)
class ContenderArms:
    """The final arms of the units near the cutoff, sorted by the units' keys."""

    keys: np.ndarray
    arms: np.ndarray


@dataclasses.dataclass(frozen=True)
class Contenders:
    """The units that may get what the cutoff leaves of the budget. Those of batches add up, and stay few."""

    offers: Offers
    cutoff: BudgetCutoff

    @classmethod
    def from_rows(cls, rows: pa.RecordBatch, campaign: Campaign, cutoff: BudgetCutoff) -> "Contenders":
        """Find the contenders among some eligible units' rows."""
        return cls(cutoff.contenders(_to_offers(rows, campaign)), cutoff)

    def __add__(self, other: "Contenders") -> "Contenders":
        return Contenders(self.cutoff.contenders(self.offers + other.offers), self.cutoff)

    def fill_budget(self) -> ContenderArms:
        """Spend the rest of the budget on the contenders of all batches."""
        offers = self.offers[np.argsort(self.offers.keys)]
        return ContenderArms(offers.keys, self.cutoff.fill(offers))


@dataclasses.dataclass(frozen=True)
class AllocatedUnits:
    """The units of a batch that were given an arm."""

    rows: pa.RecordBatch  # their offer rows
    arm: np.ndarray  # its number in the campaign
    gain: np.ndarray  # of that arm
    cost: np.ndarray
    treated: np.ndarray  # False for those that are held back

    @classmethod
    def from_cutoff(
        cls, rows: pa.RecordBatch, campaign: Campaign, cutoff: BudgetCutoff, contenders: ContenderArms
    ) -> "AllocatedUnits":
        """Give each eligible unit its arm: by the cutoff, unless it was a contender."""
        offers = _to_offers(rows, campaign)
        arms, is_contender = offers.arms_at(cutoff.high), np.isin(offers.keys, contenders.keys)
        arms[is_contender] = contenders.arms[np.searchsorted(contenders.keys, offers.keys[is_contender])]
        return cls._from_arms(rows, campaign, arms, offers.charged)

    @classmethod
    def from_limits(cls, rows: pa.RecordBatch, campaign: Campaign, allocation: LimitedAllocation) -> "AllocatedUnits":
        """Give each eligible unit its arm under limits on guardrails."""
        choices, charged = _to_choices(rows, campaign)
        return cls._from_arms(rows, campaign, allocation.arms(choices, charged), charged)

    @classmethod
    def _from_arms(
        cls, rows: pa.RecordBatch, campaign: Campaign, arms: np.ndarray, charged: np.ndarray
    ) -> "AllocatedUnits":
        units = np.flatnonzero(arms != NO_ARM)
        gain, cost = (select_arm(by_arm, units, arms[units]) for by_arm in _gain_and_cost(rows, campaign))
        return cls(rows.take(units), arms[units], gain, cost, charged[units])

    def target_rows(self, campaign: Campaign, identity: RowIdentity) -> pa.RecordBatch:
        """Return the rows of targets/: one for each unit to treat."""
        offer = {"arm": pa.array(list(campaign.costs)).take(self.arm), "cost": self.cost, "expected_gain": self.gain}
        return pa.record_batch(self._identity_columns(identity) | offer | self._effects(campaign)).filter(self.treated)

    def assignment_rows(self, campaign: Campaign, identity: RowIdentity, control: str) -> pa.RecordBatch:
        """Return the rows of assignments/: every unit that the holdback randomised, with its arm and propensity."""
        labels = pa.array([*campaign.costs, control])
        columns = self._identity_columns(identity) | {
            "arm": labels.take(np.where(self.treated, self.arm, len(labels) - 1)),
            "propensity": np.where(self.treated, 1 - campaign.holdback, campaign.holdback),
        }
        if len(campaign.costs) > 1:
            columns["offered"] = labels.take(self.arm)
        return pa.record_batch(columns)

    def totals(self, campaign: Campaign) -> dict[tuple[str, str], float]:
        """Return the counts of units, the spend, and the expected gain and effects on guardrails, by (metric, arm)."""
        by_unit = {
            "treated": self.treated,
            "held_back": ~self.treated,
            "spend": self.cost * self.treated,
            "expected_gain": self.gain * self.treated,
            **{name: effect * self.treated for name, effect in self._effects(campaign).items()},
        }
        return {
            (metric, arm): float(column[self.arm == number].sum())
            for metric, column in by_unit.items()
            for number, arm in enumerate(campaign.costs)
        }

    def _effects(self, campaign: Campaign) -> dict[str, np.ndarray]:
        units = np.arange(len(self.arm))
        by_guardrail = _effects(self.rows, campaign).items()
        return {EXPECTED_EFFECT.format(name): effects[units, self.arm] for name, effects in by_guardrail}

    def _identity_columns(self, identity: RowIdentity) -> dict[str, pa.Array]:
        return {name: self.rows[IDENTITY.format(name)] for name in identity.names}
