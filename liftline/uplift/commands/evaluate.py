"""`uplift evaluate`: the uplift curves of anyone's scores, on a trial that passes its checks.

An observational study has no arms that can be compared as they are. So the stages of `uplift run` first cross-fit its
outcomes and propensities, and the curves are of the AIPW scores that those give. The model is not kept.
"""

from liftline import progress
from liftline.artifacts.prepared import EpochLosses
from liftline.artifacts.record import HELD_OUT, MODEL, PREPARED, REPORT_FILES
from liftline.config.options import build_settings, option_names
from liftline.errors import UsageError
from liftline.ingest.preview import Preview
from liftline.pipelines.uplift import evaluate_scores, evaluate_study
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result
from liftline.uplift.checks.other_columns import select_other_columns
from liftline.uplift.commands.run import check_and_prepare
from liftline.uplift.commands.trial_inputs import declare_trial, declare_trial_types, with_segment_columns
from liftline.uplift.report import UpliftReport
from liftline.uplift.settings import UpliftEvaluateSettings, UpliftRunSettings

OUTPUTS = (*REPORT_FILES, "curve.csv")


def evaluate(options: UpliftEvaluateSettings) -> Result:
    """Check a trial or an observational study, and compare the curves of its scores."""
    with start_job("uplift evaluate", options.out, options, OUTPUTS) as job:
        report = _evaluate_study(job, options) if options.observational else _evaluate_trial(job, options)
        job.write_report(report.render(job.record))
    return Result(options.out)


def _evaluate_trial(job: Job, options: UpliftEvaluateSettings) -> UpliftReport:
    """Check a trial with the scores as its features, and evaluate them."""
    if options.features:  # no error, since a --config file that `run` shares has them
        progress.say("--features is not used, since this is evaluated as a trial. Add --observational if it is none.")
    table, trial = job.tables.open(options.data), declare_trial(options)
    scores = table.expand(options.score, trial.columns)
    trial = with_segment_columns(table, trial, (), options.categorical)
    table, columns = declare_trial_types(table, trial, scores=scores), [*trial.columns, *scores]
    Preview.from_table(table, columns)  # a missing column is refused before any job
    others = select_other_columns(table, columns)

    table = job.ingest(table, [*columns, *trial.segments], others, verbatim=trial.label_columns)
    evaluated = evaluate_scores(job.engine, table, trial, scores, others)

    checks, evaluation = evaluated.checks, evaluated.evaluation
    assert checks
    job.record.rows |= checks.rows
    return UpliftReport(checks, evaluation.metrics, evaluation.curves, own_model=False)


def _evaluate_study(job: Job, options: UpliftEvaluateSettings) -> UpliftReport:
    if not options.features:
        raise UsageError("--observational needs --features: the columns that bore on who was treated.")
    shared = option_names(UpliftRunSettings) & vars(options).keys()
    run_options = build_settings(UpliftRunSettings, {name: getattr(options, name) for name in shared})
    table, checks = check_and_prepare(job, run_options, scores=options.score)
    job.train(job.path(PREPARED), list[EpochLosses], run_options)

    scores = table.expand(options.score, checks.trial.columns)
    aipw, evaluation = evaluate_study(job.engine, table, checks, scores, job.path(MODEL), job.scratch(HELD_OUT))
    effects, checks = aipw.estimate_effects(checks)
    checks.raise_if_stopped()
    return UpliftReport(checks, effects + evaluation.metrics, evaluation.curves, own_model=False)
