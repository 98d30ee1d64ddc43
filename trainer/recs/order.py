"""The numbering in which a model is fitted, which leaves out the users and items that it has no pairs of."""

import numpy as np
from scipy.sparse import csr_array

from liftline.artifacts.click_files import StoredFactors
from liftline.stats.ranking import csr
from liftline.stats.ranking.factorization import SparseFactors
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.model import Factors, RelevanceModel


class TrainingOrder:
    """A numbering of the users and the items in which those of the training part, the known ones, come first.

    Held-out models see only those, and a warm start finds the rest of the log added after them. Last come those that
    have only attributes, which no model is fitted to.

    Args:
        training: The pairs of the training part.
        later: Those of the log's other parts.

    Attributes:
        users: The vocabulary's index of each user, in this order.
        items: Likewise.
    """

    def __init__(self, training: csr_array, *later: csr_array) -> None:
        counters = csr.row_counts, csr.column_counts
        known = [count(training) > 0 for count in counters]
        logged = [np.any([count(pairs) > 0 for pairs in (training, *later)], axis=0) for count in counters]
        self.users, self.items = (
            np.lexsort((~is_logged, ~is_known)) for is_logged, is_known in zip(logged, known, strict=True)
        )
        self._numbers = [np.argsort(order).astype(np.int32) for order in (self.users, self.items)]
        self._known_shape, self._whole_shape = (
            (int(users.sum()), int(items.sum())) for users, items in (known, logged)
        )

    def whole(self, log: Interactions) -> Interactions:
        """Return all of a log in this numbering."""
        return log.renumbered(self._numbers[0], self._numbers[1], self._whole_shape)

    def known(self, log: Interactions) -> Interactions:
        """Return the pairs of known users and known items, in this numbering."""
        return log.renumbered(self._numbers[0], self._numbers[1], self._known_shape)

    def fit(
        self, model: RelevanceModel, log: Interactions, propensities: np.ndarray | None, seed: int
    ) -> StoredFactors:
        """Fit a model to the known part of a log. All that it takes and gives is in the vocabularies' numbering."""
        given = None if propensities is None else propensities[self.items[: self._known_shape[1]]]
        return self.to_stored(model.fit(self.known(log), propensities=given, seed=seed))

    def to_stored(self, fit: Factors) -> StoredFactors:
        """Return a fit in the vocabularies' numbering. A user whom it lacks gets the fallback, and an item zeros."""
        user_rows = np.where(self._numbers[0] < len(fit.users), self._numbers[0], -1)
        items, known = np.zeros((len(self.items), len(fit.fallback)), np.float32), np.zeros(len(self.items), bool)
        fitted_items = self.items[: len(fit.items)].astype(np.int32)
        items[fitted_items], known[fitted_items] = fit.items, True
        sparse = None
        if fit.sparse:
            # The sparse factors are whole blocks of items, and are renumbered too, so that sessions can be scored.
            left, right = csr.take_rows(fit.sparse.users, user_rows), fit.sparse.items.tocoo()
            blocks = right.shape[0] // len(fit.items)
            inner = (np.arange(blocks, dtype=np.int32)[:, None] * len(items) + fitted_items).ravel()
            size = blocks * len(items)
            sparse = SparseFactors(
                csr_array((left.data, inner[left.indices], left.indptr), (len(user_rows), size)),
                csr_array((right.data, (inner[right.row], fitted_items[right.col])), (size, len(items))),
            )
        return StoredFactors(
            fit.user_factors(user_rows), items, fit.fallback, known, trained=fit.trained, sparse=sparse
        )
