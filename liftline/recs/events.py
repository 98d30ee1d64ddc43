"""A log's events: the form that its rows take between the user's files and the rows of `Interactions`.

A row cannot be merged into its pair until the whole log has been read, because its split depends on the log's times,
and its exposure on the log's position bias. So an event stands for the rows of one pair that share their time and
position. Events are sorted by pair and then by time, and have those of these columns that the log calls for:

    user, item     their keys
    time           with --time
    position       the bin of the position, or -1 for a blank, with --position
    count          the rows that are clicks, with --repeats or impressions
    non_clicks     the rows that were only shown, with impressions
    weight         the sum of the clicks' weights, with --weight or --event

So a plain click log's events are its distinct pairs.
"""

import numpy as np
import pyarrow as pa

from liftline.aggregates import KEY
from liftline.artifacts.click_log import Exposure
from liftline.stats.common.hashing import run_starts
from liftline.stats.ranking.interactions import (
    COUNT,
    FIRST,
    IMPRESSIONS,
    ITEM,
    LAST,
    USER,
    WEIGHT,
    Rows,
    merge_runs,
    select,
)

TIME, POSITION, NON_CLICKS, SPLIT = "time", "position", "non_clicks", "split"
SUMMED = (COUNT, NON_CLICKS, WEIGHT)

Events = dict[str, np.ndarray]


def merge_events(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Merge the rows that share their pair's `KEY`, by which they must be sorted, their time and their position."""
    keys = rows[KEY].to_numpy()
    starts = run_starts(keys)
    if len(starts) == len(rows):
        return rows
    if details := [name for name in (POSITION, TIME) if name in rows.schema.names]:
        order, lengths = np.arange(len(rows)), np.diff(starts, append=len(rows))
        repeated = np.flatnonzero(np.repeat(lengths > 1, lengths))
        order[repeated] = repeated[np.lexsort([rows[name].to_numpy()[repeated] for name in (*details, KEY)])]
        rows = rows.take(order)
        starts = starts_of_runs(keys, *(rows[name].to_numpy() for name in details))
    merged = {}
    for name in rows.schema.names:
        column = rows[name].to_numpy()
        merged[name] = np.add.reduceat(column, starts, dtype=column.dtype) if name in SUMMED else column[starts]
    return pa.record_batch(merged)


def starts_of_runs(*columns: np.ndarray) -> np.ndarray:
    """Return the index of each row that differs from the one before in any of the columns."""
    is_start = np.zeros(len(columns[0]), bool)
    for column in columns:
        is_start[run_starts(column)] = True
    return np.flatnonzero(is_start)


def clicks_among(events: Events) -> Events:
    """Return the events that have a click."""
    return select(events, events[COUNT] > 0) if NON_CLICKS in events else events


def first_of_pairs(events: Events) -> Events:
    """Return each pair's first event."""
    if TIME not in events and POSITION not in events:
        return events
    return select(events, starts_of_runs(events[USER], events[ITEM]))


def to_interactions(events: Events, exposure: Exposure | None, repeats: bool) -> Rows:
    """Merge events into a row of `Interactions` for each pair, and for each `SPLIT` if they have that column.

    Args:
        events: At least those of one pair.
        exposure: How to count the impressions, if the log has any.
        repeats: Whether to count the clicks even without impressions.
    """
    if exposure is None:
        events = clicks_among(events)
    rows = {name: events[name] for name in (USER, ITEM, SPLIT) if name in events}
    if len(rows) == len(events):
        return rows
    starts = starts_of_runs(*rows.values())
    if exposure or repeats:
        rows[COUNT] = events[COUNT]
    if WEIGHT in events:
        rows[WEIGHT] = events[WEIGHT]
    if TIME in events:
        rows[FIRST] = rows[LAST] = np.where(events[COUNT] > 0, events[TIME], np.nan) if exposure else events[TIME]
    rows = merge_runs(rows, starts)
    if exposure:
        rows[IMPRESSIONS] = _count_impressions(events, starts, exposure)
    types = {COUNT: np.int32, WEIGHT: np.float32, IMPRESSIONS: np.float32}
    return {name: column.astype(types.get(name, column.dtype), copy=False) for name, column in rows.items()}


def _count_impressions(events: Events, starts: np.ndarray, exposure: Exposure) -> np.ndarray:
    """Return the impressions in each run of events, each counted by the examination of its position."""
    examination = exposure.position_bias.by_bin()[events[POSITION]] if exposure.position_bias else 1.0
    unclicked, clicked = (np.add.reduceat(events[name] * examination, starts) for name in (NON_CLICKS, COUNT))
    # A click whose own impression is missing, or lies in the split before, was still shown.
    return np.asarray(np.maximum(unclicked, clicked) if exposure.separate_clicks else unclicked + clicked)
