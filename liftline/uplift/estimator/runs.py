"""The model behind a fitted `UpliftModel`, and the folder that it is saved as.

    run.json       the record, by which a later `save` knows the files that it may replace
    model/         the SavedModel, with its card and the profile for the drift gates
    held_out/      the out-of-fold scores, from which `uplift target` estimates a list's profit
    checks.json    the checks
    report.html    the report, with metrics.csv and curve.csv

These are a run's own files, so every command that takes a run takes the folder. A `FittedRun` makes them only when it
is saved or pickled, since making them takes as long as a small fit. A `StoredRun` holds them as bytes.
"""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from liftline import storage
from liftline.artifacts import csv_tables
from liftline.artifacts.checks import Checks
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import (
    CHECKS_FILE,
    HELD_OUT,
    MODEL,
    REPORT_FILES,
    RunRecord,
    model_folder,
    output_of,
    read_record,
    run_of,
)
from liftline.artifacts.serialization import from_json, to_json
from liftline.config.settings import UpliftModelSettings
from liftline.errors import UsageError
from liftline.runtime.folder import OutputFolder
from liftline.storage.beam_filesystems import require_known_scheme
from liftline.trainer.uplift.export import export_model
from liftline.uplift.drift_profile import write_training_profile
from liftline.uplift.estimator.fitting import TrialFit
from liftline.uplift.estimator.session import quietly
from liftline.uplift.reasons import Reference, read_reference
from liftline.uplift.score_ranges import SCORE_RANGES, ScoreRanges, write_score_ranges
from liftline.uplift.scorer import Scorer

COMMAND = "uplift UpliftModel"
METRICS_FILE = "metrics.csv"
OUTPUTS = (MODEL, HELD_OUT, CHECKS_FILE, *REPORT_FILES, "curve.csv")
RECORDED_DESIGN = (
    *("treatment", "control", "outcome", "cluster", "strata", "propensity", "weight"),
    *("crossover", "observational", "estimand", "minimize", "dose"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRun:
    """The files of a run in memory, so that it no longer depends on its folder.

    Attributes:
        record: The content of run.json.
        files: The content of each file of the `OUTPUTS`, by its path in the folder.
    """

    record: RunRecord
    files: dict[str, bytes]

    @classmethod
    def from_folder(cls, folder: str) -> Self:
        """Read a run, or a model that was moved out of one."""
        require_known_scheme(folder)
        model = model_folder(folder, "uplift")
        read_model_card(model)
        run = run_of(model)
        if run == model or not storage.exists(storage.join(run, RECORD)):
            files = {f"{MODEL}/{name}": data for name, data in _read(model, storage.sizes(model)).items()}
            stored = cls(RunRecord(command=COMMAND, settings={}), files)
        else:
            record = read_record(run, "uplift")
            present = set(storage.files_in(run, OUTPUTS))
            stored = cls(record, _read(run, (name for name in record.written_files(run) if name in present)))
            if read_record(run) != record:
                raise UsageError(f"{folder} was replaced while it was being read. Load it again.")
        try:
            _ = stored.scorer
        except UsageError as error:
            raise UsageError(f"The model in {model} is damaged. Copy it whole, or train it again.") from error
        return stored

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The loaded model."""
        with quietly(), tempfile.TemporaryDirectory(prefix="liftline-") as folder:
            self._write(folder, [MODEL])
            scorer = Scorer(storage.join(folder, MODEL))
            # TensorFlow optimises a graph on its first call, which should not be the caller's first prediction.
            scorer.score(pa.record_batch({feature.name: pa.nulls(1) for feature in scorer.card.features}))
        return scorer

    def reference(self, new_rows: Sequence[pa.RecordBatch]) -> Reference:
        """Return the rows that an explanation compares with, as `read_reference` does."""
        with tempfile.TemporaryDirectory(prefix="liftline-") as folder:
            self._write(folder, (MODEL, HELD_OUT, CHECKS_FILE))
            storage.write(storage.join(folder, RECORD), to_json(self.record))
            return read_reference(storage.join(folder, MODEL), self.scorer.card, new_rows)

    @property
    def checks(self) -> Checks | None:
        """The trial's checks, unless the model was moved out of its run."""
        return from_json(Checks, self.files[CHECKS_FILE], CHECKS_FILE) if CHECKS_FILE in self.files else None

    @property
    def ranges(self) -> ScoreRanges | None:
        """The uplift that was measured in each range of scores, if the model has that."""
        content = self.files.get(f"{MODEL}/{SCORE_RANGES}")
        return from_json(ScoreRanges, content, SCORE_RANGES) if content else None

    @property
    def metrics(self) -> pd.DataFrame:
        """The table of metrics.csv, which is empty if the model was moved out of its run."""
        content = self.files.get(METRICS_FILE)
        return csv_tables.from_csv(content) if content else csv_tables.metrics_frame([])

    def save(self, folder: str, overwrite: bool) -> None:
        """Publish the files in `folder` as a command would: all or none, and replacing only an earlier run's."""
        require_known_scheme(folder)
        output = OutputFolder(folder)
        with output.drafting():
            output.claim(OUTPUTS, overwrite, continues=False)
            self._write(output.draft, OUTPUTS)
            output.publish(copy.deepcopy(self.record))

    def _write(self, folder: str, outputs: Iterable[str]) -> None:
        for name, content in self.files.items():
            if output_of(name) in outputs:
                storage.write(storage.join(folder, name), content)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRun, (self.record, self.files)

    def __deepcopy__(self, _: Any) -> Self:
        return self  # nothing changes it


class FittedRun:
    """A model that was fitted in this process. It has the members of `StoredRun`, and is pickled as one."""

    def __init__(self, fit: TrialFit, settings: UpliftModelSettings) -> None:
        self._fit, self.scorer, self.checks = fit, Scorer(fit.model), fit.report.checks
        self.ranges = fit.ranges
        self.metrics = csv_tables.metrics_frame(self.checks.metrics + fit.report.metrics)
        # Retraining reads the design from here, under the names that `uplift run` gives its options.
        trial = self.checks.trial
        design = {name: getattr(trial, name) for name in RECORDED_DESIGN} | {"accept": list(trial.accept)}
        self.record = RunRecord(command=COMMAND, settings=design | vars(settings), rows=dict(self.checks.rows))

    def save(self, folder: str, overwrite: bool) -> None:
        """Export the model, and publish it as `StoredRun.save` does."""
        self._stored.save(folder, overwrite)

    def reference(self, new_rows: Sequence[pa.RecordBatch]) -> Reference:
        """Return what the saved model's `StoredRun.reference` would."""
        return self._stored.reference(new_rows)

    @functools.cached_property
    def _stored(self) -> StoredRun:
        fit = self._fit
        with quietly(), tempfile.TemporaryDirectory(prefix="liftline-") as folder:
            export_model(fit.model, storage.join(folder, MODEL))
            write_training_profile(storage.join(folder, MODEL), fit.profile.profile(self.checks.features))
            write_score_ranges(storage.join(folder, MODEL), fit.ranges)
            rows = pa.Table.from_batches(fit.held_out)
            storage.write_parquet(storage.join(folder, HELD_OUT, "part-00000-of-00001.parquet"), rows)
            report = fit.report.render(self.record)
            texts = report.files() | {CHECKS_FILE: to_json(self.checks)}
            files = _read(folder, storage.sizes(folder)) | {name: text.encode() for name, text in texts.items()}
        return StoredRun(dataclasses.replace(self.record, verdict="\n".join(report.verdict)), files)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._stored.__reduce__()

    def __deepcopy__(self, _: Any) -> Self:
        return self  # nothing changes it


def _read(folder: str, names: Iterable[str]) -> dict[str, bytes]:
    return {name: storage.read(storage.join(folder, name)) for name in names}
