"""Offline evaluation of lists: from test clicks, by blocks of users, to sums that merge.

A test is either one of the run's own, an `OwnTest`, or a table that the user gives, perhaps with another tool's lists.
A user's metrics need all her test rows at once, so either is first cut into `UserBlock`s. `ListEvaluator` then makes
every model's lists for a block and adds up their terms. `liftline.stats.ranking.metrics` defines the metrics.

A test on clicks ranks the whole catalogue. Where it is known what was shown, as in a log of impressions or a sample of
randomly shown items, each user's shown items are ranked among themselves instead.
"""

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from liftline import storage
from liftline.aggregates import KEY, Mergeable
from liftline.artifacts.click_files import CARD, OTHER_LISTS, RANDOM, read_sample_half
from liftline.artifacts.click_log import ClickColumns, ClickFilter
from liftline.artifacts.trial import Split
from liftline.ingest import values
from liftline.ingest.table import Table
from liftline.recs.click_counts import ColumnSamples
from liftline.recs.non_clicks import filter_clicks
from liftline.recs.recommender import ModelFolder
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.ranking import csr
from liftline.stats.ranking.metrics import COLD_ITEMS, COLD_USERS, RankingSums
from liftline.stats.ranking.topk import top_scored

USERS_PER_BLOCK = 10_000
MIN_RANKED_USERS = 20  # with both labels, for a test on shown items
MAX_MISMATCH_SHARE = 0.9  # of a test's users or pairs, from which it is taken to be the wrong file for the run


@dataclasses.dataclass(frozen=True)
class MetricSettings:
    """What every model is measured with.

    Attributes:
        k: The length of a list.
        propensities: Of each of the run's items, for the weighted metrics.
        tail: A mask of those items that are in the long tail.
    """

    k: int
    propensities: np.ndarray
    tail: np.ndarray


@dataclasses.dataclass(frozen=True)
class UserBlock:
    """The test of some users, none of whom is in another block.

    Items that the run does not know are numbered after those that it does, afresh in each block.

    Attributes:
        keys: The users' 64-bit keys.
        users: Their indices in the run, or -1.
        relevant: Their relevant items. Each user has at least one.
        shown: If given, each user's items to rank among themselves, in place of the whole catalogue.
        other_lists: Another tool's lists by [user, rank], padded with -1.
        counts: Of the block's users and pairs, and of those that do not match the run.
        repeats: If lists may hold what their users have clicked, the relevant pairs that are such repeats.
        draws: A uniform draw for each pair of `shown`. Their order is the baseline `RANDOM`, and that in which the
            items that a model does not know follow the others. Without them, such items are not listed.
        cold: In a given test of a run with attributes, masks of these users and of the items that have no clicks.
    """

    keys: np.ndarray
    users: np.ndarray
    relevant: csr_array
    shown: csr_array | None = None
    other_lists: np.ndarray | None = None
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    repeats: csr_array | None = None
    draws: np.ndarray | None = None
    cold: tuple[np.ndarray, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class ListEvaluationSums(Mergeable):
    """What some blocks add up to.

    Attributes:
        sums: By model, with the chosen one first.
        counts: The blocks' own.
    """

    sums: dict[str, RankingSums]
    counts: dict[str, int]


class ListEvaluator:
    """Evaluates every model in some model folders, block of users by block."""

    def __init__(self, folders: Sequence[str], settings: MetricSettings) -> None:
        self._folders, self._settings = [ModelFolder(folder) for folder in folders], settings

    def evaluate(self, block: UserBlock) -> ListEvaluationSums:
        """Return the sums of each model's lists for this block, and of any other tool's."""
        if not len(block.users):
            return ListEvaluationSums({}, block.counts)
        # An item that the run does not know was never clicked, so it is as rare as any and in the tail.
        n_known = len(self._settings.tail)
        padding = (0, block.relevant.shape[1] - n_known)
        propensities = np.pad(self._settings.propensities, padding, "minimum")
        tail = np.pad(self._settings.tail, padding, constant_values=True)

        sums = {}
        for name, lists in self._lists(block):
            model_sums = RankingSums.from_lists(
                lists, block.relevant, block.keys, propensities, tail, block.repeats, block.cold
            )
            sums[name] = dataclasses.replace(model_sums, times_listed=model_sums.times_listed[:n_known])
        return ListEvaluationSums(sums, block.counts)

    def _lists(self, block: UserBlock) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the lists of each model, and last those of any other tool."""
        k = self._settings.k
        for folder in self._folders:
            skips_seen = block.shown is None and not folder.card.repeats
            seen = csr.take_rows(folder.seen, block.users) if skips_seen else None
            for name in folder.card.models:
                if block.shown is None:
                    yield name, folder.model(name).lists(block.users, k, seen)[0]
                else:
                    lists = folder.model(name).rank_shown(block.users, block.shown, k)
                    yield name, lists if block.draws is None else _fill_lists(lists, block.shown, block.draws)
        if block.shown is not None and block.draws is not None:
            yield RANDOM, top_scored(block.shown, block.draws, k)[0]
        if block.other_lists is not None:
            yield OTHER_LISTS, block.other_lists


def _fill_lists(lists: np.ndarray, shown: csr_array, draws: np.ndarray) -> np.ndarray:
    """Return the lists with their empty places filled by each user's other shown items, in the order of `draws`."""
    k, (rows, ranks) = lists.shape[1], np.nonzero(lists >= 0)
    priority = csr_array((k - ranks, (rows, lists[rows, ranks])), shown.shape)
    return top_scored(shown, priority[csr.row_indices(shown), shown.indices] + draws, k)[0]


class Evidence(enum.Enum):
    """What a run's own test is made of. The values are those of `SearchRecord.evidence`, the least biased first."""

    UNBIASED = "unbiased"
    IMPRESSIONS = "impressions"
    CLICKS = "clicks"


@dataclasses.dataclass(frozen=True)
class OwnTest:
    """One of the tests that a run holds. It has only paths, so that workers read the pairs themselves.

    Attributes:
        evidence: Which test it is.
        held_out: The folder of the held-out models, which has the test's clicks and impressions.
        published: The folder of the published model.
        prepared: The prepared folder, which has any sample of randomly shown items.
        max_users: The most users to evaluate, who are chosen by hash.
        slice: For a test on items or users that were hidden from training, its slice in metrics.csv.
    """

    evidence: Evidence
    held_out: str
    published: str
    prepared: str
    max_users: int
    slice: str = ""

    def cold_tests(self) -> list["OwnTest"]:
        """Return the tests on hidden items and on hidden users that lie beside this one, in a run with attributes."""
        folders = {name: storage.join(self.held_out, name) for name in (COLD_ITEMS, COLD_USERS)}
        return [
            dataclasses.replace(self, held_out=folder, slice=name)
            for name, folder in folders.items()
            if storage.exists(storage.join(folder, CARD))
        ]

    @property
    def model_folders(self) -> list[str]:
        """The folders of the models that have seen none of the test."""
        return [self.held_out, self.published] if self.evidence is Evidence.UNBIASED else [self.held_out]

    def count_users(self) -> int | None:
        """Return how many users the test can evaluate, or None if the run has no such test."""
        pairs = self._read_pairs(ModelFolder(self.held_out))
        return None if pairs is None else len(users_with_both_labels(*pairs))

    def blocks(self) -> Iterator[UserBlock]:
        """Yield the test, block of users by block."""
        folder = ModelFolder(self.held_out)
        pairs = self._read_pairs(folder)
        assert pairs is not None
        (relevant, shown), users, keys = pairs, users_with_both_labels(*pairs), folder.users.keys.to_numpy()
        users = np.sort(users[np.argsort(hash_uniform(keys[users], Salt.SAMPLE))[: self.max_users]])
        for start in range(0, len(users), USERS_PER_BLOCK):
            rows = users[start : start + USERS_PER_BLOCK]
            block = UserBlock(keys[rows], rows, relevant[rows])
            if shown is not None:
                among = shown[rows]
                shown_keys = pair_keys(block.keys[csr.row_indices(among)], among.indices)
                block = dataclasses.replace(block, shown=among, draws=hash_uniform(shown_keys, Salt.TIE))
            elif folder.card.repeats:
                block = dataclasses.replace(block, repeats=_pairs_in(folder.seen, rows, block.relevant))
            yield block

    def _read_pairs(self, held_out: ModelFolder) -> tuple[csr_array, csr_array | None] | None:
        """Return the relevant pairs and any shown ones, or None if the run has no such test."""
        if self.evidence is Evidence.UNBIASED:
            return read_sample_half(self.prepared, Split.TEST)
        if self.evidence is Evidence.CLICKS:
            return held_out.held_out, None
        return None if held_out.held_out_impressions is None else (held_out.held_out, held_out.held_out_impressions)


def users_with_both_labels(relevant: csr_array, shown: csr_array | None) -> np.ndarray:
    """Return the users who have a relevant item and, if they rank only `shown` ones, another that is not relevant.

    Any other user scores the same under every order, and would only pull all models' figures towards 1.
    """
    counts = csr.row_counts(relevant)
    return np.flatnonzero((counts > 0) & (shown is None or counts < csr.row_counts(shown)))


def _pairs_in(log: csr_array, users: np.ndarray, pairs: csr_array) -> csr_array:
    """Return those of the `pairs`, which have a row for each of `users`, that the log has."""
    return csr.filter_pairs(pairs, csr.contains(log, users[csr.row_indices(pairs)], pairs.indices))


@dataclasses.dataclass(frozen=True)
class PairTable:
    """A user's table of user-item pairs: a test set or, with `rank`, another tool's lists.

    Attributes:
        table: The files.
        user: The column of users.
        item: The column of items.
        liked: In a test on randomly shown items, the column of 1 for liked and 0 for not.
        rank: In another tool's lists, the column of ranks.
        clicked: In a test set, which rows are clicks, if not all.
    """

    table: Table
    user: str
    item: str
    liked: str | None = None
    rank: str | None = None
    clicked: ClickFilter | None = None

    @property
    def columns(self) -> list[str]:
        """The names of the columns to read."""
        clicked = self.clicked.column if self.clicked else None
        return [name for name in (self.user, self.item, self.liked, self.rank, clicked) if name]

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Check a batch, and return it in the one form in which a test and other lists are regrouped by user.

        That has the user's key, the `item`'s key, a `rank` that is NaN in a test, and whether the row is `relevant`.
        """
        if self.clicked:
            batch, _ = filter_clicks(batch, self.clicked)
        user_keys, item_keys = values.keys(batch, self.user), values.keys(batch, self.item)
        for name, keys in ((self.user, user_keys), (self.item, item_keys)):
            is_blank = keys.is_null().to_numpy(zero_copy_only=False)
            values.refuse_rows(batch, is_blank, f"{name!r} is blank", "Remove the row.")

        ranks, relevant = np.full(len(batch), np.nan), np.full(len(batch), self.rank is None)
        if self.rank:
            ranks = values.numbers(batch, self.rank)
            values.refuse_rows(batch, np.isnan(ranks), f"{self.rank!r} is blank", "Give every row of a list its rank.")
        if self.liked:
            liked = values.numbers(batch, self.liked)
            values.refuse_rows(batch, np.isnan(liked), f"{self.liked!r} is blank", "Give it 0 or 1, or remove the row.")
            fix = "Turn ratings into 0 and 1, or yes and no, first."
            values.refuse_rows(batch, (liked != 0) & (liked != 1), f"{self.liked!r} is neither 0 nor 1", fix)
            relevant = liked == 1
        return pa.record_batch({KEY: user_keys, "item": item_keys, "rank": ranks, "relevant": relevant})


@dataclasses.dataclass(frozen=True)
class NonClickSurvey(Mergeable):
    """What tells whether the right rows of a test set were taken for clicks.

    Attributes:
        others: Samples of the other columns, if no filter says which rows are clicks.
        label_rows: If one does, how many rows have each of its labels.
    """

    others: ColumnSamples
    label_rows: dict[str, int]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, columns: ClickColumns) -> Self:
        """Survey one batch of the test set."""
        if columns.clicked:
            return cls(ColumnSamples({}, {}), filter_clicks(batch, columns.clicked)[1])
        return cls(ColumnSamples.from_batch(batch, columns.user, columns.others), {})


def given_blocks(
    rows: pa.RecordBatch,
    run: ModelFolder,
    k: int,
    among_shown: bool,
    has_other_lists: bool,
    chosen_on: csr_array | None = None,
) -> Iterator[UserBlock]:
    """Yield one block from the user's own test. It has no users if none of them has a relevant item.

    Args:
        rows: From `PairTable.pack`: all rows of some users, in the test and in any other lists.
        run: Gives the ids, and the pairs that are in the log.
        k: The length to which other lists are cut.
        among_shown: Whether models rank only each user's rows of the test.
        has_other_lists: Whether another tool's lists were given, even if these users have none.
        chosen_on: The pairs of --unbiased on which the model was chosen. A user whose test has one is left out.
    """
    keys, row_user = np.unique(rows[KEY].to_numpy(), return_inverse=True)
    item_keys, rank, is_relevant = (rows[name].to_numpy(zero_copy_only=False) for name in ("item", "rank", "relevant"))
    row_item, n_known = run.items.indices(item_keys).copy(), len(run.items)
    unknown_keys, unknown_index = np.unique(item_keys[row_item < 0], return_inverse=True)
    row_item[row_item < 0] = n_known + unknown_index
    shape, in_test = (len(keys), n_known + len(unknown_keys)), np.isnan(rank)

    relevant = csr.from_pairs(row_user[is_relevant], row_item[is_relevant], shape)
    users, has_relevant, was_used = run.users.indices(keys), csr.row_counts(relevant) > 0, np.zeros(len(keys), bool)
    if chosen_on is not None:
        was_used[row_user[in_test & csr.contains(chosen_on, users[row_user], row_item)]] = True
    evaluated = np.flatnonzero(has_relevant & ~was_used)
    relevant, users = relevant[evaluated], users[evaluated]
    counts = {
        "test_users": len(users),
        "unknown_users": int((users < 0).sum()),
        "test_pairs": relevant.nnz,
        "pairs_with_unknown_items": int((relevant.indices >= n_known).sum()),
    }
    if chosen_on is not None:
        counts["users_who_chose_the_model"] = int((has_relevant & was_used).sum())
    repeats = None
    if run.card.models:
        in_log = _pairs_in(run.seen, users, relevant)
        counts["repeated_pairs" if run.card.repeats else "pairs_in_the_log"] = in_log.nnz
        repeats = in_log if run.card.repeats else None

    shown = csr.from_pairs(row_user[in_test], row_item[in_test], shape)[evaluated] if among_shown else None
    other_lists = None
    if has_other_lists:
        other_lists = _to_lists(row_user[~in_test], row_item[~in_test], rank[~in_test], len(keys), k)[evaluated]
        has_known_item = ((other_lists >= 0) & (other_lists < n_known)).any(axis=1)
        counts["users_without_a_list"] = int((~has_known_item).sum())
        counts["users_with_a_short_list"] = int((has_known_item & (other_lists[:, -1] < 0)).sum())
    cold = None
    if run.card.placement:
        clickers = np.pad(csr.column_counts(run.seen), (0, len(unknown_keys)))
        cold = csr.row_counts(csr.take_rows(run.seen, users)) == 0, clickers == 0
    yield UserBlock(keys[evaluated], users, relevant, shown, other_lists, counts, repeats, cold=cold)


def _to_lists(user: np.ndarray, item: np.ndarray, rank: np.ndarray, n_users: int, k: int) -> np.ndarray:
    """Return rows as lists by [user, rank]. An item that a list repeats counts once, at its best rank."""
    order = np.lexsort((item, rank, user))
    _, first_of_pair = np.unique(user[order] << 32 | item[order], return_index=True)
    order = order[np.sort(first_of_pair)]
    user, item = user[order], item[order]
    position = np.arange(len(user)) - np.searchsorted(user, user)
    lists = np.full((n_users, k), -1, np.int32)
    lists[user[position < k], position[position < k]] = item[position < k]
    return lists
