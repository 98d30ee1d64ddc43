"""A stored recommender with more clicks, users and items. Rows follow their ids to wherever those now sort."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.schemas import click_files
from liftline.stats.clicks import Clicks
from liftline.stats.fold_in import fold_in
from liftline.stored import to_json
from liftline.transforms.columns import values
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.ids import Vocabulary

FACTORS = f"{click_files.PUBLISHED}.npz"


class Grown:
    """`days` each have their users, their items, and their clicks in those numbers."""

    def __init__(self, fits: Fits, days: Sequence[tuple[Vocabulary, Vocabulary, Clicks]]) -> None:
        self._fits = fits
        self.users, self.items = (
            _joined(fits.users, [day[0] for day in days]),
            _joined(fits.items, [d[1] for d in days]),
        )
        self.before, every = self._renumbered([(fits.users, fits.items, fits.seen)]), self._renumbered(days)
        self.added = every.where(~self.before.contains(every.users, every.items))
        self.clicks = self.before | self.added

    def folded(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The factors of the users, of the items, and of a user without clicks."""
        self._fits.model(click_files.PUBLISHED)  # refuses a damaged file
        stored = self._fits.arrays(FACTORS)
        users = np.tile(stored["fallback"], (len(self.users), 1))
        items = np.zeros((len(self.items), users.shape[1]), np.float32)
        users[self.users.numbers(self._fits.users.keys)] = stored["users"]
        items[self.items.numbers(self._fits.items.keys)] = stored["items"]
        users, items = fold_in(users, items, self.before, self.added)
        return users, items, users.mean(axis=0, dtype=np.float64).astype(np.float32)

    def write(self, folder: str, users: np.ndarray, items: np.ndarray, fallback: np.ndarray) -> None:
        if not (np.isfinite(users).all() and np.isfinite(items).all()):
            raise FloatingPointError("Some factors are not finite.")
        card = dataclasses.replace(self._fits.card, users=len(self.users), items=len(self.items))
        factors = click_files.packed(users=users, items=items, fallback=fallback, known=self.clicks.clickers > 0)
        self.users.write(storage.join(folder, click_files.USERS))
        self.items.write(storage.join(folder, click_files.ITEMS))
        storage.write(storage.join(folder, FACTORS), factors)
        storage.write(storage.join(folder, click_files.SEEN), click_files.packed_clicks(self.clicks))
        storage.write(storage.join(folder, click_files.CARD), to_json(card))

    def _renumbered(self, parts: Sequence[tuple[Vocabulary, Vocabulary, Clicks]]) -> Clicks:
        none = np.empty(0, np.int32)
        user = np.concatenate([none, *(self.users.numbers(ids.keys)[clicks.users] for ids, _, clicks in parts)])
        item = np.concatenate([none, *(self.items.numbers(ids.keys)[clicks.items] for _, ids, clicks in parts)])
        return Clicks.from_pairs(user, item, len(self.users), len(self.items))


def _joined(old: Vocabulary, more: Sequence[Vocabulary]) -> Vocabulary:
    """The ids keep the model's type, unless some new one does not fit it. Then all are text."""
    parts = [old.ids, *(each.ids.filter(old.numbers(each.keys) < 0) for each in more)]
    kind = old.ids.type if all(fit_type(each, old.ids.type) for each in parts) else pa.string()
    ids = pa.concat_arrays([values.as_stored(each, kind) for each in parts if len(each)])
    return Vocabulary(ids.take(np.unique(values.to_keys(ids).to_numpy(), return_index=True)[1]))


def fit_type(ids: pa.Array, kind: pa.DataType) -> bool:
    return not len(ids) or values.converts(ids, lambda each: values.as_stored(each, kind))
