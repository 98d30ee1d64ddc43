"""The sample of `--unbiased`: items that were shown at random, each with a label for whether the user liked it.

Exposure in it does not depend on popularity, so it can show what no click log can: whether a correction for popularity
finds more of what users like. It is split in two by a hash of the user. The trainer chooses the blend's weights and its
correction on the validation half, and the report measures on the test half, which the choice has not flattered.

Such samples are costly and so are small. The launcher reads this one itself, without a Beam job.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.aggregates import KEY
from liftline.artifacts import click_files
from liftline.artifacts.click_files import sample_half
from liftline.artifacts.click_log import ClickFilter
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.trial import Split
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError, quote_names
from liftline.ingest import values
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.table import Table
from liftline.recs.evaluation import (
    MAX_MISMATCH_SHARE,
    MIN_RANKED_USERS,
    PairTable,
    users_with_both_labels,
)
from liftline.recs.non_clicks import find_clicks
from liftline.recs.recommender import ModelFolder
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.ranking import csr

LIKED = "liked"  # the label column, unless --liked names another


@dataclasses.dataclass(frozen=True)
class UnbiasedSample:
    """The table of `--unbiased`, and how to read its labels.

    Attributes:
        pairs: Its files and columns. `pairs.liked` is the label column, if that holds flags.
        likes: Otherwise, the label column and those of its labels that are likes.
    """

    pairs: PairTable
    likes: ClickFilter | None = None

    def read(self) -> pa.Table:
        """Return all rows, checked, in the form of `PairTable.pack`."""
        columns = [*self.pairs.columns, *([self.likes.column] if self.likes else [])]
        batches = [self._pack(batch) for batch in self.pairs.table.batches(columns) if len(batch)]
        if not batches:
            raise self.pairs.table.no_rows
        return pa.Table.from_batches(batches)

    def _pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = self.pairs.pack(batch)
        if self.likes is None:
            return rows
        name = self.likes.column
        labels = values.convert_column(batch, name, values.to_label, "one label a row")
        values.refuse_rows(batch, labels.to_numpy(zero_copy_only=False) == "", f"{name!r} is blank", "Remove the row.")
        return rows.drop_columns("relevant").append_column("relevant", pa.array(find_clicks(batch, self.likes)[0]))


def describe_sample(table: Table, user: str, item: str, liked: str | None, clicked: str | None) -> UnbiasedSample:
    """Find the sample's columns.

    Args:
        table: The files.
        user: The log's column of users. The sample may call it `user` instead.
        item: Likewise, or `item`.
        liked: The value of --liked. Without it, the labels are in the column `liked`, or else in that of --clicked, or
            else in the only other column.
        clicked: The value of --clicked.
    """
    user, item = table.column(user, "user"), table.column(item, "item")
    others = {normalize_column_name(name): name for name in table.header(user, item)}
    for name in (user, item):
        if not others.pop(normalize_column_name(name), None):
            raise UsageError(f"--unbiased has no column {name!r}. Its columns are {quote_names(table.header())}.")
    log_filter = ClickFilter.parse(clicked) if clicked else None
    log_column = normalize_column_name(log_filter.column) if log_filter else None
    label = liked or others.get(LIKED) or others.get(log_column or "")
    if label is None and len(others) != 1:
        choices = f"name one of {quote_names(others.values())} with --liked" if others else "add it"
        raise UsageError(f"--unbiased needs a column of 1 for liked and 0 for not: {choices}.")
    label = label or next(iter(others.values()))
    if normalize_column_name(label) in map(normalize_column_name, (user, item)):
        raise UsageError("--user, --item and --liked must name different columns.")
    if log_filter and log_filter.labels and normalize_column_name(label) == log_column:
        return UnbiasedSample(PairTable(table, user, item), log_filter)
    fix = ", or name the column of 1 for liked and 0 for not with --liked"
    return UnbiasedSample(PairTable(table.with_types(numbers=[label], fix=fix), user, item, liked=label))


def write_sample(sample: UnbiasedSample, prepared: str) -> dict[str, int]:
    """Check the sample against a prepared log, split it, and write it into that folder. Return the counts for run.json.

    Raises:
        UsageError: If the labels contradict each other or are all alike, if the sample does not belong to the log, or
            if it is too small to choose on.
    """
    folder, rows = ModelFolder(prepared), sample.read()
    user_keys, item_keys, liked = _distinct_pairs(rows)
    user, item = _indices(folder.users, user_keys, "users"), _indices(folder.items, item_keys, "items")
    is_known, in_log = (user >= 0) & (item >= 0), _pairs_in_log(folder, user, item)
    if (in_log & liked).sum() >= MAX_MISMATCH_SHARE * max((is_known & liked).sum(), 1):
        raise UsageError(
            f"The log already has {(in_log & liked).sum():,} of the {liked.sum():,} liked pairs of --unbiased, so the "
            "model would be tested on what it learned. Take the randomly shown rows out of the log."
        )
    # The log would give these pairs' labels away. With repeats, though, lists are meant to hold such pairs.
    left_out = in_log & (not folder.card.repeats)
    kept = is_known & ~left_out
    split = np.where(hash_uniform(user_keys, Salt.SPLIT) < 0.5, Split.VALIDATION, Split.TEST).astype(np.int8)
    arrays = {"user": user[kept], "item": item[kept], "liked": liked[kept], "split": split[kept]}
    _refuse_small_halves(arrays, (folder.card.users, folder.card.items))
    storage.write(storage.join(prepared, click_files.UNBIASED), to_npz(**arrays))
    return {
        "unbiased_read": len(rows),
        "unbiased_repeats": len(rows) - len(liked),
        "unbiased_unknown_user": int((user < 0).sum()),
        "unbiased_unknown_item": int(((user >= 0) & (item < 0)).sum()),
        "unbiased_in_the_log": int(left_out.sum()),
        "unbiased_validation": int((arrays["split"] == Split.VALIDATION).sum()),
        "unbiased_test": int((arrays["split"] == Split.TEST).sum()),
    }


def _distinct_pairs(rows: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the user's key, the item's key and the label of each distinct pair, whatever the order of the rows."""
    users, items, liked = (rows[name].to_numpy() for name in (KEY, "item", "relevant"))
    if liked.all() or not liked.any():
        raise UsageError(
            f"{'Every' if liked.any() else 'No'} row of --unbiased is liked. It needs all the items that were shown at "
            "random, with 1 for those that were liked and 0 for the others."
        )
    _, first, pair = np.unique(pair_keys(users, items), return_index=True, return_inverse=True)
    if len(contradicted := np.unique(pair[liked != liked[first][pair]])):
        raise UsageError(
            f"--unbiased has pairs of a user and an item that are both liked and not liked: {len(contradicted):,}. "
            "Give each pair one label, such as that of its first impression."
        )
    return users[first], items[first], liked[first]


def _indices(known: Vocabulary, keys: np.ndarray, side: str) -> np.ndarray:
    """Return each key's index in the log, or -1. Stop if nearly all are unknown, as when ids are spelled otherwise."""
    indices = known.indices(keys)
    if (unknown := (indices < 0).sum()) >= MAX_MISMATCH_SHARE * len(keys):
        raise UsageError(
            f"{unknown:,} of the {len(keys):,} pairs of --unbiased have {side} that are not in the log. Spell their "
            f"ids as the log does, like {known.ids[0].as_py()!r}."
        )
    return indices


def _pairs_in_log(folder: ModelFolder, user: np.ndarray, item: np.ndarray) -> np.ndarray:
    """Return whether a prepared log has each pair, as a click or as an impression."""
    in_log, shape = np.zeros(len(user), bool), (folder.card.users, folder.card.items)
    for shard in click_files.read_shards(folder.folder):
        in_log |= csr.contains(csr.from_pairs(shard["user"], shard["item"], shape), user, item)
    return in_log


def _refuse_small_halves(arrays: dict[str, np.ndarray], shape: tuple[int, int]) -> None:
    """Stop unless each half has enough users whose labels can tell one ranking from another."""
    sizes = [len(users_with_both_labels(*sample_half(arrays, half, shape))) for half in (Split.VALIDATION, Split.TEST)]
    if min(sizes) < MIN_RANKED_USERS:
        raise UsageError(
            f"--unbiased is too small to choose on. Only {sum(sizes):,} users of the log have both a liked item and "
            f"another in it, and each half of the sample needs {MIN_RANKED_USERS}. Show more users several random "
            "items each, or leave --unbiased out."
        )
