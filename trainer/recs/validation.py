"""The one metric by which all candidates are judged, whatever their own propensities."""

import numpy as np

from liftline.stats import clicks as click_stats
from liftline.stats.clicks import Clicks
from liftline.stats.intervals import BUCKETS, buckets, ratio, replicates
from liftline.stats.list_metrics import Hits, ndcg
from liftline.stats.ranking import WEIGHT_CLIP, WEIGHT_ETA
from liftline.stats.topk import Catalogue
from liftline.trainer.recs.model import Factors

K = 50
METRIC = f"NDCG@{K}, weighted by inverse propensity (eta {WEIGHT_ETA}, clip {WEIGHT_CLIP})"
MOST_USERS = 10_000


class Validation:
    """Scores fits on the held-out clicks of one fixed sample of users."""

    def __init__(self, train: Clicks, held_out: Clicks, propensities: np.ndarray | None, seed: int) -> None:
        self._users = np.random.default_rng(seed).permutation(np.flatnonzero(held_out.degrees))[:MOST_USERS]
        self._seen, self._relevant = train.take(self._users), held_out.take(self._users)
        self._weights = 1 / click_stats.chosen(train.clickers, propensities, WEIGHT_ETA, WEIGHT_CLIP)

    def figures(self, fit: Factors) -> np.ndarray:
        """The metric on each of the `intervals.replicates`, so that two fits subtract in pairs."""
        lists, _ = Catalogue(fit.items).top(fit.users[self._users], K, self._seen)
        terms = ndcg(Hits(Hits.among(lists, self._relevant), lists, self._relevant, self._weights))
        sums = np.column_stack([np.bincount(buckets(self._users), each, BUCKETS) for each in terms])
        return ratio(*replicates(sums, sums[:, 1] > 0).T)
