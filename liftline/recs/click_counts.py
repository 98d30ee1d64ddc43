"""Count a click log in one pass, and split its events into training, validation and test.

`transforms.recs.CountClicks` wires these steps together:

1. `KeyedClicks.from_batch` reads a batch's clicks and impressions, and gives each pair a key.
2. `RowSums` sums what needs the rows as they were read.
3. The rows are grouped by key and merged into `liftline.recs.events`, which `PairSums` sums.
4. `ClickCounts.from_sums` joins the two totals.

Two boundaries cut the events into the three splits: by their own times or, in a log without times, by a uniform hash
of the pair. So nothing that happened after a boundary is in a split before it.
"""

import dataclasses
import datetime
import uuid
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.aggregates import KEY, HashSample, Mergeable, commonest_values
from liftline.artifacts.click_log import ClickColumns, ColumnSummary, LeftOut, LogStatistics, describe_left_out
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError
from liftline.ingest import casts, values
from liftline.ingest.features import Feature, Kind
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.recs.events import NON_CLICKS, POSITION, TIME, Events, clicks_among, first_of_pairs
from liftline.recs.ids import IdCounts, IdTypes
from liftline.recs.impressions import ImpressionSums, read_position_bins
from liftline.recs.non_clicks import NonClickSign, advise_labels, choose_other_columns, find_clicks, find_non_clicks
from liftline.recs.weights import WeightSums, weigh_clicks
from liftline.stats.common import disclosure
from liftline.stats.common.hashing import Salt, hash_uniform, pair_keys
from liftline.stats.ranking.interactions import COUNT, ITEM, USER, WEIGHT

SAMPLED_ROWS = 5000  # of the log's other columns
SAMPLED_TIMES = 100_000
TIME_DIGITS = 7  # significant ones in a summary: about a quarter of an hour, of days since 1970
# A pair's key is its user's plus its item's times this. So the user's key need not be spilled: it can be worked back.
ITEM_KEY_MULTIPLIER = np.uint64(0xD1342543DE82EF95)


@dataclasses.dataclass(frozen=True)
class ClickLog:
    """A user's table of clicks, with the types of its columns declared and ready to be read."""

    table: Table
    columns: ClickColumns
    id_types: IdTypes


def describe_click_log(table: Table, columns: ClickColumns, time: str | None = None) -> ClickLog:
    """Look at a table's first rows, and settle as what to read the named `columns`, the `time`, and any others."""
    preview = Preview.from_table(table, list(dict.fromkeys([*columns.required, *filter(None, [time])])))
    if time:
        columns = dataclasses.replace(columns, time=preview.time(time))
    table = table.with_types(times=[columns.time])
    if columns.clicked and not columns.clicked.labels:
        table = table.with_types(numbers=[columns.clicked.column], fix=advise_labels(columns.clicked))
    table = table.with_types(numbers=[columns.weight], fix=", or give labels to --event and --event-weights")
    table = table.with_types(numbers=[columns.position])
    columns = dataclasses.replace(columns, others=choose_other_columns(table, columns))
    return ClickLog(table, columns, (preview.stored_type(columns.user), preview.stored_type(columns.item)))


@dataclasses.dataclass(frozen=True)
class ColumnSamples(Mergeable):
    """A sample of the columns that no model reads, as text, so that no value in them can be malformed.

    Attributes:
        present: The number of values in each column.
        samples: For each column, its `text` and the key of the row's `user`.
    """

    present: dict[str, int]
    samples: dict[str, HashSample]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, user: str, names: Sequence[str]) -> "ColumnSamples":
        """Sample the same rows of those columns among `names` that the batch has."""
        names = [name for name in names if name in batch.schema.names]
        if not names:
            return cls({}, {})
        positions = {"row": np.arange(len(batch))}
        drawn = HashSample.from_columns(positions, values.position_keys(batch), SAMPLED_ROWS).trimmed()
        rows = drawn.table["row"].to_numpy()
        users = casts.to_keys(batch[user].take(rows)).fill_null(0)  # rows without a user may all be one person's
        samples = {}
        for name in names:
            column = batch[name].take(rows)
            if casts.is_convertible(column, casts.to_text):
                samples[name] = drawn.with_columns({"text": casts.to_text(column), "user": users})
        return cls({name: len(batch) - batch[name].null_count for name in names}, samples)

    def non_click_signs(self) -> list[NonClickSign]:
        """Return the columns by which some rows seem not to be clicks, those that leave the most clicks first."""
        signs = (find_non_clicks(name, sample.rows()["text"].combine_chunks()) for name, sample in self.samples.items())
        return sorted(filter(None, signs), key=lambda sign: (sign.share, sign.column))

    def summarise(self, name: str, n_rows: int) -> ColumnSummary:
        """Summarise one column of a log of `n_rows` clicks."""
        count = self.present.get(name, 0)
        if name not in self.samples:
            return ColumnSummary(name, count, n_rows - count, {}, [])
        sample, quantiles = self.samples[name].rows(), {}
        text, users = sample["text"].combine_chunks(), sample["user"].to_numpy()
        if casts.is_convertible(text, casts.to_number):
            quantiles = _describe_distribution(casts.to_number(text).to_numpy(zero_copy_only=False), users)
        return ColumnSummary(name, count, n_rows - count, quantiles, commonest_values(text, users))


@dataclasses.dataclass(frozen=True)
class RowCounts(Mergeable):
    """What became of some rows of a log.

    Attributes:
        read: All of them.
        rejected: Those that were left out for a blank id.
        clicks: The clicks that count.
        not_clicked: The rows that are not clicks, and were not left out for a blank id or time.
        untimed_impressions: Those that were left out for a blank time.
        label_rows: The number with each label of the `ClickFilter`.
        weights: What weighing the clicks found.
    """

    read: int
    rejected: int
    clicks: int
    not_clicked: int
    untimed_impressions: int
    label_rows: dict[str, int]
    weights: WeightSums

    @property
    def left_out(self) -> dict[str, int]:
        """The number of rows for each `LeftOut` reason that occurred."""
        counts = self.weights.left_out | {LeftOut.UNTIMED_IMPRESSION.value: self.untimed_impressions}
        return {reason: rows for reason, rows in sorted(counts.items()) if rows}


@dataclasses.dataclass(frozen=True)
class KeyedClicks:
    """The clicks and the impressions of one batch.

    Attributes:
        rows: The batch, as it was read.
        is_click: Which of its rows are clicks that count, if they have both ids.
        events: An event for each row that counts, with the pair's `KEY` in the place of its user's.
        counts: What became of the rows.
    """

    rows: pa.RecordBatch
    is_click: np.ndarray
    events: pa.RecordBatch
    counts: RowCounts

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, columns: ClickColumns) -> "KeyedClicks":
        """Read and key a batch's rows. A click with both ids and a blank time stops the run."""
        users, items = values.keys(batch, columns.user), values.keys(batch, columns.item)
        has_ids = pc.and_(users.is_valid(), items.is_valid()).to_numpy(zero_copy_only=False)
        marked, label_rows = find_clicks(batch, columns.clicked) if columns.clicked else (np.ones_like(has_ids), {})
        is_click, is_non_click = has_ids & marked, has_ids & ~marked

        item_keys = items.fill_null(0).to_numpy()
        events = {ITEM: item_keys, KEY: users.fill_null(0).to_numpy() + ITEM_KEY_MULTIPLIER * item_keys}
        weight_sums, n_untimed = WeightSums(), 0
        if columns.weight or columns.event:
            events[WEIGHT], weight_sums = weigh_clicks(batch, is_click, columns)
            is_click = events[WEIGHT] > 0
        if columns.time:
            events[TIME] = required_times(batch, columns.time, is_click, "Fill it in, or leave out --time.")
            if columns.impressions:  # the column may be the time of the click, which the others lack
                is_untimed = is_non_click & ~np.isfinite(events[TIME])
                is_non_click, n_untimed = is_non_click & ~is_untimed, int(is_untimed.sum())
        is_kept = is_click | is_non_click if columns.impressions else is_click
        if columns.repeats or columns.impressions:
            events[COUNT] = is_click.astype(np.int32)
        if columns.impressions:
            events[NON_CLICKS] = is_non_click.astype(np.int32)
            if columns.position:
                events[POSITION] = read_position_bins(batch, columns.position, is_kept)

        n_rejected, n_clicks, n_non_clicks = (
            int(np.count_nonzero(rows)) for rows in (~has_ids, is_click, is_non_click)
        )
        counts = RowCounts(len(batch), n_rejected, n_clicks, n_non_clicks, n_untimed, label_rows, weight_sums)
        return cls(batch, is_click | (marked & ~has_ids), _filter(pa.record_batch(events), is_kept), counts)


def _filter(batch: pa.RecordBatch, keep: np.ndarray) -> pa.RecordBatch:
    return batch if keep.all() else batch.filter(keep)


@dataclasses.dataclass(frozen=True)
class RowSums(Mergeable):
    """Sums over a log's rows, repeats included. `others` is a sample of the `sampled_rows`, which are the clicks."""

    counts: RowCounts
    ids: IdCounts
    sampled_rows: int
    others: ColumnSamples

    @classmethod
    def from_clicks(cls, keyed: KeyedClicks, columns: ClickColumns, id_types: IdTypes) -> "RowSums":
        """Sum one batch."""
        clicks = _filter(keyed.rows, keyed.is_click)
        ids = IdCounts.from_columns(keyed.rows if columns.impressions else clicks, columns.user, columns.item, id_types)
        return cls(keyed.counts, ids, len(clicks), ColumnSamples.from_batch(clicks, columns.user, columns.others))


@dataclasses.dataclass(frozen=True)
class PairSums(Mergeable):
    """Sums over the events of a log's distinct pairs.

    Attributes:
        clicked: The users and items of the pairs that were clicked.
        shown: In a log of impressions, those of all events.
        impressions: In a log of impressions, their sums.
        times: A sample of the times that set the boundaries of the splits.
        files: Those that keep the events.
    """

    clicked: IdCounts
    shown: IdCounts | None
    impressions: ImpressionSums | None
    times: HashSample | None
    files: list[str]

    @classmethod
    def from_events(cls, batch: pa.RecordBatch, repeats: bool, folder: str | None) -> "PairSums":
        """Sum the events of one range of pairs, and keep them as a file in `folder`, if one is given."""
        events = {name: batch[name].to_numpy() for name in batch.schema.names}
        events[USER] = events[KEY] - ITEM_KEY_MULTIPLIER * events[ITEM]
        files, times, shown, impressions = [], None, None, None
        if folder:
            files.append(storage.join(folder, f"pairs-{events[KEY][0]:020}-{uuid.uuid4().hex}.npz"))
            storage.write(files[0], to_npz(**{name: column for name, column in events.items() if name != KEY}))
        clicks = clicks_among(events)
        first_clicks = first_of_pairs(clicks)
        if TIME in events:
            timed = clicks if repeats else first_clicks
            keys = pair_keys(timed[KEY], timed[TIME].view(np.uint64)) if repeats else timed[KEY]
            times = HashSample.from_columns({TIME: timed[TIME], USER: timed[USER]}, keys, SAMPLED_TIMES).trimmed()
        if NON_CLICKS in events:
            shown, impressions = IdCounts.from_keys(events[USER], events[ITEM]), ImpressionSums.from_events(events)
        return cls(IdCounts.from_keys(first_clicks[USER], first_clicks[ITEM]), shown, impressions, times, files)


@dataclasses.dataclass(frozen=True)
class ClickCounts:
    """What one pass over a click log finds.

    Attributes:
        statistics: The content of log.json.
        users: The users with a click or an impression.
        items: The items with a click or an impression.
        clickers: The number of distinct users who clicked each of `items`.
        click_times: A sample of the times of the pairs' first clicks, or with `ClickColumns.repeats` of all clicks.
            It is empty if the log has no times.
        pair_files: If the pairs were kept: .npz files of their `liftline.recs.events`.
        non_clicks: Signs that some rows that were counted are not clicks.
        rows: What became of the rows.
        attribute_rows: The counts of any attributes. With those, `users` and `items` have their ids too.
    """

    statistics: LogStatistics
    users: Vocabulary
    items: Vocabulary
    clickers: np.ndarray
    click_times: np.ndarray
    pair_files: list[str]
    non_clicks: list[NonClickSign]
    rows: RowCounts
    attribute_rows: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_sums(cls, rows: RowSums | None, pairs: PairSums | None, columns: ClickColumns) -> "ClickCounts":
        """Join the totals of a whole log. One without any click stops the run."""
        if rows is None or pairs is None or (clicked := (rows.ids + pairs.clicked).finish()) is None:
            _refuse_log_without_clicks(rows.counts if rows else None, columns)
        known = (pairs.shown and (rows.ids + pairs.shown).finish()) or clicked
        clickers = clicked.per_item
        if known is not clicked:
            clickers = np.zeros(len(known.items), clickers.dtype)
            clickers[known.items.indices(clicked.items.keys)] = clicked.per_item

        click_times, time_range, days = np.empty(0), None, None
        if pairs.times and columns.time:
            sample = pairs.times.rows()
            click_times = sample[TIME].to_numpy()
            if span := disclosure.safe_range(click_times, sample[USER].to_numpy(), TIME_DIGITS):
                time_range = format_rounded_time(span[0], columns.time), format_rounded_time(span[1], columns.time)
                if columns.time.kind is Kind.TIME:
                    first, last = map(datetime.datetime.fromisoformat, time_range)
                    days = (last - first).days + 1

        counts, exposure, n_impressions = rows.counts, None, 0
        if pairs.impressions and (exposure := columns.exposure or pairs.impressions.to_exposure(columns.position)):
            n_impressions = counts.not_clicked + (0 if exposure.separate_clicks else counts.clicks)
        non_clicks = [] if columns.clicked else rows.others.non_click_signs()
        n_pairs, n_users, n_items = int(clickers.sum()), len(clicked.users), len(clicked.items)
        statistics = LogStatistics(
            rows=counts.read,
            rejected=counts.rejected,
            pairs=n_pairs,
            repeats=counts.clicks - n_pairs,
            users=n_users,
            items=n_items,
            sparsity=1 - n_pairs / n_users / n_items,
            clicks_per_user=_describe_distribution(clicked.per_user, np.arange(n_users)),
            clicks_per_item=_describe_distribution(clicked.per_item, np.arange(n_items)),
            time_range=time_range,
            columns=[rows.others.summarise(name, rows.sampled_rows) for name in columns.others],
            not_clicked=counts.not_clicked,
            accepted_columns=tuple(sign.column for sign in non_clicks),
            days=days,
            left_out=counts.left_out,
            exposure=exposure,
            impressions=n_impressions,
            blank_positions=pairs.impressions.blank_positions if pairs.impressions else 0,
            users_without_clicks=len(known.users) - n_users,
            items_without_clicks=len(known.items) - n_items,
        )
        return cls(statistics, known.users, known.items, clickers, click_times, sorted(pairs.files), non_clicks, counts)


def _refuse_log_without_clicks(counts: RowCounts | None, columns: ClickColumns) -> NoReturn:
    if counts and any(counts.weights.left_out.values()):
        counts.weights.refuse_lost_clicks(columns, n_clicks=0)
        raise UsageError(f"No click is left. {describe_left_out(counts.left_out)} Check the weights.")
    if counts and columns.clicked and counts.read > counts.rejected:
        raise UsageError(f"By --clicked, no row is a click. Check the values of {columns.clicked.column!r}.")
    raise UsageError(f"No row has both a {columns.user!r} and a {columns.item!r}.")


def _describe_distribution(numbers: np.ndarray, units: np.ndarray) -> dict[str, float]:
    """Return the quantiles and the mean of the finite numbers, as far as the privacy rule lets a summary show them."""
    summary = disclosure.safe_quantiles(numbers, units)
    if disclosure.may_show_moments(numbers, units):
        summary["mean"] = disclosure.safe_mean(float(numbers[np.isfinite(numbers)].mean()))
    return summary


def required_times(batch: pa.RecordBatch, time: Feature, needed: np.ndarray, fix: str) -> np.ndarray:
    """Return a log's times, as days since 1970 if they are dates. A blank in a `needed` row stops the run."""
    times = values.times(batch, time)
    values.refuse_rows(batch, needed & ~np.isfinite(times), f"The time {time.name!r} is blank", fix)
    return times


def format_time(value: float, time: Feature) -> str:
    """Return a value of the column `time` as text, to the second if it is a date."""
    if time.kind is Kind.TIME:
        return str(np.datetime64(round(value * 86_400), "s")).replace("T", " ")
    return f"{value:.15g}"


def format_rounded_time(value: float, time: Feature) -> str:
    """Return it too coarsely to give away one person's click: a date to the hour, and a number rounded."""
    if time.kind is Kind.TIME:
        return format_time(np.floor(value * 24 + 1e-6) / 24, time)
    return format_time(disclosure.round_significant(value, TIME_DIGITS), time)


TRAIN_SHARE, VALIDATION_SHARE = 0.8, 0.1
BEFORE_TEST_SHARE = TRAIN_SHARE + VALIDATION_SHARE


@dataclasses.dataclass(frozen=True)
class SplitBoundaries:
    """The times, or the hashes of pairs, at which the validation and the test clicks begin."""

    validation: float
    test: float
    by_time: bool

    @classmethod
    def choose(cls, click_times: np.ndarray, time: Feature | None, split_at: float | None) -> "SplitBoundaries":
        """Choose the boundaries, by time if the log has times.

        Args:
            click_times: As in `ClickCounts`.
            time: The log's column of times, if it has one.
            split_at: When the test begins, if the user said so.
        """
        if time is None:
            return cls(TRAIN_SHARE, BEFORE_TEST_SHARE, by_time=False)
        if split_at is not None and not click_times.min() < split_at <= click_times.max():
            given, median = format_time(split_at, time), format_rounded_time(float(np.median(click_times)), time)
            raise UsageError(f"--split-at {given} leaves one side empty. Half of the new clicks come before {median}.")
        test = _nearest_boundary(click_times, BEFORE_TEST_SHARE) if split_at is None else split_at
        if test is None:
            raise UsageError(f"Every click has the same {time.name!r}, so it cannot split the log. Leave out --time.")
        validation = _nearest_boundary(click_times[click_times < test], TRAIN_SHARE / BEFORE_TEST_SHARE)
        return cls(test if validation is None else validation, test, by_time=True)

    def assign(self, events: Events) -> np.ndarray:
        """Return the `Split` of each event."""
        place = events[TIME] if self.by_time else hash_uniform(pair_keys(events[USER], events[ITEM]), Salt.SPLIT)
        return np.asarray((place >= self.validation).astype(np.int8) + (place >= self.test))


def _nearest_boundary(times: np.ndarray, share: float) -> float | None:
    """Return the time before which the share of `times` is nearest to `share`, or None if all times are equal.

    Some times are left on either side, also where many are tied.
    """
    distinct, n_before = np.unique(np.sort(times), return_index=True)
    if len(distinct) < 2:
        return None
    return float(distinct[1:][np.abs(n_before[1:] - share * len(times)).argmin()])
