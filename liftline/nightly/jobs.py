"""The commands that a night can run, and how to measure a finished one for the gates.

To let a night run another command, add a `NightlyJob` to `JOBS`, and its name to `JobFile.job`.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from liftline import storage
from liftline.artifacts.click_files import read_recs_card
from liftline.artifacts.prepared import read_model_card
from liftline.config.options import Data, fields
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.preview import IdList, Preview
from liftline.ingest.table import Table
from liftline.nightly import gates
from liftline.nightly.store import IdSample
from liftline.recs.commands import recommend
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving.settings import RecommendSettings
from liftline.runtime.engine import JobUnfinished
from liftline.runtime.job import Job
from liftline.stats.common import disclosure
from liftline.stats.common.drift import ColumnSketch, DataProfile
from liftline.threads import map_ahead
from liftline.uplift.commands import score, target
from liftline.uplift.drift_gates import MIN_GATED_ROWS
from liftline.uplift.drift_profile import PROFILE_ROWS, build_profile, read_training_profile
from liftline.uplift.repeated_ids import SAMPLED_IDS
from liftline.uplift.settings import ApplyModelSettings, ScoreSettings
from liftline.uplift.targeting.campaign import parse_campaign
from liftline.uplift.targeting.held_out_sample import HeldOutTable, stored_name
from liftline.uplift.targeting.settings import TargetSettings

WEIGHTS = "variables/variables.index"  # in an uplift model's folder

C = TypeVar("C")


class JobSummary(NamedTuple):
    """What a night's workers measured: the profile of what they scored and, if that is gated, how often ids repeat."""

    profile: DataProfile | None
    ids: IdSample | None = None


class NightlyJob(abc.ABC):
    """A command as a night runs it. Each method takes the `options` of that command, whose `run` is the model.

    Attributes:
        settings: The class of its options.
        data_option: The option that the job file's `data` stands for.
        outputs: The files and folders that it may write.
        written_rows: For each folder of Parquet files, the count in run.json that its rows must add up to.
        gated_counts: The counts in run.json that should be steady from night to night, with what they count.
        scores_follow_options: Whether a change of options, and not only of the model, changes the scores' distribution.
    """

    settings: ClassVar[type]
    data_option: ClassVar[str] = "data"
    outputs: ClassVar[Collection[str]]
    written_rows: ClassVar[Mapping[str, str]]
    gated_counts: ClassVar[Mapping[str, str]]
    scores_follow_options: ClassVar[bool] = False

    @property
    def table_options(self) -> list[str]:
        """The options that name input tables."""
        return [field.name for field in fields(self.settings) if field.type is Data]

    @abc.abstractmethod
    def validate(self, options: Any, name: str) -> None:
        """Raise `UsageError` if the model does not suit the job `name`, or its options.

        A damaged model is no mistake in the job file. It stops the night instead, which tells monitoring.
        """

    @abc.abstractmethod
    def run(self, job: Job, options: Any) -> JobSummary:
        """Run the command's stages."""

    @abc.abstractmethod
    def training_profile(self, options: Any) -> DataProfile:
        """Return the baseline of a first night."""

    def for_renewed_model(self, options: Any) -> tuple[Any, list[str]]:
        """Return the options without those that a model which a night made cannot serve, and a warning for each."""
        return options, []

    def features(self, options: Any) -> list[str]:
        """Return the columns of the night's data that the model reads."""
        return []

    def counts(self, job: Job, options: Any) -> dict[str, int]:
        """Return the finished job's counts for the `rows` gate. The first is the night's size."""
        return {what: job.record.rows[name] for name, what in self.gated_counts.items() if name in job.record.rows}

    def typical_amounts(self, table: Table, options: Any) -> dict[str, float]:
        """Return the typical size of each column of money in the night's data."""
        return {}

    def output_schema(self, job: Job) -> dict[str, str]:
        """Return the types of the output's columns. Raise `JobUnfinished` unless every row has been written."""
        schema = {}
        for folder, count in self.written_rows.items():
            sizes = storage.sizes(job.path(folder))
            files = [(job.path(f"{folder}/{name}"), size) for name, size in sizes.items() if "/" not in name]
            footers = list(map_ahead(_parquet_footer, files, storage.concurrency(job.path(folder))))
            written, expected = sum(footer.num_rows for footer in footers), job.record.rows[count]
            if written != expected:
                raise JobUnfinished(
                    f"The job has written {written:,} of {expected:,} rows to {folder}/. "
                    "Let it finish, or run it again."
                )
            for field in footers[0].schema.to_arrow_schema() if footers else ():
                schema[f"the column {field.name!r} of {folder}/"] = str(field.type)
        return schema


class _UpliftJob(NightlyJob):
    """What the jobs with an uplift model share."""

    def validate(self, options: ApplyModelSettings, name: str) -> None:
        _refuse_other_product(options.run, name, read_model_card, read_recs_card)

    def training_profile(self, options: ApplyModelSettings) -> DataProfile:
        return read_training_profile(options.run)

    def features(self, options: ApplyModelSettings) -> list[str]:
        return [feature.name for feature in read_model_card(options.run).features]


class _ScoreJob(_UpliftJob):
    settings = ScoreSettings
    outputs = score.OUTPUTS
    written_rows: ClassVar = {"scores": "scored"}
    gated_counts: ClassVar = {"scored": "rows"}

    def run(self, job: Job, options: ScoreSettings) -> JobSummary:
        summary = score.score_stages(job, options, tally_ids=True)
        if summary.ids is None:
            return JobSummary(summary.profile)
        sampled = min(summary.ids.rows, SAMPLED_IDS)
        return JobSummary(summary.profile, IdSample(sampled, round(sampled * (1 - summary.ids.distinct_share))))


class _TargetJob(_UpliftJob):
    settings = TargetSettings
    outputs = target.OUTPUTS
    written_rows: ClassVar = {"targets": "treated", "assignments": "randomised"}
    gated_counts: ClassVar = {"scored": "rows", "eligible": "eligible units", "treated": gates.TARGETED}

    def validate(self, options: Any, name: str) -> None:
        super().validate(options, name)
        if (card := _card_or_none(read_model_card, options.run)) and storage.exists(storage.join(options.run, WEIGHTS)):
            parse_campaign(options, card, options.run)

    def run(self, job: Job, options: TargetSettings) -> JobSummary:
        return JobSummary(target.target_stages(job, options))

    def for_renewed_model(self, options: TargetSettings) -> tuple[TargetSettings, list[str]]:
        """Leave out `compare` if the model has no held-out rows with that column, rather than withhold the list."""
        if not (name := options.compare):
            return options, []
        if (rows := HeldOutTable.from_model(options.run, [name])) and stored_name(rows.columns, name):
            return options, []
        warning = f"The list was not compared with {name!r}, since the retrained model has no held-out rows with it."
        return dataclasses.replace(options, compare=None), [warning]

    def counts(self, job: Job, options: TargetSettings) -> dict[str, int]:
        counts = super().counts(job, options)
        if options.suppress is not None:
            counts[gates.SUPPRESSED] = job.record.rows["suppressed"]
        return counts

    def typical_amounts(self, table: Table, options: TargetSettings) -> dict[str, float]:
        """Take each column's median size from the first rows of the files, which is enough to tell its unit."""
        names = parse_campaign(options, read_model_card(options.run), options.run).columns
        batches = Preview.from_table(table.with_types(numbers=names), names).batches if names else []
        medians = {}
        for name in names:
            sizes = np.abs(np.concatenate([values.numbers(batch, name) for batch in batches]))
            if len(sizes := sizes[sizes > 0]) >= MIN_GATED_ROWS:
                medians[name] = disclosure.round_significant(np.median(sizes), 2)
        return medians


class _RecommendJob(NightlyJob):
    settings = RecommendSettings
    data_option = "users"
    outputs = recommend.OUTPUTS
    written_rows: ClassVar = {"lists": "listed"}
    gated_counts: ClassVar = {
        "users_served": "users",
        "listed": gates.LISTED,
        "candidates_rows": "candidates",
        "exclude_rows": gates.EXCLUSIONS,
    }
    scores_follow_options = True  # a list's length and its catalogue decide which scores are in it

    def validate(self, options: RecommendSettings, name: str) -> None:
        _refuse_other_product(options.run, name, read_recs_card, read_model_card)
        if card := _card_or_none(read_recs_card, options.run):
            recommend.check_options(options, card)

    def run(self, job: Job, options: RecommendSettings) -> JobSummary:
        """Write the lists, and profile their scores and the share of users that the model does not know."""
        recommend.recommend_stages(job, options)
        if not job.record.rows["listed"]:
            raise UsageError("Every list is empty: no item is left to list for any of the users.")
        sample = storage.sample_parquet(storage.find(job.path("lists")), ["score"], PROFILE_ROWS * options.k)
        users = job.record.rows["users_served"]
        features = {"user": ColumnSketch(users, unseen=job.record.rows["fallback_users"] / users)}
        profile = build_profile(lambda _: features, {"score": sample["score"]}, np.arange(len(sample)) // options.k)
        scores = {"score": profile.scores["score"].with_effective_size(users)}
        return JobSummary(dataclasses.replace(profile, scores=scores))

    def training_profile(self, options: RecommendSettings) -> DataProfile:
        """Expect many new users. Only nearly all being new suggests that their ids are spelled differently."""
        return DataProfile({"user": ColumnSketch(PROFILE_ROWS, unseen=0.5)}, {})

    def counts(self, job: Job, options: RecommendSettings) -> dict[str, int]:
        """Add the lengths of `items` and `margins`, in items that the model knows, since only those can be listed."""
        counts, model = super().counts(job, options), ModelFolder(options.run)
        if options.items is not None:
            table = job.tables.adopt(Table.from_path(options.items), "items", [model.card.item])
            ids = IdList.from_table(table, [model.card.item, "item"], lambda _: True)
            keys = (values.keys(batch, ids.column).drop_null() for batch in ids.table.batches([ids.column]))
            indices = np.unique(np.concatenate([np.empty(0, int), *map(model.items.indices, keys)]))
            counts[gates.CATALOGUE] = int((indices >= 0).sum())
        if options.margins is not None:
            counts[gates.MARGINS] = model.card.items - job.record.rows["items_without_margin"]
        return counts


JOBS: dict[str, NightlyJob] = {
    "uplift score": _ScoreJob(),
    "uplift target": _TargetJob(),
    "recs recommend": _RecommendJob(),
}


def input_schema(table: Table, columns: list[str]) -> dict[str, str]:
    """Return what each column holds in the files, in words. Files of one night may differ in that."""
    batches = Preview.from_table(table, columns).stored_batches
    families = {name: {_type_family(batch[name]) for batch in batches} - {""} for name in columns}
    return {f"the column {name!r}": " and ".join(sorted(held)) for name, held in families.items() if held}


def _type_family(column: pa.Array) -> str:
    """Return text, dates, lists or numbers, or nothing for a blank column, whose type says nothing."""
    if column.null_count == len(column):
        return ""
    kind = values.to_plain(column[:0]).type
    if values.is_text(kind):
        return "text"
    return "dates" if pa.types.is_temporal(kind) else "lists" if pa.types.is_nested(kind) else "numbers"


def _parquet_footer(path_and_size: tuple[str, int]) -> pq.FileMetaData:
    with storage.open_input(*path_and_size) as file:
        return pq.read_metadata(file)


def _refuse_other_product(
    model: str, job: str, read_own_card: Callable[[str], object], read_other_card: Callable[[str], object]
) -> None:
    own, other = _card_or_none(read_own_card, model), _card_or_none(read_other_card, model)
    if other and not own:
        raise UsageError(f"The model in {model} is not one for `{job}`.")


def _card_or_none(read_card: Callable[[str], C], model: str) -> C | None:
    try:
        return read_card(model)
    except UsageError:
        return None
