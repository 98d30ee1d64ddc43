"""The strength of a click: its --weight, times the weight that --event-weights gives to its --event.

A click counts only if its strength is above 0. The others are left out, and counted by their `LeftOut` reason.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline.aggregates import Mergeable
from liftline.artifacts.click_log import ClickColumns, LeftOut
from liftline.errors import MAX_QUOTED_NAMES, UsageError, quote_names, suggestion
from liftline.ingest import casts, values
from liftline.ingest.formats.names import normalize_name
from liftline.recs.non_clicks import match_labels

MAX_WEIGHT = 1e15  # and its inverse is the least, so that sums and products stay within float32
MAX_BLANK_SHARE = 0.5  # of the clicks


def parse_event_weights(entries: Sequence[str]) -> dict[str, float]:
    """Parse the value of --event-weights, whose entries are `LABEL=X`."""
    weights: dict[str, float] = {}
    for entry in entries:
        label, _, number = (part.strip() for part in entry.rpartition("="))
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not (label and 0 <= weight <= MAX_WEIGHT):
            raise UsageError(
                f"--event-weights cannot take {entry!r}. Give each label a number of 0 or more, as in view=0.5,buy=5."
            )
        if normalize_name(label) in map(normalize_name, weights):
            raise UsageError(f"--event-weights names {label!r} twice. Give it one weight.")
        weights[label] = weight
    if weights and not any(weights.values()):
        raise UsageError("--event-weights leaves out every event. Give one a weight above 0.")
    return weights


@dataclasses.dataclass(frozen=True)
class WeightSums(Mergeable):
    """What weighing some clicks found.

    Attributes:
        left_out: The number of clicks that do not count, by their `LeftOut` reason.
        event_clicks: The number that do count, for each label of --event-weights.
        unnamed_events: The number of clicks with each other label, for the commonest of each batch.
    """

    left_out: dict[str, int] = dataclasses.field(default_factory=dict)
    event_clicks: dict[str, int] = dataclasses.field(default_factory=dict)
    unnamed_events: dict[str, int] = dataclasses.field(default_factory=dict)

    def refuse_lost_clicks(self, columns: ClickColumns, n_clicks: int) -> None:
        """Stop if the options seem not to fit a whole log, of which `n_clicks` count."""
        if self.unnamed_events:
            labels = sorted(self.unnamed_events, key=lambda label: (-self.unnamed_events[label], label))
            raise UsageError(
                f"--event-weights gives no weight to {quote_names(labels)} in {columns.event!r}."
                f"{suggestion(labels[0], columns.event_weights)} Name every label, with 0 for those to leave out."
            )
        n_wanted = n_clicks + sum(rows for reason, rows in self.left_out.items() if reason != LeftOut.IGNORED_EVENT)
        for reason, column in ((LeftOut.BLANK_EVENT, columns.event), (LeftOut.BLANK_WEIGHT, columns.weight)):
            blank = self.left_out.get(reason, 0)
            if blank > MAX_BLANK_SHARE * n_wanted:
                raise UsageError(f"{column!r} is blank in {blank:,} clicks, which is most of them. Fill it in.")
        if absent := [name for name, weight in columns.event_weights.items() if weight and not self.event_clicks[name]]:
            conditions = {"--clicked makes it a click": columns.clicked, "its --weight is above 0": columns.weight}
            needs = " and ".join(condition for condition, applies in conditions.items() if applies)
            raise UsageError(
                f"No click has {quote_names(absent)} in {columns.event!r}. Correct --event-weights, or leave that out."
                + (f" A row counts only if {needs}." if needs else "")
            )


def weigh_clicks(batch: pa.RecordBatch, is_click: np.ndarray, columns: ClickColumns) -> tuple[np.ndarray, WeightSums]:
    """Return each row's strength, which is 0 unless it is a click that counts. An absurd weight stops the run."""
    strengths, left_out = is_click.astype(np.float64), {}
    event_masks, unnamed_events = {}, {}

    def leave_out(reason: LeftOut, rows: np.ndarray) -> None:
        left_out[reason.value] = int(np.count_nonzero(strengths[rows]))
        strengths[rows] = 0

    if columns.event:
        event_masks = match_labels(batch, columns.event, list(columns.event_weights))
        weights = np.select(list(event_masks.values()), list(columns.event_weights.values()), np.nan)
        is_other = is_click & np.isnan(weights)
        others = values.convert_column(batch.filter(is_other), columns.event, casts.to_label, "one label a row")
        is_unnamed = is_other.copy()
        is_unnamed[is_other] = casts.to_tokens(others).is_valid().to_numpy(zero_copy_only=False)
        counts = others.filter(is_unnamed[is_other]).value_counts().sort("descending", by="counts")
        unnamed_events = {entry["values"][:80]: entry["counts"] for entry in counts[:MAX_QUOTED_NAMES].to_pylist()}
        leave_out(LeftOut.UNNAMED_EVENT, is_unnamed)
        leave_out(LeftOut.BLANK_EVENT, is_other)
        leave_out(LeftOut.IGNORED_EVENT, weights == 0)
        np.multiply(strengths, weights, out=strengths, where=strengths > 0)
    if columns.weight:
        weights = values.numbers(batch, columns.weight)
        problem = f"The weight {columns.weight!r} is infinite or above {MAX_WEIGHT:g}"
        values.refuse_rows(batch, (strengths > 0) & (weights > MAX_WEIGHT), problem, "Correct it.")
        leave_out(LeftOut.BLANK_WEIGHT, np.isnan(weights))
        leave_out(LeftOut.NON_POSITIVE_WEIGHT, weights <= 0)
        np.multiply(strengths, weights, out=strengths, where=strengths > 0)

    counts = strengths > 0
    event_clicks = {label: int((mask & counts).sum()) for label, mask in event_masks.items()}
    return np.maximum(strengths, counts / MAX_WEIGHT), WeightSums(left_out, event_clicks, unnamed_events)
