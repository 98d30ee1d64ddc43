"""The wording of the verdict and the report, for models whose lists are known to win or lose."""

import dataclasses
import re

import numpy as np
import pytest

from liftline.artifacts.click_files import CandidateRecord, CorrectionRecord, SearchRecord
from liftline.artifacts.click_log import Exposure, LogStatistics
from liftline.artifacts.record import RunRecord
from liftline.recs.commands.evaluate import summarize
from liftline.recs.evaluation import ListEvaluationSums, MetricSettings
from liftline.recs.report import RecsReport, build_report
from liftline.recs.verdict import verdict
from liftline.report import plots
from liftline.stats.ranking import csr
from liftline.stats.ranking.metrics import RankingSums
from liftline.stats.ranking.position_bias import PositionBias

HIT, ALSO_HIT, RARE, MISS = range(4)
EVERYBODY = [HIT, HIT, ALSO_HIT]  # an item that each user likes, though not the rare one
LOG, CLICKERS = LogStatistics(100, 0, 100, 0, 10, 4, 0.5, {}, {}, None, []), np.array([40, 30, 20, 10])
RUN = RunRecord(command="recs run", settings={"eta": None, "k": 10, "seed": 0})
WITHOUT_ETA = SearchRecord("blend", True, "", [], [])  # as format 1 and a named model have it
CORRECTIONS = [
    CorrectionRecord(0, 0.31, 0, 0.2, 0.01),
    CorrectionRecord(0.1, 0.308, 0.004, 0.3, 0.02),
    CorrectionRecord(0.5, 0.25, 0.01, 0.6, 0.05),
]
AUTO = dataclasses.replace(WITHOUT_ETA, eta=0.1, corrections=CORRECTIONS)


def evaluation_of(users=300, **listed):
    """Each model lists one item. Two users in three like the hit, and two in three the rare item."""
    keys, propensities = np.arange(users), np.array([1, 1, 0.05, 1])
    liked = [(user, item) for user in keys for item in ((HIT, RARE), (HIT,), (ALSO_HIT, RARE))[user % 3]]
    relevant, settings = (
        csr.from_pairs(*np.array(liked).T, (users, 4)),
        MetricSettings(1, propensities, propensities < 1),
    )
    sums = {
        name: RankingSums.from_lists(np.resize(items, (users, 1)), relevant, keys, propensities, settings.tail)
        for name, items in listed.items()
    }
    return summarize(ListEvaluationSums(sums, {}), "the test set", settings)


def verdict_for(*evaluations, search=WITHOUT_ETA, **settings):
    return verdict(LOG, CLICKERS, search, evaluations, dataclasses.replace(RUN, settings=settings))


def test_the_headline_has_the_published_models_plain_ndcg_and_its_loss():
    headline = verdict_for(evaluation_of(blend=MISS, published=RARE, lists=EVERYBODY))[0]
    assert "the published model has an NDCG@1 of 0.67" in headline
    assert "It loses to the other lists (1.00)." in headline


def test_a_loss_on_another_metric_qualifies_a_win():
    headline = verdict_for(evaluation_of(published=EVERYBODY, lists=RARE))[0]
    assert "It beats the other lists (0.667). But it loses to the other lists on weighted NDCG" in headline


def test_every_baseline_is_named_and_losses_come_first():
    listed = {"blend": RARE, "popularity": MISS, "wmf": ALSO_HIT, "own-counts": EVERYBODY, "click-rate": HIT}
    assert (
        "It loses to each user's most clicked items (1.00). It cannot be told from the items' click rates (0.667). "
        "It beats a list of bestsellers (0) and plain matrix factorisation (0.333)."
    ) in verdict_for(evaluation_of(**listed))[0]


def test_harm_by_debiasing_is_named():
    assert "Debiasing did harm" in verdict_for(evaluation_of(blend=ALSO_HIT, wmf=RARE))[1]


def test_a_win_by_weights_alone_is_not_called_help():
    headline, debiasing, _ = verdict_for(evaluation_of(blend=RARE, wmf=EVERYBODY))
    assert "loses to plain matrix factorisation" in headline
    assert "only if the assumed propensities are right" in debiasing


def test_a_named_model_is_not_said_to_have_been_searched_or_compared():
    search = SearchRecord("rel-mf", True, "", [CandidateRecord("rel-mf()", 0.1, 1)], [])
    evaluation = evaluation_of(**{"rel-mf": HIT, "popularity": MISS})
    assert "was not measured" in verdict_for(evaluation, search=search, eta=0.3)[1]
    assert (
        verdict_for(evaluation, search=dataclasses.replace(search, debiased=False))[1] == "This model is not debiased."
    )


def test_a_comparison_without_an_interval_is_no_tie():
    assert "too few test users" in verdict_for(evaluation_of(users=1, published=MISS, lists=HIT))[0]


@pytest.mark.parametrize(
    ("changes", "eta", "reason"),
    [
        ({}, None, "eta 0.1, the strongest that was shown to cost next to no accuracy on validation clicks"),
        ({"eta": 0}, None, "eta 0 (none), since"),
        ({"eta": 0}, 0, "eta 0 (none), as --eta says"),
        ({"evidence": "impressions"}, None, "fitted to validation impressions"),
        ({"evidence": "impressions", "eta": 0}, None, "gave no evidence for one"),
        ({"evidence": "unbiased"}, None, "fitted to the validation half of the randomly shown items"),
        ({"corrections": []}, None, "nothing to validate on"),
    ],
)
def test_the_reason_for_the_correction_is_given(changes, eta, reason):
    assert reason in verdict_for(evaluation_of(blend=HIT), search=dataclasses.replace(AUTO, **changes), eta=eta)[1]


def test_the_corrections_trade_is_given_and_only_random_items_judge_it():
    clicks = evaluation_of(blend=HIT)
    text = verdict_for(clicks, search=AUTO)[1]
    assert all(change in text for change in ("0.3100 to 0.3080", "20.0% to 30.0%", "1.0% to 2.0%", "--unbiased"))

    for listed, verb in ((EVERYBODY, "raises NDCG (1.00"), (MISS, "lowers NDCG (0"), (RARE, "not shown to change")):
        sample = dataclasses.replace(evaluation_of(blend=listed, uncorrected=HIT), among_shown=True, randomised=True)
        text = verdict_for(sample, clicks, search=AUTO)[2]
        assert verb in text and "--unbiased" not in text


def test_the_searchs_signals_and_notes_are_given():
    signals = {"weights": False, "recency": True, "repeats": True}
    (text,) = verdict_for(search=dataclasses.replace(AUTO, signals=signals, notes=["A part was skipped."]))
    assert "uses the log's recency and repeats, and leaves out its weights" in text and "was skipped" in text


def test_the_report_plots_each_correction_and_gives_the_command_for_another():
    record = dataclasses.replace(RUN, settings=RUN.settings | {"k": 5, "seed": 7})
    html = build_report(RecsReport(LOG, CLICKERS, AUTO, [evaluation_of(blend=HIT)]), record).html
    assert len(re.findall(r">0\.1 \(chosen\)</text>", html)) == 2 and "-0.0600 ± 0.0100" in html
    command = re.search("<code>(liftline recs train .*?)</code>", html)[1]
    assert command.startswith("liftline recs train RUN --eta X --overwrite") and command.count("--") == 4
    assert "--k 5" in command and "--seed 7" in command


def test_a_log_of_impressions_shows_its_position_bias_and_what_was_left_out():
    bias = PositionBias((1, 2, 3), (1, 0.6, 0.3), (1, 0.5, 0.2), (1, 0.7, 0.4), 0.6)
    log = dataclasses.replace(LOG, not_clicked=900, left_out={"blank_weight": 3})
    assert "900 rows that are not clicks were left out" in verdict(log, CLICKERS, None, [], RUN)[0]  # as in format 1
    report = build_report(RecsReport(dataclasses.replace(log, exposure=Exposure(False, bias, "items")), CLICKERS), RUN)
    assert "count as impressions" in report.verdict[0] and "3 rows with a blank weight" in report.verdict[0]
    assert ">Position</text>" in report.html and "overstates the bias" in report.html


def test_labels_of_points_that_coincide_do_not_cover_each_other():
    x, y = [0.5, 0.5, 0.5, 0.501, 0, 1], [0.5] * 4 + [0, 1]
    with plots.new_axes("", "") as axes:
        axes.plot(x, y)
        plots.label_points(axes, x, y, ["0", "0.05", "0.1 (chosen)", "0.25", "0.5", "1"])
        boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6
