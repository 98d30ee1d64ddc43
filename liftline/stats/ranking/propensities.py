"""Item propensities: how likely each item was to be seen, relative to the most exposed one.

A click needs both exposure and relevance, `P(click) = theta[item] * P(relevant)`. Weighting each click by
`1 / theta` therefore turns a sum over clicks into an estimate of the sum over relevant pairs (inverse propensity
scoring, IPS). A click log does not record `theta`, so it is assumed to follow popularity unless the user gives it.
"""

import numpy as np

from liftline.errors import UsageError


def popularity_propensities(clickers: np.ndarray, eta: float, clip: float) -> np.ndarray:
    """Estimate each item's relative propensity from its number of distinct clickers.

        theta[i] = max((clickers[i] / max(clickers)) ** eta, clip)

    The estimand is `P(item i is seen) / max_j P(item j is seen)`, taken to be the same for all users. The power law
    is an assumption that clicks alone cannot test. An item that nobody clicked counts as clicked once, so that
    every inverse is finite.

    Args:
        clickers: The number of distinct users who clicked each item.
        eta: The share of log popularity that is put down to exposure. 0 makes all propensities equal.
        clip: A floor, which bounds the weights at `1 / clip` and so trades bias for variance.

    References:
        Yang et al. (2018), "Unbiased offline recommender evaluation for missing-not-at-random implicit
        feedback", RecSys.
        Saito et al. (2020), "Unbiased recommender learning from missing-not-at-random implicit feedback", WSDM.
    """
    check_eta_and_clip(eta, clip)
    counts = np.maximum(clickers, 1)
    return np.maximum((counts / counts.max(initial=1)) ** eta, clip)


def item_propensities(clickers: np.ndarray, given: np.ndarray | None, eta: float, clip: float) -> np.ndarray:
    """Return `max(given / max(given), clip)`, or `popularity_propensities` if the user gave none."""
    if given is None:
        return popularity_propensities(clickers, eta, clip)
    if not (np.isfinite(given) & (given > 0)).all():
        raise UsageError("Some of the given propensities are blank, zero or negative. Each must be above 0.")
    return np.asarray(np.maximum(given / given.max(), clip))


def check_eta_and_clip(eta: float, clip: float) -> None:
    """Raise a `UsageError` unless `eta` is 0 or more and `clip` is from 0 to 1."""
    if not 0 <= eta < np.inf:
        raise UsageError(f"eta is {eta}, but it must be 0 or more. 0.5 is usual, and 0 turns debiasing off.")
    if not 0 <= clip <= 1:
        raise UsageError(f"clip is {clip}, but it is a floor for propensities: give a value from 0 to 1.")
