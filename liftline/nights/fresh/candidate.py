"""Train a model on a window, starting from the current one, and compare the two."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from liftline import options, storage
from liftline.errors import UsageError, listed
from liftline.folder import MODEL, run_of
from liftline.job import Job
from liftline.nights.fresh import trial_log
from liftline.nights.fresh.lineage import Model
from liftline.nights.schedule import Schedule, dated
from liftline.placement import Placement
from liftline.schemas.prepared import MODEL_CARD, ModelCard
from liftline.schemas.record import RECORD, Record, read_record
from liftline.settings import Training
from liftline.stats.promotion import FEWEST_UNITS, Comparison, LevelShift
from liftline.stored import to_json
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift import window
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.reference import inherit_reference
from liftline.uplift import study
from liftline.uplift.inputs import expecting
from liftline.uplift.scoring import identity_of
from liftline.uplift.settings import Run

if TYPE_CHECKING:
    from liftline.pipelines.uplift_window import Written


class Trained(NamedTuple):
    comparison: Comparison
    rows: dict[str, float]
    notes: list[str]
    is_real: bool  # no row was a stand-in
    recalibrated: Comparison | None  # if the current model, at the window's level, took the new one's place


@dataclasses.dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    date: datetime.date
    base: Model
    current: Model

    @functools.cached_property
    def run(self) -> Record | None:
        """The configured model's, unless it was moved out of it."""
        folder = run_of(self.base.folder)
        return read_record(folder) if storage.exists(storage.join(folder, RECORD)) else None

    def options(self) -> Run:
        """For the trial that the window is written as. A unit may be drawn into another arm on another day."""
        retrain, card, earlier = vars(self.schedule.retrain), read_card(self.current.folder), self.run
        given = {field.name: retrain[field.name] for field in options.fields(Placement)}
        for name in (field.name for field in options.fields(Training)):
            given[name] = earlier.settings.get(name) if earlier and retrain[name] is None else retrain[name]
        trial = {"treatment": window.ARM, "control": card.labels[0], "arms": card.labels[1:], "outcome": card.outcome}
        design: dict[str, Any] = {
            "id": card.id,
            "propensity": window.CHANCE,
            "weight": window.WEIGHT,
            "crossover": True,
        }
        design["accept"] = (*(earlier.settings.get("accept", ()) if earlier else ()), *retrain["accept"])
        features = {
            "features": [each.name for each in card.features],
            "categorical": [each.name for each in card.features if each.is_categorical],
        }
        places = {"data": retrain["data"], "out": self.schedule.file.out, "start": self.current.folder}
        return options.build(Run, given | trial | design | features | places)

    def train(self, job: Job, settings: Run, days: Mapping[storage.File, datetime.date]) -> Trained:
        from liftline.pipelines import uplift_compare
        from liftline.pipelines.uplift_window import FITTED, JUDGED_ROWS, OTHERS, TEST

        folder = job.scratch("window")
        log, written = self._window(job, days, folder)
        fitted, test, judged, others = (storage.join(folder, name) for name in (FITTED, TEST, JUDGED_ROWS, OTHERS))
        if "drift" not in self.schedule.file.accept:
            trial_log.refuse_other_unit(Table.at(judged), log.card)
        # By id or cluster, the run holds out the same units by itself.
        by_unit = {"data": fitted.rpartition("/")[0], "cluster": log.trial.cluster and window.CLUSTER}
        data = by_unit if log.card.id or log.trial.cluster else {"data": fitted, "test": test}
        inputs = list(job.record.inputs)
        try:
            study.run_in(job, dataclasses.replace(settings, **data)).write(job)
        except UsageError as error:
            if "--accept" not in str(error):
                raise
            raise UsageError(f"{error} For a retraining, `accept` goes in [nightly.retrain].") from error
        job.record.inputs = inputs
        _inherit_spellings(job.path(MODEL), log.card)
        with job.stage("compare"):
            rest = Table.at(others) if storage.exists(others) else None
            comparison, shifted = uplift_compare.run(
                job.engine, Table.at(judged), rest, job.path(MODEL), log.card, written.shift
            )
        if comparison.objection and written.shift and shifted.units >= FEWEST_UNITS:
            self._recalibrate(job.path(MODEL), log.card, written.shift)
            return Trained(comparison, *_account(written), False, shifted)
        return Trained(comparison, *_account(written), not (written.uncovered or log.offered), None)

    def _recalibrate(self, folder: str, card: ModelCard, shift: LevelShift) -> None:
        """Replace the model in `folder` with the current one, shifted."""
        from liftline.trainer.recalibrate import recalibrate

        storage.remove(folder)
        with storage.local_copy(self.current.folder) as source, storage.written_locally(folder) as near:
            recalibrate(source, near, card, shift)
        inherit_reference(folder, self.current.folder)

    def _window(
        self, job: Job, days: Mapping[storage.File, datetime.date], folder: str
    ) -> tuple[window.Log, "Written"]:
        from liftline.pipelines import uplift_window

        retrain, card = self.schedule.retrain, read_card(self.current.folder)
        assert retrain
        job.engine.needs(retrain.data)
        job.record.inputs += days
        table = job.exchange.adopt(Table(tuple(days)), "log").on_terms(named=frozenset())
        log = trial_log.log_of(table, days, retrain, self.run, self.current)
        table = expecting(table, log.trial, card.features)
        Preview.of(table, log.columns)
        night = (
            job.table(dated(self.schedule.file.data, self.date), "night")
            .on_terms(named=frozenset())
            .expecting(card.features)
        )
        night_id = identity_of(night, card, self.schedule.passed.get("id"), (), ()).id
        with job.stage("window"):
            written = uplift_window.run(
                job.engine, table, log, job.model_of(self.current.folder), night, night_id, folder
            )
        _refuse_scarce(written, log)
        return log, written


def _refuse_scarce(written: "Written", log: window.Log) -> None:
    tally, labels = written.tally, log.trial.labels
    counts = sum(tally.cells.values(), np.zeros(len(labels), int))
    if not written.rows or not counts.all():
        found = f" The other rows have the arms {listed(tally.labels)}." if tally.labels else ""
        raise UsageError(
            f"The window holds no trial of the arms {listed(labels)}: of its {tally.read:,} rows, {tally.certain:,} "
            f"have a propensity that is blank or 1.{found} Randomise some units, as `holdback` does."
        )
    if written.judged < FEWEST_UNITS * len(labels):
        raise UsageError(f"The window has only {written.judged:,} fresh held-out rows. Give it more `days`.")


def _account(written: "Written") -> tuple[dict[str, float], list[str]]:
    tally, notes = written.tally, []
    unusable = tally.read - tally.certain - written.rows
    if tally.certain:
        notes.append(f"Retraining left out {tally.certain:,} of {tally.read:,} rows, whose propensity is blank or 1.")
    if unusable:
        notes.append(
            f"Retraining left out {unusable:,} rows for their arm, a blank outcome, or a day that lacks an arm."
        )
    if written.uncovered:
        notes.append(
            f"The window has hardly a row like {written.uncovered:.0%} of the night's units. "
            "For those, the retrained model was held to the old one's scores."
        )
    rows = {"rows_read": tally.read, "rows_not_randomised": tally.certain, "rows_used": written.rows}
    return rows | {"rows_judged": written.judged, "uncovered": written.uncovered}, notes


def _inherit_spellings(model: str, earlier: ModelCard) -> None:
    """The window's files are typed, so they do not show how the user's own write numbers and dates."""
    card, known = read_card(model), {each.name: each for each in earlier.features}
    features = tuple(
        dataclasses.replace(each, spelling=known[each.name].spelling, may_be_code=known[each.name].may_be_code)
        for each in card.features
    )
    storage.write(storage.join(model, MODEL_CARD), to_json(dataclasses.replace(card, features=features)))
