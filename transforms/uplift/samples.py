"""The sampled rows on which a trial's checks compare each treated arm with the control."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from liftline.schemas.trial import Trial
from liftline.stats.balance import thinned
from liftline.transforms.sample import DRAW, Sample

KEY = "liftline.key"  # of the unit that was randomised
PERSON = "liftline.person"  # the key of the id, or of the row: what the disclosure rule counts
STRATUM, WEIGHT, OUTCOME = (f"liftline.{name}" for name in ("stratum", "weight", "outcome"))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The sampled rows of the control and then of one treated arm, in the strata that have both."""

    trial: Trial
    arm: str
    rows: pa.Table
    treated: np.ndarray
    weight: np.ndarray  # row weights over propensities, with a mean of 1 in each arm, since each has its own rate
    rates: tuple[float, float]  # at which the control and the arm were sampled

    @classmethod
    def of(cls, samples: Mapping[str, Sample], arm: str, trial: Trial) -> "Comparison":
        """From samples that are trimmed."""
        assert trial.shares is not None
        tables, weights, pair = [], [], [0, trial.labels.index(arm)]
        for side, label in enumerate((trial.control, arm)):
            rows = samples[label].rows()
            shares = trial.shares[rows[STRATUM].to_numpy()][:, pair]
            compared = (shares > 0).all(axis=1)
            tables.append(rows.filter(compared))
            weight = (shares.sum(axis=1)[compared] / shares[compared, side]) * tables[-1][WEIGHT].to_numpy()
            weights.append(weight * len(weight) / weight.sum() if len(weight) else weight)
        rows = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        rates = samples[trial.control].rate, samples[arm].rate
        return cls(trial, arm, rows, np.arange(len(rows)) >= len(tables[0]), np.concatenate(weights), rates)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """The key of what was randomised in each row."""
        return self.rows[DRAW].to_numpy().view(np.uint64) if self.trial.crossover else self.rows[KEY].to_numpy()

    @functools.cached_property
    def one_each(self) -> np.ndarray:
        """The indices of one row of each unit."""
        draws = self.rows[DRAW].to_numpy()
        order = np.argsort(draws, stable=True)
        first = order[np.unique(self.keys[order], return_index=True)[1]]
        # Busy units are likelier to be in a sample of rows, so where units repeat, the arms need one rate.
        return first if len(first) == len(draws) else first[draws[first] < min(self.rates)]

    @functools.cached_property
    def unweighted(self) -> np.ndarray:
        """Some of `one_each`, such that under the declared design all of them had the same chances."""
        rows = self.one_each
        if len(np.unique(self.treated[rows])) < 2:
            return rows
        return rows[thinned(self.weight[rows], self.treated[rows], self.keys[rows])]
