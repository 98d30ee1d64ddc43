"""One pass over a click log: its distinct pairs, its ids, and its statistics."""

import dataclasses
import uuid
from collections.abc import Iterable

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import disclosure, storage
from liftline.errors import UsageError
from liftline.schemas.click_files import packed
from liftline.schemas.click_log import ClickColumns, LogStatistics
from liftline.schemas.features import Feature, Kind
from liftline.stats.sorting import run_starts
from liftline.transforms.columns import values
from liftline.transforms.parallel import Bulk, MapBatches
from liftline.transforms.recs.ids import COUNT, Distinct, Vocabulary
from liftline.transforms.recs.non_clicks import NonClicks, clicked_rows
from liftline.transforms.recs.other_columns import OtherColumns, spread
from liftline.transforms.sample import Sample
from liftline.transforms.spill import KEY, Regroup
from liftline.transforms.sums import Summarise, Summary

USER, ITEM, TIME = "user", "item", "time"
SAMPLED_TIMES = 100_000
TIME_DIGITS = 7  # a quarter of an hour, of days or of seconds since 1970
# A pair's key is its user's plus its item's times this. So the user's need not be spilled: it can be worked back.
STRIDE = np.uint64(0xD1342543DE82EF95)


@dataclasses.dataclass(frozen=True)
class CountedClicks:
    statistics: LogStatistics
    users: Vocabulary
    items: Vocabulary
    clickers: np.ndarray  # of each item
    first_times: np.ndarray  # of a sample of the pairs
    pair_files: list[str]  # with `keeps_pairs`: .npz files of each pair's `user` and `item` keys and first `time`
    non_clicks: list[NonClicks]  # signs that rows which were counted are not clicks
    label_rows: dict[str, int]  # for each label of `ClickColumns.clicked`


class CountClicks(beam.PTransform):
    """From record batches to one `CountedClicks`.

    Pairs are regrouped by a hash of both ids, so neither a blockbuster nor a bot makes a hot key. They spill
    to the folder `work`, in more partitions the larger `input_bytes` is. Ids come out as `id_types`.
    """

    def __init__(
        self,
        columns: ClickColumns,
        work: str,
        input_bytes: int = 0,
        id_types: tuple[pa.DataType, pa.DataType] = (pa.string(), pa.string()),
        keeps_pairs: bool = False,
    ) -> None:
        super().__init__()
        self._keeps_pairs = keeps_pairs
        self._columns, self._work, self._input_bytes, self._id_types = columns, work, input_bytes, id_types

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        keyed = batches | "Keys" >> MapBatches(_keyed, self._columns)
        of_rows = keyed | Summarise(_Rows.of, self._columns, self._id_types)
        of_pairs = (
            keyed
            | beam.Values().with_output_types(Bulk())
            | Regroup(self._work, self._input_bytes, _first_clicks)
            | Summarise(_Pairs.of, self._work if self._keeps_pairs else None)
        )
        return of_rows | "Conclude" >> beam.Map(_conclude, beam.pvalue.AsSingleton(of_pairs), self._columns)


def times(batch: pa.RecordBatch, time: Feature) -> np.ndarray:
    if time.kind is Kind.TIME:
        found = values.converted(batch, time.name, values.to_days, "dates such as 2026-12-31 23:59:00")
    else:
        found = values.converted(batch, time.name, values.to_number, "numbers, like the log's first times")
    return found.to_numpy(zero_copy_only=False).astype(np.float64)


def spelled_time(value: float, time: Feature) -> str:
    if time.kind is Kind.TIME:
        return str(np.datetime64(round(value * 86_400), "s")).replace("T", " ")
    return f"{value:.15g}"


def rough_time(value: float, time: Feature) -> str:
    """A time as a summary may show it: a date to the hour, and a number rounded."""
    rough = np.floor(value * 24 + 1e-6) / 24 if time.kind is Kind.TIME else disclosure.rounded(value, TIME_DIGITS)
    return spelled_time(rough, time)


@dataclasses.dataclass(frozen=True)
class _Filtered:
    clicks: pa.RecordBatch
    not_clicked: int
    label_rows: dict[str, int]


def _keyed(read: pa.RecordBatch, columns: ClickColumns) -> tuple[_Filtered, pa.RecordBatch]:
    """The rows that are clicks, and the keys of those that have both ids."""
    batch, label_rows = clicked_rows(read, columns.clicked) if columns.clicked else (read, {})
    pairs = pa.record_batch({USER: values.keys(batch, columns.user), ITEM: values.keys(batch, columns.item)})
    if columns.time:
        when = times(batch, columns.time)
        has_ids = pc.and_(*map(pc.is_valid, pairs.columns)).to_numpy(zero_copy_only=False)
        problem = f"The time {columns.time.name!r} is blank"
        values.refuse(batch, has_ids & ~np.isfinite(when), problem, "Fill it in, or leave out --time.")
        pairs = pairs.append_column(TIME, pa.array(when))
    pairs = pairs.drop_null() if pairs[USER].null_count or pairs[ITEM].null_count else pairs
    keys = pairs[USER].to_numpy() + STRIDE * pairs[ITEM].to_numpy()
    filtered = _Filtered(batch, len(read) - len(batch), label_rows)
    return filtered, pairs.drop_columns(USER).append_column(KEY, pa.array(keys))


def _first_clicks(pairs: pa.RecordBatch) -> pa.RecordBatch:
    starts = run_starts(pairs[KEY].to_numpy())
    if len(starts) == len(pairs):
        return pairs
    first = pairs.take(starts)
    if TIME not in pairs.schema.names:
        return first
    earliest = np.minimum.reduceat(pairs[TIME].to_numpy(), starts)
    return first.set_column(first.schema.get_field_index(TIME), TIME, pa.array(earliest))


@dataclasses.dataclass(frozen=True)
class _Rows(Summary):
    rows: int  # that are clicks
    clicks: int  # that have both ids
    not_clicked: int
    label_rows: dict[str, int]
    users: Distinct
    items: Distinct
    others: OtherColumns

    @classmethod
    def of(
        cls, keyed: tuple[_Filtered, pa.RecordBatch], columns: ClickColumns, id_types: Iterable[pa.DataType]
    ) -> "_Rows":
        filtered, pairs = keyed
        batch = filtered.clicks
        users, items = map(Distinct.spellings, (batch, batch), (columns.user, columns.item), id_types)
        others = OtherColumns.of(batch, columns.user, columns.others)
        return cls(len(batch), len(pairs), filtered.not_clicked, filtered.label_rows, users, items, others)


@dataclasses.dataclass(frozen=True)
class _Pairs(Summary):
    by_user: Distinct
    by_item: Distinct
    times: Sample | None
    files: list[str]

    @classmethod
    def of(cls, pairs: pa.RecordBatch, kept_in: str | None) -> "_Pairs":
        arrays = {name: pairs[name].to_numpy() for name in pairs.schema.names}
        keys = arrays.pop(KEY)
        arrays[USER] = keys - STRIDE * arrays[ITEM]
        paths = [storage.join(kept_in, f"pairs-{keys[0]:020}-{uuid.uuid4().hex}.npz")] if kept_in else []
        for path in paths:
            storage.write(path, packed(**arrays))
        sample = None
        if TIME in arrays:
            sample = Sample.of({name: arrays[name] for name in (TIME, USER)}, keys, SAMPLED_TIMES).trimmed()
        return cls(Distinct.counts(arrays[USER]), Distinct.counts(arrays[ITEM]), sample, paths)


def _conclude(rows: _Rows | None, pairs: _Pairs | None, columns: ClickColumns) -> CountedClicks:
    if columns.clicked and rows and not rows.rows:
        raise UsageError(f"By --clicked, no row is a click. Check the values of {columns.clicked.column!r}.")
    if rows is None or pairs is None:
        raise UsageError(f"No row has both a {columns.user!r} and a {columns.item!r}.")
    (users, per_user), (items, per_item) = _clicked(rows.users, pairs.by_user), _clicked(rows.items, pairs.by_item)
    distinct, first_times, time_range = int(per_item.sum()), np.empty(0), None
    if pairs.times and columns.time:
        first_times, clickers = (each.to_numpy() for each in pairs.times.rows().select([TIME, USER]).columns)
        if span := disclosure.span(first_times, clickers, TIME_DIGITS):
            time_range = rough_time(span[0], columns.time), rough_time(span[1], columns.time)
    non_clicks = [] if columns.clicked else rows.others.non_clicks()
    statistics = LogStatistics(
        rows=rows.rows + rows.not_clicked,
        rejected=rows.rows - rows.clicks,
        pairs=distinct,
        repeats=rows.clicks - distinct,
        users=len(users),
        items=len(items),
        sparsity=1 - distinct / len(users) / len(items),
        clicks_per_user=spread(per_user, np.arange(len(users))),
        clicks_per_item=spread(per_item, np.arange(len(items))),
        time_range=time_range,
        columns=rows.others.summaries(columns.others, rows.rows),
        not_clicked=rows.not_clicked,
        accepted_columns=tuple(each.column for each in non_clicks),
    )
    files = sorted(pairs.files)
    return CountedClicks(statistics, users, items, per_item, first_times, files, non_clicks, rows.label_rows)


def _clicked(ids: Distinct, counts: Distinct) -> tuple[Vocabulary, np.ndarray]:
    """An id that stands only beside blanks has no click, and no number."""
    counted = counts.rows()
    return Vocabulary.of(counted, ids), counted[COUNT].to_numpy()
