"""User-item pairs, on each of their occasions, as the units of a study in which an impression is the treatment.

An occasion is a visit, a period, or the whole log. Of all users times all items, few pairs occur on it in the log of
impressions or in the log of outcomes. `ImpressionPairs` stores those. Every other pair is *absent*: it is a control
unit with an outcome of 0. There are too many absent pairs to enumerate, so sums over them are estimated by importance
sampling.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array

from liftline.stats.common.hashing import Salt, pair_keys, splitmix64
from liftline.stats.ranking import csr

# The arms. A pair is left out if the log of outcomes does not cover its window, or if chance did not decide it: in a
# log of candidates it is none or has a propensity of 0 or 1, and in any other its user was shown nothing just then.
UNSHOWN, SHOWN, LEFT_OUT = 0, 1, 2
HELD_OUT_SHARE = 0.25
MAX_PERIODS, MAX_IDS = 400, 2**27  # so that a unit's key fits into 63 bits
UNKNOWN = -1  # a `later` outcome whose window the log does not cover
_HELD_OUT_BELOW = round(256 * HELD_OUT_SHARE)


@dataclasses.dataclass(frozen=True, eq=False)
class ImpressionPairs:
    """The pairs that occur in either log, once for each occasion, sorted by user, by item and by period.

    The fields are parallel arrays, and their names are those in the prepared shards.

    Attributes:
        user: The user's index in the vocabulary.
        item: The item's index.
        period: The number of the period, which is 0 in a log without periods.
        arm: `UNSHOWN`, `SHOWN` or `LEFT_OUT`.
        bought: Whether the row has an outcome at any time. Some row of each bought pair has.
        outcome: The outcome in the window after the impression. For a pair without one, see
            `windows.matched_outcomes`.
        earlier: The same in the window before, which the impression cannot have changed.
        later: For a repeated candidate, whether it was bought after its window and within two windows, or `UNKNOWN`.
        repeats: For such a candidate, how often the pair had been shown before, up to 255.
        logged: The logged propensity of being shown, or NaN if the log has none.
        season: The season of the impression in the `windows.ImpressionCalendar`.
    """

    user: np.ndarray
    item: np.ndarray
    period: np.ndarray
    arm: np.ndarray
    bought: np.ndarray
    outcome: np.ndarray
    earlier: np.ndarray
    later: np.ndarray
    repeats: np.ndarray
    logged: np.ndarray
    season: np.ndarray

    @classmethod
    def from_shard(cls, shard: Mapping[str, np.ndarray]) -> "ImpressionPairs":
        """Return the rows of a prepared shard. One of format 1 has a single occasion, and calls its seasons periods."""
        if "season" in shard:
            return cls(**shard)
        renamed = {"season" if name == "period" else name: column for name, column in shard.items()}
        return dataclasses.replace(cls.absent(shard["user"], shard["item"]), **renamed)

    @classmethod
    def concatenate(cls, parts: Sequence["ImpressionPairs"]) -> "ImpressionPairs":
        """Join the parts end to end. The result is sorted only if their users follow each other."""
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    @classmethod
    def absent(cls, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> "ImpressionPairs":
        """Return the rows of pairs that are in neither log: unshown, and without an outcome."""
        count = len(user)
        return cls(
            user=user,
            item=item,
            period=np.full(count, period, np.int16),
            arm=np.full(count, UNSHOWN, np.int8),
            bought=np.zeros(count, bool),
            outcome=np.zeros(count, np.float32),
            earlier=np.zeros(count, np.float32),
            later=np.full(count, UNKNOWN, np.int8),
            repeats=np.zeros(count, np.uint8),
            logged=np.full(count, np.nan, np.float32),
            season=np.zeros(count, np.uint8),
        )

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, rows: np.ndarray | slice) -> "ImpressionPairs":
        rows = np.flatnonzero(rows) if isinstance(rows, np.ndarray) and rows.dtype == bool else rows
        return ImpressionPairs(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def n_periods(self) -> int:
        """One more than the last period's number, which is 1 in a log without periods."""
        return int(self.period.max(initial=0)) + 1

    def impressions_by_period(self, n_users: int) -> np.ndarray:
        """Return how many items each user was shown, indexed by [user, period]."""
        shown = self.arm == SHOWN
        return cross_tabulate(self.user[shown], self.period[shown], (n_users, self.n_periods))

    def to_matrix(self, keep: np.ndarray, shape: tuple[int, int]) -> csr_array:
        """Return the pairs that the mask `keep` selects, as a boolean matrix of users by items."""
        return csr.from_pairs(self.user[keep], self.item[keep], shape)

    def find_rows(self, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> np.ndarray:
        """Return the first row of each given pair in the given period, or -1 if it is absent."""
        keys = np.append(_sort_keys(self.user, self.item, self.period), np.iinfo(np.int64).max)
        wanted = _sort_keys(user, item, period)
        rows = np.searchsorted(keys, wanted)
        return np.where(keys[rows] == wanted, rows, -1)

    def lookup(self, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> "ImpressionPairs":
        """Return the rows of each given pair in the given period: first all that are stored, then the absent ones."""
        keys, wanted = _sort_keys(self.user, self.item, self.period), _sort_keys(user, item, period)
        first, stop = np.searchsorted(keys, wanted), np.searchsorted(keys, wanted, "right")
        absent = ImpressionPairs.absent(user, item, period)[first == stop]
        return ImpressionPairs.concatenate([self[expand_ranges(first, stop)[1]], absent])


def _sort_keys(user: np.ndarray, item: np.ndarray, period: np.ndarray | int) -> np.ndarray:
    """Pack 27 bits of the user, 27 of the item and 9 of the period into one integer."""
    return np.asarray((user.astype(np.int64) << 27 | item) << 9 | period)


def expand_ranges(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all integers in the ranges [start, stop), and before them the index of each one's range."""
    lengths = stop - start
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) + (stop - np.cumsum(lengths))[owner]


def cross_tabulate(row: np.ndarray, column: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Count how often each (row, column) occurs."""
    cell = row.astype(np.int64) * shape[1] + column
    return np.bincount(cell, minlength=shape[0] * shape[1]).reshape(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutPairs:
    """The random `HELD_OUT_SHARE` of all units that is kept from training, to evaluate on.

    Whole users cannot be held out, since a model must know a user to recommend to her. Instead each id hashes to a
    byte, and the sum of a pair's two bytes decides for all its occasions. That is cheap for whole blocks of absent
    pairs too.

    Where item-periods were assigned as a whole, they are held out as a whole. Otherwise a model would learn which
    items had lucky weeks, and the other users of the same weeks would confirm it.

    Attributes:
        user_bytes: The byte of each user.
        item_bytes: That of each item.
        item_periods: Whether each [item, period] is held out, if that decides instead.
    """

    user_bytes: np.ndarray
    item_bytes: np.ndarray
    item_periods: np.ndarray | None = None

    @classmethod
    def from_keys(
        cls, user_keys: np.ndarray, item_keys: np.ndarray, spells: np.ndarray | None = None
    ) -> "HeldOutPairs":
        """Hash the keys of the two vocabularies, and any of `ItemPeriods.spell_keys`.

        Each kind has its own salt, since a user and an item may share an id.
        """

        def hash_bytes(keys: np.ndarray, side: int) -> np.ndarray:
            return splitmix64(pair_keys(keys, np.array([side])), Salt.SPLIT).astype(np.uint8)

        item_periods = None if spells is None else hash_bytes(spells, 2) < _HELD_OUT_BELOW
        return cls(hash_bytes(user_keys, 0), hash_bytes(item_keys, 1), item_periods)

    def __call__(self, user: np.ndarray, item: np.ndarray, period: np.ndarray | int = 0) -> np.ndarray:
        """Return whether each unit is held out. The arrays of indices broadcast."""
        if self.item_periods is not None:
            return np.asarray(self.item_periods[item, period])
        return np.asarray(self.user_bytes[user] + self.item_bytes[item] < _HELD_OUT_BELOW)


def sample_absent_pairs(
    pairs: ImpressionPairs,
    users: np.ndarray,
    periods: np.ndarray,
    draws: np.ndarray,
    importance: np.ndarray,
    rng: np.random.Generator,
    held_out: HeldOutPairs,
) -> tuple[ImpressionPairs, np.ndarray]:
    """Sample held-out units that are in neither log, with weights that make sums over the sample unbiased.

    Estimand: the sum of any f(u, i) over all absent, held-out pairs of `users`. User u draws n_u items with
    replacement, item i with probability q_i, and the estimate is the sum of f(u, i) / (n_u q_i) over the draws that
    are such pairs. Any other draw is dropped and not drawn again, which would change q.

    Reference: Hansen and Hurwitz (1943), "On the theory of sampling from finite populations".

    Args:
        pairs: All stored pairs of `users`.
        users: The users to draw for, once for each of their periods.
        periods: Those periods.
        draws: The number of draws n_u for each of `users`.
        importance: For each item, a number that q_i is proportional to.
        rng: The source of the draws.
        held_out: The units that count.

    Returns:
        The sampled units, and the weight 1 / (n_u q_i) of each.
    """
    probability, items = importance / importance.sum(), np.flatnonzero(importance)
    drawer = np.repeat(np.arange(len(users)), draws)
    # Shuffled multinomial counts are independent draws, and need no search for each.
    item = rng.permutation(np.repeat(items, rng.multinomial(len(drawer), probability[items])))
    kept = np.flatnonzero(held_out(users[drawer], item, periods[drawer]))
    kept = kept[pairs.find_rows(users[drawer[kept]], item[kept], periods[drawer[kept]]) < 0]
    drawer, item = drawer[kept], item[kept]
    return ImpressionPairs.absent(users[drawer], item, periods[drawer]), 1 / (draws[drawer] * probability[item])
