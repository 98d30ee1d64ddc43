"""One attempt at a night: choose its model, run its job in a draft, put it to the gates, and publish it.

The last promoted model of the night's date or before serves it, or else the configured one. The model is renewed first
if that is due, and whatever goes wrong there leaves the current model serving, so that it never withholds the night.

A scheduler may split an attempt between two processes. The submit step starts the one Beam job and leaves the draft,
marked with the night's fingerprint. The publish step finds that draft, and carries on from the job's result.
"""

import contextlib
import dataclasses
import datetime
import glob
from typing import Any

from liftline import storage
from liftline.config.options import option_names
from liftline.config.settings import ExecutionSettings
from liftline.errors import UsageError
from liftline.ingest.formats.names import normalize_name
from liftline.ingest.table import Table
from liftline.nightly import arrival, fingerprints, gates
from liftline.nightly.jobs import JOBS, NightlyJob, input_schema
from liftline.nightly.retraining import attribute_tables, recommender, uplift_model
from liftline.nightly.retraining.lineage import Lineage, ModelVersion
from liftline.nightly.schedule import Schedule
from liftline.nightly.settings import NightlySettings
from liftline.nightly.status import NightStatus, NotReady, RenewalFailure
from liftline.nightly.store import DRAFT, IdSample, NightRecord, NightStore
from liftline.runtime import training
from liftline.runtime.engine import JobStep
from liftline.runtime.job import Job
from liftline.stats.common.drift import DataProfile
from liftline.uplift.drift_gates import apply_accept, stop_message, stops_among


@dataclasses.dataclass(frozen=True)
class ServingModel:
    """The model of a night, and what came of renewing it.

    Attributes:
        folder: Its model/ folder.
        fingerprint: That of its content.
        took_data: Whether the night's data is clicks for the model, and so no input of the job.
        warnings: What the night's status should report.
        promotion: Why it was promoted, if that was for this date.
        failure: Why this date's renewal did not come about, if it was tried.
        traceback: That of a crash in the renewal.
    """

    folder: str
    fingerprint: str
    took_data: bool = False
    warnings: tuple[str, ...] = ()
    promotion: str = ""
    failure: RenewalFailure | None = None
    traceback: str = ""


def validate_renewal(store: NightStore, schedule: Schedule, date: datetime.date) -> None:
    """Raise for a renewal that cannot work on any night. What is wrong with one night's data waits for that night."""
    if schedule.retrain:
        training.check(store.folder, schedule.retrain)
    if not schedule.execution.dry_run or storage.is_local(schedule.file.model):
        attribute_tables.validate(schedule, date)
    lineage = Lineage(store, ModelVersion(schedule.model_folder(), fingerprint=""))  # no renewal is looked up
    takes_clicks = False
    with contextlib.suppress(UsageError):
        takes_clicks = recommender.data_is_clicks(lineage, schedule, date)
    if takes_clicks:
        recommender.refuse_incremental(lineage)


def serving_model(store: NightStore, schedule: Schedule, date: datetime.date, options: NightlySettings) -> ServingModel:
    """Return the model as of `date`, after renewing it if that is due and is this step's work."""
    lineage = Lineage.from_model(store, schedule.model_folder())
    takes_clicks = recommender.data_is_clicks(lineage, schedule, date)
    left_out: list[str] = []
    if not (options.rollback or schedule.execution.dry_run):
        renews = options.step in ("all", "retrain")
        if takes_clicks:
            recommender.refuse_incremental(lineage)
            left_out = (recommender.renew if renews else recommender.require_renewed)(lineage, schedule, date)
        elif schedule.attribute_paths(date) and renews:
            recommender.renew_attributes(lineage, schedule, date)
        elif schedule.retrain and renews:
            uplift_model.renew(lineage, schedule, date, again=options.runs_again)

    version, warnings = lineage.serving(date)
    if not takes_clicks and lineage.has_gap(date):
        warnings.append("Retention has deleted old models, so this night may be served by an earlier one than it had.")
    model = ServingModel(version.folder, version.fingerprint, takes_clicks, (*left_out, *warnings))
    if left_out:
        return dataclasses.replace(model, failure="stopped")

    # The stored decision is reported, so that a rerun or a later step says the same as the run that made it.
    decision = next((decision for _, decision in lineage.attempts(date)), None)
    if not decision or decision.date != date or lineage.is_rolled_back(date, decision.inputs):
        return model
    model = dataclasses.replace(model, warnings=(*warnings, *decision.warnings))
    if decision.state == "failed" and not options.rollback:
        failure: RenewalFailure = "crashed" if decision.traceback else "failed"
        return dataclasses.replace(model, failure=failure, traceback=decision.traceback)
    return dataclasses.replace(model, promotion=decision.reason if decision.state == "promoted" else "")


def roll_back(store: NightStore, schedule: Schedule) -> None:
    """Withdraw the last promotion, unless an earlier rollback was cut short before it had published."""
    lineage = Lineage.from_model(store, schedule.model_folder())
    if night := store.read(store.latest()):
        served = next((made for model, made in lineage.attempts(night.date) if model.folder == night.model), None)
        if served and lineage.is_rolled_back(served.date, served.inputs):
            return
    decision = next(lineage.promoted_models()).decision
    if not decision:
        raise UsageError("No promoted model is serving, so there is none to roll back.")
    lineage.roll_back(decision)


SUBMITTED = "submitted"  # in a draft: the fingerprint that its job was submitted for
# The options that do not change a night's results. The model counts by its content, and not by its path in `run`.
UNHASHED_OPTIONS = {"out", "run", "accept"} | option_names(ExecutionSettings)


class _NightStopped(Exception):
    """Leaves the job's block when a gate stops the night, so that its draft is not published."""

    def __init__(self, status: NightStatus) -> None:
        self.status = status


def night_settings(schedule: Schedule, date: datetime.date, model: str, with_data: bool = True) -> Any:
    """Return the settings of the job's command for a date. Unless `with_data`, it does not get the night's `data`."""
    command = JOBS[schedule.file.job]
    data = {command.data_option: schedule.data_path(date)} if schedule.file.data and with_data else {}
    return schedule.job_settings(command.settings, date, run=model, out=schedule.file.out, **data)


class NightAttempt:
    """An attempt at one date with one model."""

    def __init__(self, store: NightStore, schedule: Schedule, date: datetime.date, model: ServingModel) -> None:
        self._store, self._schedule, self._date, self._model = store, schedule, date, model
        self._name = schedule.file.job
        self._command: NightlyJob = JOBS[self._name]
        self._options = night_settings(schedule, date, model.folder, with_data=not model.took_data)

    def fingerprint(self) -> str:
        """Return the fingerprint of the job, its model, options and files. Raise `NoInput` if an input has no file."""
        return fingerprints.digest(self._name, self._model.fingerprint, self._hashed_options(), self._file_versions())

    def run(self, fingerprint: str, step: JobStep = JobStep.WHOLE) -> NightStatus:
        """Run the night, and return whether it was published or stopped.

        Args:
            fingerprint: The night's, from before its input was read.
            step: Which part to run. The submit step ends by raising `JobSubmitted`.
        """
        store, outputs = self._store, self._command.outputs
        is_renewed = self._model.folder != self._schedule.model_folder()
        options, left_out = self._command.for_renewed_model(self._options) if is_renewed else (self._options, [])
        draft = self._submitted_draft(fingerprint) if step is JobStep.COLLECT else None
        try:
            with store.new_attempt(self._date, self._name, self._options, outputs, step, draft) as job:
                if step is JobStep.SUBMIT:
                    job.write(SUBMITTED, fingerprint)
                profile, ids = self._command.run(job, options)
                assert profile and profile.redacted
                fingerprints.require_unchanged(fingerprint, self.fingerprint())
                night = self._measure(job, fingerprint, profile, ids)
                night, status = self._apply_gates(night)
                store.write_record(job, dataclasses.replace(night, profile=profile.redacted), outputs)
        except _NightStopped as stopped:
            return stopped.status

        name = "/".join(job.out.split("/")[-2:])
        if not store.read_whole(name):
            raise NotReady("Another run is publishing the same job. Run again.")
        message = f"Published {name}. {job.record.verdict.splitlines()[0]} {self._model.promotion}"
        return dataclasses.replace(status, message=message.strip(), warnings=[*status.warnings, *left_out])

    def _submitted_draft(self, fingerprint: str) -> str:
        """Return the newest draft that a job was submitted for with this fingerprint."""
        pattern = f"{glob.escape(self._store.path(DRAFT.format(self._date)))}-*/{SUBMITTED}"
        for path in sorted((file.path for file in storage.matching(pattern)), reverse=True):
            if storage.read(path).decode() == fingerprint:
                return self._store.path(path.split("/")[-2])
        raise UsageError("No job was submitted for this input and model. Run the submit step again.")

    def _measure(self, job: Job, fingerprint: str, profile: DataProfile, ids: IdSample | None) -> NightRecord:
        """Return the record of a finished job, with all that the gates compare."""
        command, options, scale = self._command, self._options, self._model.fingerprint
        # The paths hold the date, so only whether each input is given counts among the options.
        hashed = self._hashed_options()
        hashed |= {name: bool(hashed[name]) for name in command.table_options if name in hashed}
        options_digest = fingerprints.digest(hashed)
        night = NightRecord(
            date=self._date,
            job=self._name,
            fingerprint=fingerprint,
            model=self._model.folder,
            scale=fingerprints.digest(scale, options_digest) if command.scores_follow_options else scale,
            schema=command.output_schema(job),
            counts=command.counts(job, options),
            profile=profile,
            inputs=fingerprints.digest(self._file_versions()),
            options=options_digest,
            ids=ids,
            delivery=arrival.measure_delivery(self._schedule, self._date),
        )
        if not (data := getattr(options, command.data_option)):
            return night
        table, features = job.tables.adopt(Table.from_path(data)), command.features(options)
        return dataclasses.replace(
            night,
            schema=night.schema | input_schema(table, features),
            other_columns=sorted({*map(normalize_name, table.header())} - {*map(normalize_name, features)}),
            amounts=command.typical_amounts(table, options),
            content=_content_digest(table, profile) if features else "",  # whom to serve need not change
        )

    def _apply_gates(self, night: NightRecord) -> tuple[NightRecord, NightStatus]:
        """Return the night with the gates' findings, and its status. Raise `_NightStopped` if one stops it."""
        earlier, damaged = self._neighbours()
        accept = {*self._schedule.file.accept, *self._accepted_before(night)}
        findings = [
            *apply_accept(gates.check_history(damaged, earlier), accept),
            *gates.check_night(night, earlier, self._command.training_profile(self._options), accept),
        ]
        status = NightStatus(
            state="published",
            date=self._date,
            warnings=[finding.message for finding in findings if finding.level == "warn"],
            rows=next(iter(night.counts.values())),
            mean_score=night.profile.redacted.mean if night.profile.redacted else None,
            drift=gates.largest_drift(night, earlier),
        )
        if stops := stops_among(findings):
            message = f"Not published. {stop_message(stops)}"
            raise _NightStopped(dataclasses.replace(status, state="stopped", message=message))
        return dataclasses.replace(night, findings=findings), status

    def _neighbours(self) -> tuple[list[NightRecord], list[str]]:
        """Return the nights before this one, nearest first, and the paths of their records that cannot be read.

        A backfill that has no earlier night is compared with those after it.
        """
        history = self._store.history()
        before = [name for date, name in reversed(history.items()) if date < str(self._date)]
        after = [name for date, name in history.items() if date > str(self._date)]
        names = (before or after)[: gates.COMPARED_NIGHTS]
        nights = dict(self._store.records(names))
        if unread := [name for name in names if name not in nights]:
            kept = self._store.history().values()  # retention may have taken some since they were listed
            unread = [name for name in unread if name in kept]
        return [night for night in nights.values() if night.job == self._name], [*map(self._store.record_path, unread)]

    def _accepted_before(self, night: NightRecord) -> set[str]:
        """Return the gates that were overruled for these very files. Otherwise a rollback could not publish them."""
        name = self._store.last_by_date().get(str(self._date))
        published = self._store.read(name) if name else None
        if not published or published.inputs != night.inputs:
            return set()
        # That all scores are equal was accepted of that model, and not of any.
        return published.accepted if published.scale == night.scale else published.accepted - {"constant"}

    def _hashed_options(self) -> dict[str, Any]:
        return fingerprints.hashed_options(self._options, UNHASHED_OPTIONS)

    def _file_versions(self) -> list[fingerprints.FileVersion]:
        paths = filter(None, (getattr(self._options, name) for name in self._command.table_options))
        return fingerprints.file_versions(file for path in paths for file in fingerprints.input_files(str(path)))


def _content_digest(table: Table, profile: DataProfile) -> str:
    """Return a fingerprint that a copy of the data shares. The sizes tell a large table with few changes from one."""
    sketches = {name: dataclasses.replace(sketch, unseen=0) for name, sketch in profile.features.items()}
    return fingerprints.digest([file.size for file in table.files], sketches)
