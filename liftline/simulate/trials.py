"""Randomised trials in which every unit's true effect is known."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from liftline.errors import UsageError, listed

REGIONS = np.array(["north", "south", "east", "west"])

# What the treatment adds to the log-odds of buying, from standardised recency, spend and age, and region.
EFFECTS: dict[str, Callable[..., np.ndarray]] = {
    "smooth": lambda recency, spend, age, region: 0.3 + 0.5 * np.tanh(spend) - 0.3 * age + 0.3 * (region == 0),
    "stepped": lambda recency, spend, age, region: 0.9 * ((spend > 0.3) & (region < 2)) - 0.5 * (age > 1),
    "constant": lambda recency, spend, age, region: np.full(len(age), 0.3),
    "none": lambda recency, spend, age, region: np.zeros(len(age)),
}


@dataclasses.dataclass(frozen=True)
class SimulatedTrial:
    """A log, the options that describe it, and the truth that it does not show."""

    table: pa.Table
    options: dict[str, str]  # for `liftline.uplift.run(trial.table, **trial.options, out=...)`
    baseline: np.ndarray  # each row's expected outcome under control
    uplift: np.ndarray  # and what the treatment adds to it


def trial(rows: int = 50_000, *, effect: str = "smooth", treated: float = 0.5, seed: int = 0) -> SimulatedTrial:
    """A shop mails an offer to a random share of its customers. Some buy more for it, and some less."""
    if effect not in EFFECTS:
        raise UsageError(f"The effect must be one of {listed(EFFECTS)}, not {effect!r}.")
    random = np.random.default_rng(seed)
    recency, spend, age = random.standard_normal((3, rows))
    region, member = random.integers(len(REGIONS), size=rows), random.random(rows) < 0.3
    logit = -1.8 - 0.6 * recency + 0.3 * spend + 0.5 * member
    shift = EFFECTS[effect](recency, spend, age, region)
    mailed, bought, baseline, uplift = _play(random, logit, shift, treated)
    table = pa.table(
        {
            "customer": np.arange(1, rows + 1),
            "days_since_order": np.round(np.exp(3.5 + 0.6 * recency)),
            "past_spend": np.round(np.exp(4.5 + 0.7 * spend), 2),
            "age": pa.array(np.clip(np.round(45 + 11 * age), 18, 90), mask=random.random(rows) < 0.03),
            "region": pa.array(REGIONS).take(region),
            "member": member,
            "group": pa.array(["holdout", "offer"]).take(mailed.astype(np.int8)),
            "bought": bought.astype(np.int8),
        }
    )
    options = {"treatment": "group", "control": "holdout", "outcome": "bought", "id": "customer"}
    return SimulatedTrial(table, options | {"features": ",".join(table.column_names[1:6])}, baseline, uplift)


def criteo_like(rows: int, *, seed: int = 0) -> SimulatedTrial:
    """The shape of Criteo's uplift data: 12 float features, 85% treated and a rare binary outcome."""
    random = np.random.default_rng(seed)
    f = random.standard_normal((12, rows), dtype=np.float32)
    logit = -3.7 + 0.7 * f[0] - 0.5 * f[1] + 0.3 * f[2] * f[3] + 0.4 * np.abs(f[4])
    treated, visit, baseline, uplift = _play(random, logit, 0.2 + 0.4 * np.tanh(f[0] + f[5]) - 0.2 * f[6], 0.85)
    columns = {f"f{number}": column for number, column in enumerate(f)}
    table = pa.table(columns | {"treatment": treated.astype(np.int8), "visit": visit.astype(np.int8)})
    options = {"treatment": "treatment", "control": "0", "outcome": "visit", "features": "f*"}
    return SimulatedTrial(table, options, baseline, uplift)


def _play(random: np.random.Generator, logit: np.ndarray, shift: np.ndarray, share: float) -> tuple[np.ndarray, ...]:
    """Who was treated, their outcomes, and the true baseline and uplift."""
    baseline, if_treated = (1 / (1 + np.exp(-each)) for each in (logit, logit + shift))
    treated = random.random(len(logit)) < share
    outcome = random.random(len(logit)) < np.where(treated, if_treated, baseline)
    return treated, outcome, baseline, if_treated - baseline
