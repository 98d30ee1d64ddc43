"""`recs evaluate`: measure a run's models, and any other tool's lists, on the run's own tests or on a given one."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from liftline import progress, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import (
    OTHER_LISTS,
    PUBLISHED,
    RANDOM,
    SEARCH,
    UNCORRECTED,
    RecsModelCard,
    SearchRecord,
)
from liftline.artifacts.click_log import ClickColumns, ClickFilter
from liftline.artifacts.record import HELD_OUT, MODEL, PREPARED, REPORT_FILES
from liftline.artifacts.serialization import from_json
from liftline.errors import UsageError
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.table import Table
from liftline.pipelines import recs
from liftline.recs import non_clicks
from liftline.recs.click_counts import describe_click_log
from liftline.recs.commands.off_policy import read_run
from liftline.recs.evaluate_settings import RecsEvaluateSettings
from liftline.recs.evaluation import (
    MAX_MISMATCH_SHARE,
    MIN_RANKED_USERS,
    Evidence,
    ListEvaluationSums,
    MetricSettings,
    NonClickSurvey,
    OwnTest,
    PairTable,
)
from liftline.recs.recommender import ModelFolder
from liftline.recs.report import RecsReport, build_report
from liftline.recs.settings import RecsRunSettings, RecsTrainSettings
from liftline.recs.verdict import BASELINE_NAMES, RankingEvaluation, describe_accepted_columns
from liftline.runtime.engine import Engine, PipelineBuilder
from liftline.runtime.job import start_job
from liftline.runtime.result import Result
from liftline.stats.ranking.metrics import WEIGHT_CLIP, WEIGHT_ETA, tail_items
from liftline.stats.ranking.propensities import item_propensities

BASELINES = (*BASELINE_NAMES, UNCORRECTED)  # with which the chosen model is always compared
TEST_NAMES = {
    Evidence.UNBIASED: "the test half of the randomly shown items",
    Evidence.IMPRESSIONS: "held-out impressions",
    Evidence.CLICKS: "held-out clicks",
}

# The ways in which a test set can fail to match the run: each one's count, the count that it is a part of, its words.
MISMATCHES = (
    ("unknown_users", "test_users", "users are not in the log, and get the fallback list"),
    ("users_without_a_list", "test_users", "users have no item of the log in the other lists, and score 0"),
    ("pairs_with_unknown_items", "test_pairs", "relevant pairs have an item that is not in the log"),
    ("pairs_in_the_log", "test_pairs", "relevant pairs are in the log already, so they are not held out"),
)
MAX_INCOMPLETE_LISTS_SHARE = 0.01  # of the users. Past it, the comparison is called unfair to the other tool.
LOG_OPTIONS = ("policy", "reward", "first_position")  # Its other options may come from a shared --config file.

EvaluationOptions = RecsRunSettings | RecsTrainSettings | RecsEvaluateSettings


def evaluate(options: RecsEvaluateSettings) -> Result:
    """Evaluate a run's models, and any other lists, on its held-out clicks or on a test set."""
    for name in LOG_OPTIONS:
        if getattr(options, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} needs --log, the impressions on which to evaluate a policy.")
    if options.run is None:
        raise UsageError("Missing RUN. Without a run, give --log, and --lists or --policy. See --help.")
    run, record = storage.absolute(options.run), read_run(options.run, options.out)
    if record.command.startswith("recs incremental"):
        raise UsageError(
            f"{options.run} ranks by uplift, which clicks cannot judge. Its own report.html judges it, "
            "and so does a later --log with propensities."
        )
    _check_options(options, run)
    with start_job("recs evaluate", options.out, options, REPORT_FILES) as job:
        job.engine.require_reachable(options.run)
        job.engine.model = storage.join(run, MODEL)
        options = options.inheriting(record.settings)
        if options.test is None:
            evaluations, counts = evaluate_own_tests(job.engine, run, storage.join(run, PREPARED), options)
        else:
            test = job.tables.open(options.test, "test")
            other_lists = None if options.lists is None else job.tables.open(options.lists, "lists")
            evaluation, counts = _evaluate_on_test_set(job.engine, run, test, other_lists, options)
            evaluations = [evaluation]
        job.record.rows |= counts
        findings = RecsReport.from_folder(run, search=_read_search(run), evaluations=evaluations)
        job.write_report(build_report(findings, job.record, run=record))
    return Result(options.out)


def evaluate_own_tests(
    engine: Engine, run: str, prepared: str, options: EvaluationOptions, *beside: PipelineBuilder
) -> tuple[list[RankingEvaluation], dict[str, int]]:
    """Evaluate a run's models on each test that it holds. The weights and the tail come from the training clicks.

    Args:
        engine: Runs the Beam job.
        run: The folder that has the run's model folders.
        prepared: The prepared folder, which has any propensities and any sample that the user gave.
        options: The length of the lists, the most users to evaluate, and eta and clip for the weights.
        *beside: Other pipelines to run in the same Beam job, each of which gives a dictionary of counts.

    Returns:
        The evaluations, the least biased first, and the counts for run.json, with those of `beside`.
    """
    held_out, published = storage.join(run, HELD_OUT), storage.join(run, MODEL)
    weighted = _metric_settings(ModelFolder(held_out).clickers, prepared, options)
    tests, gaps = dict[OwnTest, MetricSettings](), []
    for evidence in Evidence:
        test = OwnTest(evidence, held_out, published, prepared, options.test_users)
        if evidence is Evidence.CLICKS:
            tests |= {test: weighted} | dict.fromkeys(test.cold_tests(), _with_equal_propensities(weighted))
        elif (users := test.count_users()) is None:
            continue
        elif users >= MIN_RANKED_USERS:
            tests[test] = _with_equal_propensities(weighted)
        else:
            gaps.append(
                f"The {TEST_NAMES[evidence]} cannot test the model: that needs {MIN_RANKED_USERS} users who clicked "
                f"one of theirs and passed over another, and there are {users}."
            )
    with progress.stage("evaluate"):
        results = engine.run_together(*(recs.evaluate_on_own_test(*test) for test in tests.items()), *beside)

    evaluations, counts = [], {name: count for part in results[len(tests) :] for name, count in part.items()}
    for (test, settings), sums in zip(tests.items(), results, strict=False):
        on_clicks = test.evidence is Evidence.CLICKS
        evaluation = dataclasses.replace(
            summarize(sums, TEST_NAMES[test.evidence], settings),
            gaps=gaps if on_clicks and not test.slice else [],
            among_shown=not on_clicks,
            randomised=test.evidence is Evidence.UNBIASED,
            prefix="" if on_clicks else f"{test.evidence.value}_",
            slice=test.slice,
        )
        evaluations.append(evaluation)
        counts[f"{test.slice}_users_judged" if test.slice else f"{evaluation.prefix}users_judged"] = evaluation.users
    return evaluations, counts


def _evaluate_on_test_set(
    engine: Engine, run: str, test_table: Table, lists_table: Table | None, options: RecsEvaluateSettings
) -> tuple[RankingEvaluation, dict[str, int]]:
    """Evaluate all the run's models, and any other lists, on the user's test. Return that and the counts."""
    prepared, model_folders = storage.join(run, PREPARED), _model_folders(run)
    newest = ModelFolder(model_folders[-1] if model_folders else prepared)
    test, surveyed = _describe_test(test_table, newest.card, options)
    other_lists = None if lists_table is None else _pair_table(lists_table, newest.card, rank="rank")
    settings = _metric_settings(ModelFolder(prepared).clickers, prepared, options)
    test_name = "the test set"
    if options.liked:  # shown at random, so equally likely to be seen
        settings = _with_equal_propensities(settings)
        test_name = "randomly shown items"

    search = _read_search(run)
    evaluating = recs.evaluate_on_test_set(
        test,
        other_lists,
        surveyed,
        ids_folder=newest.folder,
        sample_folder=prepared if search and search.evidence == "unbiased" else None,
        model_folders=model_folders,
        settings=settings,
        work=storage.join(engine.work, "test"),
    )
    with progress.stage("evaluate"):
        sums, survey = engine.run(evaluating)
    warnings = _check_rows_are_clicks(survey, test, newest.card, options) if survey else []
    evaluation = summarize(sums, test_name, settings)
    evaluation = dataclasses.replace(
        evaluation,
        gaps=evaluation.gaps + warnings,
        among_shown=bool(options.liked) and not other_lists,
        randomised=bool(options.liked),
    )
    return evaluation, sums.counts | {"users_judged": evaluation.users}


def _check_options(options: RecsEvaluateSettings, run: str) -> None:
    """Stop if the options do not suit each other, or the run."""
    if options.test is None and (options.liked or options.lists is not None):
        raise UsageError("--liked and --lists need --test, since another tool may have trained on the held-out clicks.")
    if options.test is not None and options.clicked and options.liked:
        raise UsageError("--clicked and --liked both say which rows of --test are relevant. Give one of them.")
    if options.lists is None and not _model_folders(run):
        raise UsageError(f"{options.run} has no model. Run `liftline recs train` first, or give --lists.")


def _model_folders(run: str) -> list[str]:
    """Return the run's model folders, with that of the published model last. A run that is only prepared has none."""
    return [path for name in (HELD_OUT, MODEL) if storage.exists(path := storage.join(run, name))]


def _read_search(run: str) -> SearchRecord | None:
    path = storage.join(run, SEARCH)
    return from_json(SearchRecord, storage.read(path), path) if storage.exists(path) else None


def _metric_settings(clickers: np.ndarray, prepared: str, options: EvaluationOptions) -> MetricSettings:
    """Return the length, the propensities and the tail to measure with, for items with so many `clickers`."""
    given = click_files.read_given_propensities(prepared)
    propensities = item_propensities(clickers, given, *options.eta_and_clip(WEIGHT_ETA, WEIGHT_CLIP))
    tail = tail_items(clickers, click_files.read_recs_card(prepared).cold_items)
    return MetricSettings(min(options.k, len(clickers)), propensities, tail)


def _with_equal_propensities(settings: MetricSettings) -> MetricSettings:
    """Return the settings for a test in which exposure is known, so that no weights need make up for it."""
    return dataclasses.replace(settings, propensities=np.ones(len(settings.propensities)))


def _pair_table(table: Table, card: RecsModelCard, liked: str | None = None, rank: str | None = None) -> PairTable:
    """Find the columns of users and items, under the log's names or as `user` and `item`, and declare the numbers."""
    user, item = table.column(card.user, "user"), table.column(card.item, "item")
    return PairTable(table.with_types(numbers=[liked, rank]), user, item, liked, rank)


def _describe_test(
    table: Table, card: RecsModelCard, options: RecsEvaluateSettings
) -> tuple[PairTable, ClickColumns | None]:
    """Return the test's columns, and those to survey if it is in doubt which of its rows are clicks.

    Rows are filtered by `--clicked` or, failing that, by the run's own filter if the test has its column.
    """
    test, clicked = _pair_table(table, card, liked=options.liked), None
    if options.clicked:
        clicked = ClickFilter.parse(options.clicked)
    elif card.clicked and not options.liked:
        header = map(normalize_column_name, table.header(*test.columns))
        clicked = card.clicked if normalize_column_name(card.clicked.column) in header else None
    log = describe_click_log(test.table, ClickColumns(test.user, test.item, clicked=clicked))
    in_doubt = options.clicked or (log.columns.others and not (options.liked or clicked))
    return dataclasses.replace(test, table=log.table, clicked=clicked), log.columns if in_doubt else None


def _check_rows_are_clicks(
    survey: NonClickSurvey, test: PairTable, card: RecsModelCard, options: RecsEvaluateSettings
) -> list[str]:
    """Stop if the test seems to have rows that are not clicks. If that was accepted, return a warning."""
    non_clicks.refuse_absent_labels(test.clicked, survey.label_rows)
    signs = survey.others.non_click_signs()
    if non_clicks.CLICKS_CHECK not in options.accept:
        also = " If --test has items that were shown at random, name the column with --liked instead."
        non_clicks.refuse_non_clicks(signs, card.accepted_columns, also)
    return [f"In the test, {describe_accepted_columns([sign.column for sign in signs])}"] if signs else []


def summarize(totals: ListEvaluationSums | None, test_name: str, settings: MetricSettings) -> RankingEvaluation:
    """Return every model's metrics, with the chosen one's paired differences from the baselines."""
    if totals is None or not totals.sums:
        if totals and totals.counts.get("users_who_chose_the_model"):
            raise UsageError("The model was chosen on these pairs, as a part of --unbiased. Give other pairs.")
        raise UsageError("The test has no relevant pair to judge lists by.")
    sums, chosen = totals.sums, next(iter(totals.sums))
    metrics = [metric for name, model_sums in sums.items() for metric in model_sums.metrics(name)]
    for baseline in BASELINES:
        # Only the run's own baselines saw no more than the training clicks. Any other meets the model that is served.
        ours = PUBLISHED if baseline in (OTHER_LISTS, RANDOM) and PUBLISHED in sums else chosen
        if baseline in sums and baseline != ours:
            metrics += sums[ours].differences(sums[baseline], f"{ours} - {baseline}")

    users = sums[chosen].users
    incomplete = totals.counts.get("users_without_a_list", 0) + totals.counts.get("users_with_a_short_list", 0)
    return RankingEvaluation(
        models=list(sums),
        metrics=metrics,
        test_name=test_name,
        k=settings.k,
        users=users,
        weighted=bool(np.ptp(settings.propensities)),
        gaps=_describe_mismatches(totals.counts),
        lists_fall_short=incomplete > MAX_INCOMPLETE_LISTS_SHARE * users,
    )


def _describe_mismatches(counts: Mapping[str, int]) -> list[str]:
    """Return a sentence for each way in which the test does not match the run, or stop if nearly all of it does not.

    Some mismatch is natural. Nearly all means that ids are spelled differently, or that the file is the wrong one.
    """
    sentences = []
    for part, whole, words in MISMATCHES:
        if counts.get(part):
            sentences.append(f"{counts[part]:,} of the test's {counts[whole]:,} {words}.")
            if counts[part] >= MAX_MISMATCH_SHARE * counts[whole]:
                raise UsageError(f"{sentences[-1]} Give new pairs, with their ids spelled as in the log.")
    if used := counts.get("users_who_chose_the_model"):
        sentences.append(f"{used:,} users were left out, since the model was chosen on their pairs in --unbiased.")
    if counts and counts.get("repeated_pairs") == counts["test_pairs"]:
        sentences.append("Every relevant pair is in the log already. If the test is a part of the log, it is no test.")
    if short := counts.get("users_with_a_short_list"):
        sentences.append(f"{short:,} of the other lists are shorter than --k. Give their length as --k.")
    return sentences
