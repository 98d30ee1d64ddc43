"""Summaries of columns that no model reads. Whatever they hold, they never stop a run."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from liftline.schemas.click_log import ColumnSummary
from liftline.transforms.columns import values
from liftline.transforms.columns.texts import commonest_values
from liftline.transforms.sample import Sample
from liftline.transforms.sums import Summary

SAMPLED_ROWS = 5000
QUANTILES = {"min": 0, "25%": 0.25, "50%": 0.5, "75%": 0.75, "99%": 0.99, "max": 1}


@dataclasses.dataclass(frozen=True)
class OtherColumns(Summary):
    present: dict[str, int]
    samples: dict[str, Sample]

    @classmethod
    def of(cls, batch: pa.RecordBatch, names: Sequence[str]) -> "OtherColumns":
        found = cls({}, {})
        if names := [name for name in names if name in batch.schema.names]:
            drawn = Sample.of({"at": np.arange(len(batch))}, values.position_keys(batch), SAMPLED_ROWS).trimmed()
            for name in names:
                found.present[name] = len(batch) - batch[name].null_count
                column = batch[name].take(drawn.held["at"].to_numpy())
                if values.converts(column, values.to_text):
                    found.samples[name] = drawn.with_columns({"text": values.to_text(column)})
        return found

    def summaries(self, names: Sequence[str], rows: int) -> list[ColumnSummary]:
        summaries = []
        for name in names:
            text = self.samples[name].rows()["text"].chunk(0) if name in self.samples else pa.array([], pa.string())
            numbers = np.empty(0)
            if values.converts(text, values.to_number):
                numbers = values.to_number(text).to_numpy(zero_copy_only=False)
            count = self.present.get(name, 0)
            spread = quantiles(numbers[np.isfinite(numbers)])
            summaries.append(ColumnSummary(name, count, rows - count, spread, commonest_values(text)))
        return summaries


def quantiles(numbers: np.ndarray) -> dict[str, float]:
    if not len(numbers):
        return {}
    found = np.quantile(numbers, list(QUANTILES.values()), method="nearest").astype(float).tolist()
    return dict(zip(QUANTILES, found, strict=True)) | {"mean": float(numbers.mean())}
