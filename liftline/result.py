"""A finished folder, as Python sees it."""

import html
import json
import os
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from liftline import storage, tables
from liftline.errors import UsageError
from liftline.snapshot import Snapshot
from liftline.stored import to_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Result:
    """What every command returns. `Result(folder)` opens an earlier one. It can be passed wherever a RUN can.

    It shows only its own run: if a later command of this process replaces the folder's results it keeps a copy, and
    if another process does, reading a table raises `UsageError`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.path.expanduser(folder)
        self._snapshot = Snapshot(self.folder)
        self.record = self._snapshot.record

    def __fspath__(self) -> str:
        self._snapshot.require_current()
        return self._snapshot.folder

    @property
    def verdict(self) -> str:
        return self.record.verdict

    @property
    def report(self) -> str:
        """The path of report.html."""
        self._read("report.html")
        is_copy = self._snapshot.source != self._snapshot.folder
        return storage.join(self._snapshot.source if is_copy else self.folder, "report.html")

    @property
    def metrics(self) -> pd.DataFrame:
        return self._csv("metrics.csv")

    @property
    def curve(self) -> pd.DataFrame:
        return self._csv("curve.csv")

    @property
    def profit(self) -> pd.DataFrame:
        return self._csv("profit.csv")

    @property
    def scores(self) -> pd.DataFrame:
        return self._parquet("scores")

    @property
    def targets(self) -> pd.DataFrame:
        return self._parquet("targets")

    @property
    def assignments(self) -> pd.DataFrame:
        return self._parquet("assignments")

    @property
    def lists(self) -> pd.DataFrame:
        return self._parquet("lists")

    @property
    def items(self) -> pd.DataFrame:
        return self._parquet("items")

    @property
    def propensities(self) -> pd.DataFrame:
        return self._parquet("propensities")

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the command's main figure."""
        from liftline.report import main_plot

        return main_plot.draw(self, axes)

    def to_dict(self) -> dict[str, Any]:
        """run.json, with the folder and the metrics. A figure that is not estimable is None."""
        rows = (
            self.metrics.to_json(orient="records", double_precision=15)
            if "metrics.csv" in self.record.outputs
            else "[]"
        )
        return {"folder": self.folder, **json.loads(to_json(self.record)), "metrics": json.loads(rows)}

    def _repr_html_(self) -> str:
        """The report, in a frame that keeps its styles to itself."""
        if "report.html" not in self.record.outputs:
            return f"<pre>{html.escape(str(self))}</pre>"
        report = html.escape(self._read("report.html")[0].decode())
        return f'<iframe sandbox srcdoc="{report}" style="width: 100%; height: 720px; border: 0"></iframe>'

    def __str__(self) -> str:
        report, has_report = storage.join(self.folder, "report.html"), "report.html" in self.record.outputs
        return f"{self.verdict}\n\n" + (f"Report: {report}" if has_report else f"Results: {self.folder}")

    __repr__ = __str__

    def _csv(self, name: str) -> pd.DataFrame:
        return tables.from_csv(self._read(name)[0])

    def _parquet(self, name: str) -> pd.DataFrame:
        return pa.concat_tables(pq.read_table(pa.BufferReader(part)) for part in self._read(name)).to_pandas()

    def _read(self, name: str) -> list[bytes]:
        if not (parts := self._snapshot.read(name)):
            raise UsageError(f"`liftline {self.record.command}` wrote no {name} in {self.folder}.")
        return parts
