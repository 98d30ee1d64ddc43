"""One command at work: the frame in which its stages run.

A command opens a job, calls its stages from top to bottom, and leaves the block:

    with start_job("uplift prepare", options.out, options, OUTPUTS) as job:
        table = job.tables.open(options.data)
        table = job.ingest(table, columns)
        checks = check_trial(job.engine, table, trial, features)
        manifest = prepare_trial(job.engine, table, checks, job.path(PREPARED))
        job.record.rows |= checks.rows
        job.write_report(build_report(checks, job.record))
    return Result(options.out)

A stage is a function that takes what it needs, such as the engine, a table or a path, and returns its result. It
never sees the job. All that the block writes goes to a draft, which is published if the block succeeds, and deleted
if it does not. Whatever can be refused without work is refused before the block starts.
"""

import contextlib
import shlex
import tempfile
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from liftline import progress, storage
from liftline.artifacts.csv_tables import CommandReport
from liftline.artifacts.prepared import MODEL_CARD
from liftline.artifacts.publishing import RECORD
from liftline.artifacts.record import MODEL, TRAINER_OUTPUTS, RunRecord, model_folder, output_of, read_record
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.config.options import fields, option_names
from liftline.config.settings import ExecutionSettings, ExportOptions, TrainerSettings
from liftline.errors import Failure, UsageError, quote_names
from liftline.ingest.table import Table
from liftline.pipelines.ingest import ingest_table
from liftline.runtime import dry_run, training
from liftline.runtime.dry_run import DryRunFinished
from liftline.runtime.engine import Engine, JobStep, JobSubmitted, JobUnfinished
from liftline.runtime.folder import OutputFolder
from liftline.runtime.runners import Runner
from liftline.runtime.table_io import REJECTS, TableIO
from liftline.runtime.workers import current_pool
from liftline.storage.beam_filesystems import require_known_scheme

RESUMABLE_COMMANDS = ("uplift run", "recs run")  # those whose work a `train` command can finish


@contextlib.contextmanager
def start_job(
    command: str,
    out: str,
    settings: ExecutionSettings,
    outputs: Collection[str],
    *,
    follows: str = "",
    same: type | None = None,
    draft: str | None = None,
    step: JobStep = JobStep.WHOLE,
) -> Iterator["Job"]:
    """Yield a command's job, and publish its results in `out` if the block succeeds.

    Args:
        command: The command's name, such as `uplift run`.
        out: The folder for the results.
        settings: The command's options.
        outputs: The files and folders that the block may write.
        follows: An earlier command whose results in `out` may be replaced without `--overwrite`.
        same: The settings in which that command must have had the same values as this one.
        draft: The folder for the draft, from a caller that has made up `out` too, and so needs no lock.
        step: Which part of the command this process runs.
    """
    job = Job(command, out, settings, draft, step)
    earlier = job.folder.earlier
    continues = earlier is not None and earlier.command == follows and _has_same_settings(earlier, job.record, same)
    if continues and earlier and earlier.format_version == FORMAT_VERSION:
        job.followed = earlier
    with job.publishing(outputs, continues):
        yield job


@contextlib.contextmanager
def resume_job(
    command: str, run: str, settings: ExecutionSettings, outputs: Collection[str], kept: Collection[str]
) -> Iterator["Job"]:
    """Yield the job of a `train` command, which finishes a prepared run and carries its record on.

    Args:
        command: The command's name, such as `uplift train`.
        run: The prepared run's folder, which gets the results too.
        settings: The command's options.
        outputs: The files and folders of the finished run.
        kept: Those of them that `prepare` wrote, and that stay as they are.
    """
    job = Job(command, run, settings)
    with job.finishing(outputs, kept):
        yield job


class Job:
    """What a command has to work with. `start_job` and `resume_job` make one.

    Attributes:
        settings: The command's options.
        engine: Runs the Beam jobs of its stages.
        tables: Opens its input tables.
        record: Becomes run.json. The command adds its counts to it.
        folder: The output folder, with the draft.
        followed: The record of the earlier command that this one follows, if its results may be used again.
        beam_jobs: For a dry run's plan, the names of the jobs, if the options make them others than the usual ones.
    """

    def __init__(
        self,
        command: str,
        out: str,
        settings: ExecutionSettings,
        draft: str | None = None,
        step: JobStep = JobStep.WHOLE,
    ) -> None:
        runner = Runner(settings.runner, settings.beam_args)
        self.settings = settings
        self.engine = Engine("", runner, command, settings.dry_run, step)
        self._plan = training.check(out, settings) if isinstance(settings, TrainerSettings) else []
        require_known_scheme(out)
        self.engine.require_reachable(out)
        runner.check(out)
        if isinstance(settings, TrainerSettings) and not settings.dry_run:
            training.check_access(settings)

        self._given_out, self._is_offline = out, settings.dry_run and not storage.is_local(out)
        self.folder = OutputFolder(tempfile.mktemp()) if self._is_offline else OutputFolder(out, draft)
        self.record = RunRecord(command=command, settings=_recorded_settings(settings))
        self.tables = TableIO(settings, self.record, self.folder, self.engine)
        self.engine.work, self.engine.after_job = self.scratch("beam"), self.tables.count_rejects
        self.engine.input_bytes = lambda: sum(file.size for file in self.record.inputs)
        self.followed: RunRecord | None = None
        self.beam_jobs: Sequence[str] = ()
        self._is_resumable = draft is None and command in RESUMABLE_COMMANDS
        self._ingests = False

    @property
    def out(self) -> str:
        """The folder in which the results will be published."""
        return self.folder.path

    def path(self, name: str = "") -> str:
        """Return where to write the output `name`: its place in the draft."""
        return storage.join(self.folder.draft, name)

    def scratch(self, name: str) -> str:
        """Return a path for working files, which the workers can reach and which is never published."""
        return self.folder.scratch(name)

    def write(self, name: str, content: str) -> None:
        """Write the output `name`."""
        storage.write(self.path(name), content)

    def sizes(self, outputs: Collection[str]) -> dict[str, int]:
        """Return the size of each file that has been written for `outputs`."""
        return {name: size for name, size in storage.sizes(self.path()).items() if output_of(name) in outputs}

    def open_model(self, run: str) -> str:
        """Return the model folder that the option RUN stands for."""
        self.engine.require_reachable(run)
        self.engine.model = model_folder(run, self.record.product)
        return self.engine.model

    def ingest(
        self, table: Table, columns: Sequence[str], optional: Sequence[str] = (), verbatim: Iterable[str | None] = ()
    ) -> Table:
        """Parse a table's text files and workbooks once, and return the table that reads the typed copy.

        A command calls it if it passes over the table more than once. Typed files are returned as they are.

        Args:
            table: With the types of its columns declared.
            columns: All that any later pass reads.
            optional: Other columns, to copy from the files that have them.
            verbatim: Columns whose stored text is needed, although they may be declared as numbers too.
        """
        if self.tables.has_placeholders:
            self.engine.notes.append("Note: Text files or workbooks would first be parsed by one more job, ingest.")
        if table.is_typed or self.engine.step is not JobStep.WHOLE:  # a command that is split has only one job
            return table
        self._ingests = True
        if self.settings.dry_run:  # the next job reads the same without the copy, and says more of the command
            return table
        with progress.stage("ingest"):
            folder = self.scratch(f"ingest-{uuid.uuid4().hex[:8]}")
            return ingest_table(self.engine, table, columns, folder, optional, verbatim)

    def train(self, prepared: str, result_type: Any, settings: TrainerSettings | None = None) -> Any:
        """Train a model on a prepared folder, into the draft, and return what the training task reports.

        If training on Vertex AI fails, the prepared run is published, since its Beam jobs have been paid for.

        Args:
            prepared: The folder with the trainer's input.
            result_type: The type of what the task reports.
            settings: The options for training, if not the command's as they were given.
        """
        options = settings or self.settings
        assert isinstance(options, TrainerSettings)
        if options.dry_run:
            raise DryRunFinished(["Note: the Beam job was not built, since it needs the trained model."])
        if self.record.product == "recs":  # its trainer may need all of the machine's memory
            current_pool().make_room()
        self.engine.model = self.path(MODEL)
        with progress.stage("train"):
            try:
                return training.train(prepared, self.path(), options, result_type)
            except Failure as error:
                if options.trainer == "local" or not self._is_resumable:
                    raise
                finish = shlex.join(["liftline", self.record.product, "train", self._publish_prepared()])
                advice = f"The prepared run was kept. Finish it with `{finish}` and your options for training."
                raise type(error)(f"{error} {advice}") from error

    def write_report(self, report: CommandReport) -> None:
        """Record the verdict, and write the report with the tables behind it."""
        self.record.verdict = "\n".join(report.verdict)
        for name, content in report.files().items():
            self.write(name, content)

    @contextlib.contextmanager
    def publishing(
        self, outputs: Collection[str], continues: bool = False, kept: Collection[str] = ()
    ) -> Iterator[None]:
        """Publish whichever of `outputs` the block writes, if it succeeds. See `OutputFolder.claim`."""
        with self.folder.drafting(), progress.timed_in(self.record.timings):
            self.folder.claim(self.tables.claim(outputs, kept), self.settings.overwrite, continues, kept)
            try:
                self._watch_runs()
                yield
            except DryRunFinished as finished:
                raise self._dry_run_finished(finished.lines) from None
            except storage.Offline as offline:
                raise self._dry_run_finished([dry_run.unbuilt_note(str(offline))]) from None
            except (JobSubmitted, JobUnfinished):
                self.folder.keeps_draft = True
                raise
            except Exception:
                self.tables.require_unchanged()  # an input that was rewritten can look like any other fault
                raise
            self.tables.conclude()
            self.folder.publish(self.record)
            self.tables.export()

    def finishing(self, outputs: Collection[str], kept: Collection[str]) -> contextlib.AbstractContextManager[None]:
        """Return `publishing` for a prepared run, once its `kept` outputs are found whole and its record taken over."""
        if self._is_offline:
            raise self._dry_run_finished([dry_run.unbuilt_note(self._given_out)])
        earlier, prepare = read_record(self.out, self.record.product), f"{self.record.product} prepare"
        if not all(map(self.folder.has, kept)):
            raise UsageError(f"{self.out} is not prepared. Run `liftline {prepare}` first.")
        recorded = {name for name in earlier.written_files(self.out) if output_of(name) in kept}
        if lost := recorded - set(storage.files_in(self.out, kept)):
            raise UsageError(f"{self.out} has lost {quote_names(sorted(lost))}. Run `liftline {prepare}` again.")
        given = {name: value for name, value in self.record.settings.items() if value is not None}
        self.record.settings = self.record.settings | earlier.settings | given
        self.record.rows, self.record.timings = dict(earlier.rows), dict(earlier.timings)
        self.tables.resume(earlier)
        return self.publishing(outputs, earlier.command == prepare, [*kept, REJECTS] if earlier.rejects else kept)

    def _watch_runs(self) -> None:
        """Watch the runs that the options name. One that is replaced meanwhile would give a mix of two models."""
        for field in fields(self.settings):
            if field.metadata["metavar"] == "RUN" and (run := getattr(self.settings, field.name)):
                paths = [storage.join(storage.absolute(run), name) for name in (RECORD, MODEL_CARD)]
                present = [] if self.settings.dry_run else filter(storage.exists, paths)
                self.tables.watch([file for path in present for file in storage.find(path)])

    def _publish_prepared(self) -> str:
        """Publish the draft as `prepare` would have, and return the run's folder."""
        self.tables.conclude()
        self.record.command = f"{self.record.product} prepare"
        for name in TRAINER_OUTPUTS:
            storage.remove(self.path(name))
        if self.record.product == "uplift":  # only its `train` reads the input again
            self.tables.keep_copies()
        folder = self.folder
        if folder.earlier and MODEL in folder.earlier.outputs:  # an untrained run must not replace a trained one
            folder = OutputFolder(storage.join(folder.path, f"untrained-{uuid.uuid4().hex[:8]}"), folder.draft)
            folder.claim(self.folder.outputs, overwrite=False, continues=False)
        folder.publish(self.record)
        return folder.path

    def _dry_run_finished(self, lines: Sequence[str]) -> DryRunFinished:
        """Return the end of a dry run, with `lines` set among all that the job knows of the plan."""
        outline = dry_run.describe_command(self.record.command, self.engine.runner.kind, self._ingests, self.beam_jobs)
        return DryRunFinished([*outline, *self._plan, *lines, *dict.fromkeys(self.engine.notes)])


def _has_same_settings(earlier: RunRecord, record: RunRecord, settings: type | None) -> bool:
    """Return whether two commands had the same values in `settings`, but for where they ran and wrote."""
    if settings is None:
        return True
    names = option_names(settings) - option_names(ExecutionSettings) - option_names(ExportOptions) - {"out"}
    defaults = {field.name: _recorded_value(field.default) for field in fields(settings)}  # of options added since
    return all((defaults | earlier.settings).get(name) == record.settings[name] for name in names)


def _recorded_settings(settings: ExecutionSettings) -> dict[str, Any]:
    """Return the options as run.json keeps them. Beam's are left out, since they may hold secrets."""
    return {name: _recorded_value(value) for name, value in vars(settings).items() if name != "beam_args"}


def _recorded_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value if isinstance(value, str | int | float | None) else "<table>"
