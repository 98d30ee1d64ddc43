"""A run's published model as a policy."""

import numpy as np
import pyarrow as pa

from liftline.recs.off_policy.log import BanditLog, Rows
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.ranker import Rules
from liftline.recs.serving.spellings import Spellings
from liftline.stats.ranking import csr
from liftline.trainer.recs import cpu


class RunLists:
    """Makes the lists of `k` items that `recs recommend` would, with the model in `folder`."""

    def __init__(self, folder: str, k: int) -> None:
        self._model = PublishedModel(folder)
        self._ranker, self._rules = self._model.ranker, Rules(min(k, self._model.card.items))
        self._users, self._items = Spellings(self._model.users), Spellings(self._model.items)

    def refuse_respelled(self, batch: pa.RecordBatch, log: BanditLog) -> None:
        """Stop if some of a log's rows have the model's ids but for leading zeros or letter case."""
        assert log.user
        self._users.refuse_respelled(batch, log.user)
        self._items.refuse_respelled(batch, log.item)

    def rows(self, user_keys: np.ndarray) -> Rows:
        """Return the lists of these distinct users, as a policy's rows whose positions count from 1."""
        with cpu.one_blas_thread():
            lists = self._ranker.rank_block(self._rules, self._model.users.indices(user_keys)).items
        user, rank = np.nonzero(lists >= 0)
        items, ones = self._model.items.keys.to_numpy()[lists[user, rank]], np.ones(len(user))
        return Rows(user_keys[user], rank + 1, items, ones, ones * np.nan, np.zeros(len(user), np.int64))

    def count_known(self, impressions: Rows, is_listed: np.ndarray) -> dict[str, int]:
        """Return the counts that tell whether the model knows a log's users, and whether it has seen their rewards.

        `is_listed` marks the impressions that agree with the model's lists, on which the estimate mainly rests.
        """
        model, rewarded = self._model, impressions.reward > 0
        users = model.users.indices(impressions.key)
        in_training = csr.contains(model.seen, users[rewarded], model.items.indices(impressions.item[rewarded]))
        masks = {"unknown_users": users < 0, "rewarded": rewarded, "in_training": in_training}
        masks |= {"listed_rewarded": is_listed[rewarded], "listed_in_training": is_listed[rewarded] & in_training}
        return {name: int(mask.sum()) for name, mask in masks.items()}
