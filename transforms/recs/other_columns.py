"""Summaries of columns that no model reads. No value in them is malformed."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline import disclosure
from liftline.schemas.click_log import ColumnSummary
from liftline.transforms.columns import values
from liftline.transforms.columns.commonest import commonest_values
from liftline.transforms.recs.non_clicks import NonClicks, find_non_clicks
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summary

SAMPLED_ROWS = 5000


@dataclasses.dataclass(frozen=True)
class OtherColumns(Summary):
    present: dict[str, int]
    samples: dict[str, Sample]  # of each column's `text`, with the key of the row's `user`

    @classmethod
    def of(cls, batch: pa.RecordBatch, user: str, names: Sequence[str]) -> "OtherColumns":
        found = cls({}, {})
        if names := [name for name in names if name in batch.schema.names]:
            drawn = Sample.of({"at": np.arange(len(batch))}, values.position_keys(batch), SAMPLED_ROWS).trimmed()
            rows = drawn.held["at"].to_numpy()
            users = values.to_keys(batch[user].take(rows)).fill_null(0)  # rows without a user may all be one person's
            for name in names:
                found.present[name] = len(batch) - batch[name].null_count
                if values.converts(column := batch[name].take(rows), values.to_text):
                    found.samples[name] = drawn.with_columns({"text": values.to_text(column), "user": users})
        return found

    def summaries(self, names: Sequence[str], rows: int) -> list[ColumnSummary]:
        return [self._summary(name, rows) for name in names]

    def non_clicks(self) -> list[NonClicks]:
        """The columns by which some rows seem not to be clicks, those that leave the most clicks first."""
        found = (find_non_clicks(name, each.rows()["text"].combine_chunks()) for name, each in self.samples.items())
        return sorted(filter(None, found), key=lambda each: (each.share, each.column))

    def _summary(self, name: str, rows: int) -> ColumnSummary:
        count, figures = self.present.get(name, 0), {}
        if name not in self.samples:
            return ColumnSummary(name, count, rows - count, {}, [])
        sample = self.samples[name].rows()
        text, users = sample["text"].combine_chunks(), sample["user"].to_numpy()
        if values.converts(text, values.to_number):
            figures = spread(values.to_number(text).to_numpy(zero_copy_only=False), users)
        return ColumnSummary(name, count, rows - count, figures, commonest_values(text, users))


def spread(numbers: np.ndarray, units: np.ndarray) -> dict[str, float]:
    """The quantiles and the mean of the finite numbers, as far as a summary may show them."""
    figures = disclosure.quantiles(numbers, units)
    if disclosure.may_average(numbers, units):
        figures["mean"] = disclosure.mean_shown(float(numbers[np.isfinite(numbers)].mean()))
    return figures
