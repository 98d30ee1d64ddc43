"""A finished folder, as Python sees it."""

import html
import json
import os
import shutil
import tempfile
import weakref
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from liftline import storage
from liftline.artifacts import csv_tables
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import PREPARED, TRAINER_OUTPUTS, RunRecord, output_of, read_record
from liftline.artifacts.serialization import to_json
from liftline.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_snapshots: "weakref.WeakSet[_Snapshot]" = weakref.WeakSet()  # those that still read from their run's folder


class Result:
    """The results of a command, read from its folder as they are asked for.

    Every command returns one, and it can be passed wherever a run's folder can. Asking for a table that the command
    did not write raises `UsageError`.

    It shows only its own run. If a later command of this process replaces the folder's results it keeps a copy, and
    if another process does, reading a table raises `UsageError`.

    Args:
        folder: The `out` of an earlier command.

    Attributes:
        folder: That folder, as it was given.
        record: The content of run.json: the options, the inputs, the counts of rows and the timings.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder: str = os.path.expanduser(folder)
        self._snapshot = _Snapshot(self.folder)
        self.record: RunRecord = self._snapshot.record

    @property
    def verdict(self) -> str:
        """The command's answer in plain words, as the command line prints it."""
        return self.record.verdict

    @property
    def report(self) -> str:
        """The path of report.html."""
        self._read("report.html")
        is_copy = self._snapshot.source != self._snapshot.folder
        return storage.join(self._snapshot.source if is_copy else self.folder, "report.html")

    @property
    def metrics(self) -> pd.DataFrame:
        """Each metric by arm, model and slice, with its `value` and its interval from `low` to `high`."""
        return self._table("metrics.csv")

    @property
    def curve(self) -> pd.DataFrame:
        """The points of the uplift curves, by arm and model."""
        return self._table("curve.csv")

    @property
    def profit(self) -> pd.DataFrame:
        """The points of a campaign's curves of profit against its budget."""
        return self._table("profit.csv")

    @property
    def scores(self) -> pd.DataFrame:
        """Each row's predicted uplift for each arm, its best arm, and its baseline outcome."""
        return self._table("scores")

    @property
    def targets(self) -> pd.DataFrame:
        """The units that a campaign treats, each with its arm."""
        return self._table("targets")

    @property
    def assignments(self) -> pd.DataFrame:
        """The units that a campaign with a holdback randomised, each with its arm and propensity."""
        return self._table("assignments")

    @property
    def rules(self) -> pd.DataFrame:
        """Each rule as an SQL condition, with its arm, its share of the units and its effect."""
        return self._table("rules.csv")

    @property
    def lists(self) -> pd.DataFrame:
        """Each user's recommended items, by rank."""
        return self._table("lists")

    @property
    def similar(self) -> pd.DataFrame:
        """Each item's most similar items, by rank, from `recs similar`."""
        return self._table("similar")

    @property
    def user_vectors(self) -> pd.DataFrame:
        """Each user's `vector`, from `recs export`."""
        return self._table("user_vectors")

    @property
    def item_vectors(self) -> pd.DataFrame:
        """Each item's `vector`, from `recs export`."""
        return self._table("item_vectors")

    @property
    def items(self) -> pd.DataFrame:
        """Each item's impressions, and its predicted baseline and uplift, from `recs incremental`."""
        return self._table("items")

    @property
    def propensities(self) -> pd.DataFrame:
        """Each item's propensity, with the count that it comes from."""
        return self._table("propensities")

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the command's main figure with Matplotlib.

        Args:
            axes: Where to draw, if not in a new figure.

        Returns:
            The axes that were drawn on.
        """
        from liftline.runtime import result_plot

        return result_plot.draw(self.record, self._table, axes)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints.

        Returns:
            The content of run.json, with the `folder` and the `metrics`. A figure that is not estimable is None.
        """
        has_metrics = "metrics.csv" in self.record.outputs
        rows = self.metrics.to_json(orient="records", double_precision=15) if has_metrics else "[]"
        return {"folder": self.folder, **json.loads(to_json(self.record)), "metrics": json.loads(rows)}

    def __fspath__(self) -> str:
        self._snapshot.require_current()
        return self._snapshot.folder

    def __str__(self) -> str:
        report, has_report = storage.join(self.folder, "report.html"), "report.html" in self.record.outputs
        return f"{self.verdict}\n\n" + (f"Report: {report}" if has_report else f"Results: {self.folder}")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """Return the report for a notebook, in a frame that keeps its styles to itself."""
        if "report.html" not in self.record.outputs:
            return f"<pre>{html.escape(str(self))}</pre>"
        report = html.escape(self._read("report.html")[0].decode())
        return f'<iframe sandbox srcdoc="{report}" style="width: 100%; height: 720px; border: 0"></iframe>'

    def _table(self, output: str) -> pd.DataFrame:
        """Return an output that is a CSV file, or a folder of Parquet files."""
        parts = self._read(output)
        if output.endswith(".csv"):
            return csv_tables.from_csv(parts[0])
        return pa.concat_tables(pq.read_table(pa.BufferReader(part)) for part in parts).to_pandas()

    def _read(self, output: str) -> list[bytes]:
        if not (parts := self._snapshot.read(output)):
            raise UsageError(f"`liftline {self.record.command}` wrote no {output} in {self.folder}.")
        return parts


def preserve_snapshots(folder: str) -> None:
    """Give this process's results of a folder their own copies, before the folder's are replaced."""
    for snapshot in list(_snapshots):
        if storage.resolved(snapshot.folder) == storage.resolved(folder) and snapshot.is_current():
            snapshot.detach()


class _Snapshot:
    """A finished folder as it was when it was opened, so that a `Result` never shows the rows of a later run."""

    def __init__(self, folder: str) -> None:
        self.record = read_record(folder)
        self.folder = self.source = storage.absolute(folder)  # `source` is where the files are now
        _snapshots.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled copy, which has no claim on the original's temporary files."""
        vars(self).update(state, source=state["folder"])
        _snapshots.add(self)

    def is_current(self) -> bool:
        """Return whether the folder still holds this run."""
        return storage.exists(storage.join(self.folder, RECORD)) and read_record(self.folder) == self.record

    def require_current(self) -> None:
        if not self.is_current():
            raise UsageError(
                f"The results of this `liftline {self.record.command}` in {self.folder} have been replaced or "
                "deleted. Open the folder again with `liftline.Result`, or give each command an `out` of its own."
            )

    def read(self, output: str) -> list[bytes]:
        """Return the content of an output, file by file. Files that the run did not write are left out."""
        try:
            return [storage.read(storage.join(self.source, name)) for name in self._files([output])]
        except FileNotFoundError as error:
            raise UsageError(f"Part of {output} in {self.folder} is gone: {error}. Run the command again.") from error
        finally:
            if self.source == self.folder:
                self.require_current()

    def detach(self) -> None:
        """Read from a temporary copy from now on, which lasts as long as this object."""
        copy = tempfile.mkdtemp(prefix="liftline-result-")
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        # The trainer's files are large, and no `Result` reads them.
        outputs = [name for name in self.record.outputs if name not in (PREPARED, *TRAINER_OUTPUTS)]
        for name in set(self._files(outputs)) & set(storage.files_in(self.folder, outputs)):
            storage.copy_file(storage.join(self.folder, name), storage.join(copy, name))
        self.source = copy
        _snapshots.discard(self)

    def _files(self, outputs: list[str]) -> list[str]:
        return [name for name in self.record.written_files(self.source) if output_of(name) in outputs]
