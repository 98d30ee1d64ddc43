"""`uplift score`: predict the uplift of new rows, and stop if the drift gates find them corrupted.

It makes one pass over the rows, so it has no ingest stage. `uplift target` opens and gates its rows with the same
functions, and a night runs `score_stages` with gates of its own.
"""

from collections.abc import Collection, Sequence

from liftline import progress
from liftline.artifacts.prepared import ModelCard, read_model_card
from liftline.artifacts.record import SCORES
from liftline.config.settings import validate_accepted
from liftline.errors import UsageError, quote_names
from liftline.ingest.formats.names import normalize_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.pipelines.scoring import score_table
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result
from liftline.stats.common.drift import DataProfile
from liftline.uplift import drift_gates
from liftline.uplift.drift_profile import read_training_profile
from liftline.uplift.reasons import read_reference, reason_columns
from liftline.uplift.score_ranges import score_range_columns
from liftline.uplift.scores import RowIdentity, ScoringSummary, score_columns
from liftline.uplift.settings import ApplyModelSettings, ScoreSettings

OUTPUTS = (SCORES,)


def score(options: ScoreSettings) -> Result:
    """Score every row with a run's model, and publish the scores if the rows pass the gates."""
    with start_job("uplift score", options.out, options, OUTPUTS) as job:
        apply_drift_gates(job, options, score_stages(job, options).profile)
    return Result(options.out)


def score_stages(job: Job, options: ScoreSettings, tally_ids: bool = False) -> ScoringSummary:
    """Score the rows in a job that is already open, such as a night's, and return their totals for the gates."""
    model, card, table = open_scoring_inputs(job, options)
    written = [*score_columns(card.labels, card.guardrails), *score_range_columns(card.labels)]
    identity = row_identity(table, card, options.id, options.keep, [*written, *reason_columns(options.explain)])
    reference = None
    if options.explain:
        first_rows = Preview.from_table(table, [feature.name for feature in card.features]).batches
        reference = read_reference(model, card, first_rows)

    with progress.stage("score"):
        summary = score_table(
            job.engine, table, model, job.path(SCORES), identity, options.explain, reference, tally_ids
        )

    record_scoring(job, summary)
    job.record.rows["read"] = summary.rows
    job.record.verdict = _verdict(summary)
    if reference and reference.borrowed:
        job.record.verdict += (
            f" The model keeps no values of {quote_names(reference.borrowed)}, so for those the reasons compare a row "
            "with the first rows that were scored."
        )
    return summary


def open_scoring_inputs(job: Job, options: ApplyModelSettings) -> tuple[str, ModelCard, Table]:
    """Return the model's folder, its card, and the table to score, with the features' types declared."""
    validate_accepted(options.accept)
    model = job.open_model(options.run)
    card = read_model_card(model)
    columns = [*filter(None, [card.id]), *(feature.name for feature in card.features)]
    return model, card, job.tables.open(options.data, columns=columns).with_types(card.features)


def row_identity(
    table: Table, card: ModelCard, id_option: str | None, keep: Sequence[str], taken: Collection[str]
) -> RowIdentity:
    """Return the columns that identify new rows in an output. Raise `UsageError` if they lack the id or a feature.

    Args:
        table: The new rows.
        card: That of the model that will score them.
        id_option: The id column, empty for none, or None for the model's.
        keep: Other columns to copy, which may be wildcards.
        taken: The names of the output's own columns.
    """
    if id_option is None and card.id and normalize_name(card.id) not in map(normalize_name, table.header()):
        raise UsageError(
            f"{table.files[0].name} has no column {card.id!r}, which is the run's id. "
            "Name the id column with --id, or pass --id '' to identify rows by file and number."
        )
    Preview.from_table(table, [feature.name for feature in card.features])  # raises for a feature that is missing
    return RowIdentity.from_table(table, card.id if id_option is None else id_option, table.expand(keep), taken)


def record_scoring(job: Job, summary: ScoringSummary) -> None:
    """Put the counts of a scoring job in the record."""
    job.record.rows["scored"] = summary.rows
    job.record.unseen = {name: count for name, count in summary.unseen.items() if count}


def apply_drift_gates(job: Job, options: ApplyModelSettings, profile: DataProfile | None) -> None:
    """Raise `UsageError` unless the scored rows pass the gates, and add the gates' warnings to the verdict."""
    assert profile
    findings = drift_gates.check_segment(profile, read_training_profile(job.open_model(options.run)))
    findings = drift_gates.apply_accept(findings, options.accept)
    if stops := drift_gates.stops_among(findings):
        raise UsageError(drift_gates.stop_message(stops))
    job.record.verdict = "\n".join([job.record.verdict, *(finding.message for finding in findings)])


def _verdict(summary: ScoringSummary) -> str:
    verdict = f"Scored {summary.rows:,} {'row' if summary.rows == 1 else 'rows'}."
    unseen = ", ".join(f"{count:,} in {name!r}" for name, count in summary.unseen.items() if count)
    return f"{verdict} Rows with a category that training did not see: {unseen}." if unseen else verdict
