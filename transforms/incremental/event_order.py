"""Look for purchases that led to showings, in logs whose times the user did not name.

Without times, such a purchase counts as the showing's outcome. It shows in the order of events: shown pairs were
bought beforehand more often than pairs of the same users and moments with the items shuffled.
"""

import numpy as np
import pyarrow as pa

from liftline.schemas.features import Feature, Kind
from liftline.schemas.showing_files import ShowingColumns
from liftline.stats.hashing import pair_keys
from liftline.stats.intervals import BUCKETS, Estimate, buckets, replicates
from liftline.transforms.columns import values
from liftline.transforms.recs.count_clicks import times
from liftline.transforms.sample import Sample

SAMPLED_EVENTS = 500_000
SHUFFLES = 4


def sampled_events(batch: pa.RecordBatch, columns: ShowingColumns, time: Feature, is_shown: bool) -> Sample:
    """Sample whole users' events. A row whose time cannot be read tells nothing of order, and is passed over."""
    convert = values.to_days if time.kind is Kind.TIME else values.to_number
    batch = batch.filter(~values.unreadable(batch[time.name], convert))
    ids = {"user": values.keys(batch, columns.user), "item": values.keys(batch, columns.item)}
    rows = pa.record_batch(ids | {"time": pa.array(times(batch, time), from_pandas=True)}).drop_null()
    kept = {name: rows[name] for name in rows.schema.names} | {"is_shown": np.full(len(rows), is_shown)}
    return Sample.of(kept, rows["user"].to_numpy(), SAMPLED_EVENTS)


def earlier_purchases(sample: Sample) -> Estimate:
    """Estimate the log of how many times as often shown pairs were bought beforehand as shuffled ones."""
    events = sample.rows().sort_by("time")
    user, item, time, is_shown = (events[name].to_numpy() for name in ("user", "item", "time", "is_shown"))
    pair = pair_keys(user, item)
    shown = np.flatnonzero(is_shown)[np.unique(pair[is_shown], return_index=True)[1]]
    bought, first = np.unique(pair[~is_shown], return_index=True)
    bought, bought_at = np.append(bought, np.uint64(2**64 - 1)), np.append(time[~is_shown][first], np.inf)
    bucket = buckets(user[shown])

    def bought_before(items: np.ndarray) -> np.ndarray:
        wanted = pair_keys(user[shown], items)
        place = np.searchsorted(bought, wanted)
        return np.bincount(bucket, (bought[place] == wanted) & (bought_at[place] < time[shown]), BUCKETS)

    rng = np.random.default_rng(0)
    expected = np.mean([bought_before(rng.permutation(item[shown])) for _ in range(SHUFFLES)], axis=0)
    counts = replicates(np.c_[expected, bought_before(item[shown])], np.bincount(bucket, minlength=BUCKETS) > 0)
    return Estimate.of(np.diff(np.log(counts + 1))[:, 0])
