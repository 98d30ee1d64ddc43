"""One pass over a click log: its distinct pairs, its ids, and its statistics."""

import dataclasses
import uuid
from collections.abc import Iterable

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import storage
from liftline.errors import UsageError
from liftline.schemas.click_files import packed
from liftline.schemas.click_log import ClickColumns, LogStatistics
from liftline.schemas.features import Feature, Kind
from liftline.stats.moments import Moments
from liftline.stats.sorting import run_starts
from liftline.transforms.columns import values
from liftline.transforms.parallel import Bulk, MapBatches
from liftline.transforms.recs.ids import COUNT, Distinct, Vocabulary
from liftline.transforms.recs.other_columns import OtherColumns, spread
from liftline.transforms.sample import Sample
from liftline.transforms.spill import KEY, Regroup
from liftline.transforms.sums import Summarise, Summary

USER, ITEM, TIME = "user", "item", "time"
SAMPLED_TIMES = 100_000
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


def _keyed(batch: pa.RecordBatch, columns: ClickColumns) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """The batch, and the keys of its rows that have both ids."""
    pairs = pa.record_batch({USER: values.keys(batch, columns.user), ITEM: values.keys(batch, columns.item)})
    if columns.time:
        when = times(batch, columns.time)
        has_ids = pc.and_(*map(pc.is_valid, pairs.columns)).to_numpy(zero_copy_only=False)
        problem = f"The time {columns.time.name!r} is blank"
        values.refuse(batch, has_ids & ~np.isfinite(when), problem, "Fill it in, or leave out --time.")
        pairs = pairs.append_column(TIME, pa.array(when))
    pairs = pairs.drop_null() if pairs[USER].null_count or pairs[ITEM].null_count else pairs
    keys = pairs[USER].to_numpy() + STRIDE * pairs[ITEM].to_numpy()
    return batch, pairs.drop_columns(USER).append_column(KEY, pa.array(keys))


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
    rows: int
    clicks: int
    users: Distinct
    items: Distinct
    times: Moments
    others: OtherColumns

    @classmethod
    def of(
        cls, keyed: tuple[pa.RecordBatch, pa.RecordBatch], columns: ClickColumns, id_types: Iterable[pa.DataType]
    ) -> "_Rows":
        batch, pairs = keyed
        users, items = map(Distinct.spellings, (batch, batch), (columns.user, columns.item), id_types)
        when = Moments.of(pairs[TIME].to_numpy()) if columns.time else Moments()
        return cls(len(batch), len(pairs), users, items, when, OtherColumns.of(batch, columns.user, columns.others))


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
        sample = Sample.of({TIME: arrays[TIME]}, keys, SAMPLED_TIMES).trimmed() if TIME in arrays else None
        return cls(Distinct.counts(arrays[USER]), Distinct.counts(arrays[ITEM]), sample, paths)


def _conclude(rows: _Rows | None, pairs: _Pairs | None, columns: ClickColumns) -> CountedClicks:
    if rows is None or pairs is None:
        raise UsageError(f"No row has both a {columns.user!r} and a {columns.item!r}.")
    (users, per_user), (items, per_item) = _clicked(rows.users, pairs.by_user), _clicked(rows.items, pairs.by_item)
    distinct, time = int(per_item.sum()), columns.time
    statistics = LogStatistics(
        rows=rows.rows,
        rejected=rows.rows - rows.clicks,
        pairs=distinct,
        repeats=rows.clicks - distinct,
        users=len(users),
        items=len(items),
        sparsity=1 - distinct / len(users) / len(items),
        clicks_per_user=spread(per_user, np.arange(len(users))),
        clicks_per_item=spread(per_item, np.arange(len(items))),
        time_range=(spelled_time(rows.times.low, time), spelled_time(rows.times.high, time)) if time else None,
        columns=rows.others.summaries(columns.others, rows.rows),
    )
    first_times = pairs.times.rows()[TIME].to_numpy() if pairs.times else np.empty(0)
    return CountedClicks(statistics, users, items, per_item, first_times, sorted(pairs.files))


def _clicked(ids: Distinct, counts: Distinct) -> tuple[Vocabulary, np.ndarray]:
    """An id that stands only beside blanks has no click, and no number."""
    counted = counts.rows()
    return Vocabulary.of(counted, ids), counted[COUNT].to_numpy()
