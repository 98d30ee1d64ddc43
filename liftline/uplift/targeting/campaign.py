"""The terms of a campaign: what an outcome is worth, what the arms cost, and what limits the list."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from liftline import storage
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names, suggestion
from liftline.ingest.formats.names import normalize_column_name, normalize_name
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.uplift.budget import Offers, quantise
from liftline.uplift.targeting.settings import TargetSettings

MAX_AMOUNT = 1e18

Amount = float | str  # a number, or the name of the column that holds one for each row


@dataclasses.dataclass(frozen=True)
class GuardrailLimit:
    """A bound on the list's total effect on a guardrail: from above if `sign` is 1, and from below if it is -1."""

    guardrail: str
    bound: float
    sign: int = 1


class Prices(NamedTuple):
    """The campaign's amounts for some rows."""

    value: np.ndarray
    cost: np.ndarray  # [row, arm]
    outcome_cost: np.ndarray  # [row, arm]

    def total_cost(self, outcome: np.ndarray) -> np.ndarray:
        """Return what each arm costs, given the outcome under it by [row, arm]. It is not only the extra outcome."""
        return np.asarray(self.cost + self.outcome_cost * outcome)


@dataclasses.dataclass(frozen=True)
class Campaign:
    """The economics of a campaign."""

    value: Amount  # of one unit of uplift
    costs: Mapping[str, Amount]  # for each arm on offer, by its label
    budget: float | None = None
    count: int | None = None  # the most units to treat, instead of a budget
    holdback: float = 0.0  # the share of the chosen units that is left untreated, at random
    seed: int = 0  # of that choice
    outcome_costs: Mapping[str, Amount] = dataclasses.field(default_factory=dict)  # for each outcome under an arm
    direction: int = 1  # -1 if a lower outcome is better
    # The score that holds each offered arm's predicted effect, by guardrail.
    guardrails: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    guardrail_limits: tuple[GuardrailLimit, ...] = ()

    @property
    def cost_columns(self) -> list[str]:
        """The columns that hold costs."""
        return [amount for amount in (*self.costs.values(), *self.outcome_costs.values()) if isinstance(amount, str)]

    @property
    def columns(self) -> list[str]:
        """The columns that hold values or costs."""
        return list(
            dict.fromkeys([self.value, *self.cost_columns] if isinstance(self.value, str) else self.cost_columns)
        )

    @property
    def limit(self) -> float | None:
        """The budget or the count, whichever limits the sizes of the `offers`."""
        return self.budget if self.count is None else self.count

    @property
    def is_free(self) -> bool:
        """Whether no arm costs anything."""
        return not any((*self.costs.values(), *self.outcome_costs.values()))

    @property
    def counts_units(self) -> bool:
        """Whether a list's outlay is its number of units. Lists that are free and unlimited have no other."""
        return self.count is not None or (self.is_free and self.budget is None)

    @property
    def quantised_limit(self) -> float | None:
        """The limit in the quanta in which it is spent. See `quantise`."""
        return None if self.limit is None else float(quantise(self.limit, self.limit, up=False))

    def prices(self, rows: int, read_column: Callable[[str], np.ndarray]) -> Prices:
        """Return the amounts of so many rows."""

        def read(amount: Amount) -> np.ndarray:
            return read_column(amount) if isinstance(amount, str) else np.full(rows, amount)

        cost = np.stack([read(amount) for amount in self.costs.values()], axis=1)
        outcome_cost = np.stack([read(self.outcome_costs.get(arm, 0.0)) for arm in self.costs], axis=1)
        return Prices(read(self.value), cost, outcome_cost)

    def predict(self, prices: Prices, read_score: Callable[[str], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected gain and the expected cost by [row, arm], from the model's scores."""
        uplift, cost = np.stack([read_score(f"uplift_{arm}") for arm in self.costs], axis=1), prices.cost
        if self.outcome_costs:
            outcome = read_score("baseline")[:, np.newaxis] + self.direction * uplift
            cost = np.maximum(prices.total_cost(outcome), 0)
        return prices.value[:, np.newaxis] * uplift, cost

    def offers(self, keys: np.ndarray, gain: np.ndarray, cost: np.ndarray) -> Offers:
        """Return the units' offers, given each one's `uplift * value` and cost by [unit, arm]."""
        profit = gain - cost
        size = np.ones(cost.shape) if self.counts_units else cost
        if self.limit is not None:  # an offer that can never fit must not stop the ranking above those that can
            profit = np.where(size > self.limit, np.minimum(profit, 0), profit)
        is_charged = hash_uniform(pair_keys(np.array([self.seed]), keys), Salt.HOLDBACK) >= self.holdback
        return Offers(keys, profit, size, is_charged)

    def resource_use(self, size: np.ndarray, effects: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return what the offers take of each limit by [unit, arm, limit], given their effects on each guardrail."""
        harms = [limit.sign * effects[limit.guardrail] for limit in self.guardrail_limits]
        return np.dstack(harms if self.limit is None else [size, *harms])

    def resource_limits(self, size_limit: float | None) -> np.ndarray:
        """Return the bounds on `resource_use`, given the `limit` in the unit of the sizes."""
        bounds = [limit.sign * limit.bound for limit in self.guardrail_limits]
        return np.array(bounds if size_limit is None else [size_limit, *bounds], float)


def parse_campaign(options: TargetSettings, card: ModelCard, model: str) -> Campaign:
    """Return the campaign that the options of `uplift target` describe, for the model in the folder `model`."""
    if options.budget is not None and options.count is not None:
        raise UsageError("Give --budget or --count, not both.")
    if not (options.cost or options.cost_per_outcome) and options.count is None:
        raise UsageError("Missing --cost: one for all arms, such as 0.5, or ARM=X for each. Say 0 if they are free.")
    terms = parse_terms(card, options.value, options.cost, options.cost_per_outcome, options.leave_out)
    return dataclasses.replace(
        terms,
        budget=options.budget,
        count=options.count,
        holdback=options.holdback,
        # Another model holds other units back, so that nobody is left out for ever.
        seed=zlib.crc32(storage.read(storage.join(model, "variables", "variables.index")), options.seed),
        guardrail_limits=_parse_limits(options.limit, card.guardrails),
    )


def parse_terms(
    card: ModelCard,
    value: str,
    cost: Sequence[str],
    cost_per_outcome: Sequence[str],
    leave_out: Sequence[str] | None = (),
) -> Campaign:
    """Return a campaign without limits, from the options of those names. Without any cost, the arms are free.

    `leave_out` is None for a command that has no such option.
    """
    other_fix, leave_out = "" if leave_out is None else ", or name the arm in --leave-out", leave_out or ()
    arms = card.labels[1:]
    if card.dose:
        doses = dict(zip(card.labels, Trial("the run", card.labels[0], card.outcome, arms=arms).doses, strict=True))
        arms = tuple(sorted(arms, key=doses.__getitem__))
    # A voucher for those who stay costs its amount, less that amount for each unit of churn.
    outcome_costs = _parse_costs(cost_per_outcome, arms, "--cost-per-outcome", -MAX_AMOUNT if card.minimize else 0)
    costs = dict.fromkeys(outcome_costs, 0.0) | _parse_costs(cost or ["0"], arms, "--cost", 0)
    left_out = {normalize_name(arm) for arm in leave_out}
    offered = [arm for arm in arms if normalize_name(arm) not in left_out]
    priced = costs if cost or not cost_per_outcome else outcome_costs
    if missing := [arm for arm in offered if arm not in priced]:
        raise UsageError(f"There is no --cost for {quote_names(missing)}. Give one{other_fix}.")
    if unknown := [arm for arm in leave_out if normalize_name(arm) not in map(normalize_name, arms)]:
        raise UsageError(f"--leave-out names no arm {quote_names(unknown)}. The arms are {quote_names(arms)}.")
    if not offered:
        raise UsageError("--leave-out leaves no arm to offer.")
    for arm in offered:
        _refuse_negative_cost(arm, costs[arm], outcome_costs.get(arm, 0.0), card)
    amount = _parse_amount(value, "--value", -MAX_AMOUNT)
    if card.minimize and isinstance(amount, float) and amount < 0:
        raise UsageError(
            f"The run has --minimize, so --value is what one less of {card.outcome!r} is worth. Give {-amount:g}."
        )
    return Campaign(
        amount,
        {arm: costs[arm] for arm in offered},
        outcome_costs={arm: outcome_costs[arm] for arm in offered if arm in outcome_costs},
        direction=card.direction,
        guardrails={name: [card.guardrail_columns(name)[arm] for arm in offered] for name in card.guardrails},
    )


def _refuse_negative_cost(arm: str, cost: Amount, outcome_cost: Amount, card: ModelCard) -> None:
    """Raise if treating a unit could bring money in, which the profit would then count as earned."""
    if isinstance(cost, str) or isinstance(outcome_cost, str) or outcome_cost >= 0:
        return
    if cost == 0 or (card.binary and cost + outcome_cost < 0):
        raise UsageError(
            f"--cost-per-outcome {outcome_cost:g} would make the cost of {arm!r} negative. For a reward to each unit "
            f"without {card.outcome!r}, give --cost {-outcome_cost:g} too."
        )


def _parse_costs(entries: Sequence[str], arms: Sequence[str], option: str, minimum: float) -> dict[str, Amount]:
    """Return the cost of each arm that has one, from entries like "mail=0.5", or "0.5" for all other arms."""
    costs: dict[str | None, Amount] = {}
    for entry in entries:
        name, equals, amount = entry.rpartition("=")
        arm = next((arm for arm in arms if normalize_name(arm) == normalize_name(name)), None) if equals else None
        if equals and arm is None:
            raise UsageError(
                f"{option} names no arm {name!r}.{suggestion(name, arms)} The arms are {quote_names(arms)}."
            )
        if arm in costs or (not equals and costs and amount.isdigit()):  # as when "mail=1,200" is split at its comma
            raise UsageError(
                f"{option} {','.join(entries)} is ambiguous. Write numbers like 1200.5, give each arm one cost, "
                "and put a cost for all other arms first."
            )
        costs[arm] = _parse_amount(amount, option, minimum)
    return {arm: costs[arm if arm in costs else None] for arm in arms if arm in costs or None in costs}


def _parse_amount(text: str, option: str, minimum: float) -> Amount:
    try:
        number = float(text)
    except ValueError:
        return text.strip()
    if not (math.isfinite(number) and minimum <= number <= MAX_AMOUNT):
        raise UsageError(f"{option} cannot be {text}. Give a number from {minimum:g} to {MAX_AMOUNT:g}, or a column.")
    return number


def _parse_limits(entries: Sequence[str], guardrails: Sequence[str]) -> tuple[GuardrailLimit, ...]:
    """Return the limits in entries like "returns=50", or "margin>=-200" where a fall is the harm."""
    if entries and not guardrails:
        raise UsageError("--limit needs a guardrail, and the run has none. Train with `uplift run --guardrails COL`.")
    known, limits = {normalize_column_name(name): name for name in guardrails}, {}
    for entry in entries:
        name, _, amount = entry.rpartition("=")
        sign, name = -1 if name.endswith(">") else 1, name.removesuffix(">").removesuffix("<")
        bound = _parse_amount(amount, "--limit", -MAX_AMOUNT)
        if not name or isinstance(bound, str):
            raise UsageError(
                f"--limit cannot be {','.join(entries)}. Write GUARDRAIL=X, such as {guardrails[0]}=1200.5. "
                f"A limit on a fall needs quotes, as in '{guardrails[0]}>=-1200.5'."
            )
        if (guardrail := known.get(normalize_column_name(name))) is None:
            raise UsageError(
                f"--limit names no guardrail {name!r}.{suggestion(name, guardrails)} "
                f"The run's guardrails are {quote_names(guardrails)}."
            )
        if sign * bound < 0:
            raise UsageError(
                f"--limit {entry} would bar even an empty list. Write {guardrail}={abs(bound):g} to let it rise by at "
                f"most that, or '{guardrail}>={-abs(bound):g}' to let it fall by at most that."
            )
        if (guardrail, sign) in limits:
            raise UsageError(f"--limit names {guardrail!r} twice. Give it one limit.")
        limits[guardrail, sign] = GuardrailLimit(guardrail, bound, sign)
    return tuple(limits.values())
