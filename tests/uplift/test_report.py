"""The verdict and the page of a trial, from figures that are given or that the checks estimate."""

import dataclasses
import functools
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liftline.artifacts.record import RunRecord
from liftline.report import plots
from liftline.report.formatting import MetricLookup, format_column
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.uplift.curves import evaluate_curves
from liftline.uplift.report import UpliftReport
from liftline.uplift.report_tables import is_borne_out
from liftline.uplift.score_ranges import ScoreRanges, read_score_ranges, write_score_ranges
from liftline.uplift.verdict import verdict
from support import curve_sums
from trials import checks_of


@functools.cache
def four_arms():
    """Return the checks of a trial in which only the arm "<b>" lowers the outcome, and lower is better."""
    random = np.random.default_rng(0)
    arm, plan = random.choice(["C", "mail", "<b>", "7"], 2000), random.choice(["<i>", "$a$"], 2000)
    y, x, calls = random.normal(size=(3, 2000))
    log = pd.DataFrame({"arm": arm, "y": 9 + y - 2 * (arm == "<b>"), "x": x, "plan": plan, "calls": calls})
    return checks_of(log, minimize=True, segments=("plan",), guardrails=("calls",))


def test_several_arms_lead_with_one_sentence_and_a_ranked_plot():
    report = UpliftReport(four_arms()).render(
        RunRecord(command="uplift check", settings={}, versions={"liftline": "1"})
    )
    lead = report.verdict[0]
    assert lead.startswith('Of the 3 arms, only "<b>" clearly lowered y') and ". " not in lead and "% less" in lead
    assert '"<b>" does better than' in report.verdict[1]
    answer = report.html.partition('class="answer"')[2].partition("<h2>")[0]
    assert answer.index("</p>") < answer.index("<svg") < answer.index("does better")
    assert re.findall(r">(&lt;b&gt;|mail|arm = 7)</text>", answer)[0] == "&lt;b&gt;"
    assert "<b>" not in report.html and "<i>" not in report.html and "per row" not in report.html


def test_a_segment_that_differs_only_in_withheld_digits_says_so():
    random = np.random.default_rng(0)
    log = pd.DataFrame({"arm": ["C", "T"] * 1000, "y": random.normal(size=2000), "x": random.normal(size=2000)})
    checks = checks_of(log.assign(seconds=1_767_225_600 + random.permutation(2000)), segments=("seconds",))
    assert "subtract a constant" in " ".join(verdict(checks, MetricLookup([*checks.metrics, *checks.segment_metrics])))


@given(st.integers(1, 3), st.lists(st.floats(-4, 4), min_size=9, max_size=9))
def test_no_evidence_is_never_said_of_an_interval_that_excludes_zero(count, values):
    trial = dataclasses.replace(four_arms().trial, arms=("a", "b", "c")[:count], guardrails=())
    checks = dataclasses.replace(four_arms(), trial=trial, segment_metrics=())
    names = [(metric, arm) for arm in "abc" for metric in ("effect", "effect_adjusted", "gain")]
    figures = {
        name: Estimate(value, 1, 500) for name, value in zip(names, values, strict=True) if name[1] in trial.arms
    }
    metrics = [Metric(metric, figure, arm, "m" * (metric == "gain")) for (metric, arm), figure in figures.items()]
    text = " ".join(verdict(checks, MetricLookup(metrics)))
    for (metric, arm), figure in figures.items():
        if figure.low > 0 or figure.high < 0:
            about = rf'targeting (by|any arm|[^.]*"{arm}")' if metric == "gain" else r"[^.]*changed y"
            assert not re.search(f"No evidence that {about}", text)


@pytest.mark.parametrize(("gain", "words"), [(-2.1, "may do worse than random, but among 3"), (-4, "did worse")])
def test_doing_worse_than_random_allows_for_the_number_of_arms(gain, words):
    checks = four_arms()
    gains = zip(checks.trial.arms, (gain, 0, 0), strict=True)
    metrics = [Metric("gain", Estimate(value, 1, 500), arm, "m") for arm, value in gains]
    assert words in " ".join(verdict(checks, MetricLookup([*checks.metrics, *metrics])))


def test_a_peak_among_doses_is_told_and_the_arm_that_differs_by_segment_is_plotted():
    random = np.random.default_rng(0)
    dose, plan = random.choice([0, 1, 2, 3], 1200), random.choice(["a", "b"], 1200)
    y, x = random.normal(size=(2, 1200))
    y += np.array([0, 2, 5, 2])[dose] + 2 * (dose == 3) * np.where(plan == "a", 1, -1)
    log = pd.DataFrame({"arm": np.array(["C", "1", "2", "3"])[dose], "y": y, "x": x, "plan": plan})
    checks = checks_of(log, dose=True, segments=("plan",))
    known = [Metric("dose_slope", Estimate(0, 1, 500)), Metric("effect", Estimate(1, 0.1, 500), "3")]
    report = UpliftReport(dataclasses.replace(checks, metrics=[*known, *checks.metrics])).render(
        RunRecord(command="uplift check", settings={}, versions={"liftline": "1"})
    )
    assert re.search("no clear trend.*arm = 2 does better than", "\n".join(report.verdict))
    assert re.findall('<figcaption class="clear">(.*?)<', report.html) == ["arm = 3", "arm = 2"]


@pytest.mark.parametrize(
    ("group", "uplift", "is_proven", "expected"),
    [
        ("persuadables", Estimate(10, 1, 99), False, True),
        ("persuadables", Estimate(10, 9, 99), True, False),
        ("do_not_disturbs", Estimate(3, 1, 99), True, False),
        ("do_not_disturbs", Estimate(-3), True, False),
        ("lost_causes", Estimate(0, 1, 99), True, True),
        ("lost_causes", Estimate(0, 1, 99), False, False),
        ("lost_causes", Estimate(0, 4, 99), True, False),
        ("sure_things", Estimate(2, 0.1, 99), True, False),
    ],
)
def test_a_group_is_named_only_if_its_measured_uplift_bears_it_out(group, uplift, is_proven, expected):
    assert is_borne_out(group, {"persuadables": Estimate(10, 1, 99), group: uplift}, is_proven) == expected


@given(st.lists(st.tuples(st.floats(-1e4, 1e4), st.floats(1e-3, 1e3)), min_size=1, max_size=6))
def test_a_column_has_one_precision(figures):
    cells = format_column([Estimate(np.nan), *(Estimate(value, error, 50) for value, error in figures)])
    numbers = re.findall(r"[\d,]+(?:\.\d+)?", " ".join(cells))
    assert cells[0] == "not estimable" and len({len(number.partition(".")[2]) for number in numbers}) == 1


def test_a_plot_grows_to_hold_a_long_label():
    def width(label):
        with plots.new_axes("", "") as axes:
            plots.draw_intervals(axes, [label], np.array([[1, 0, 2]]), [True])
            return float(re.search(r'width="([\d.]+)pt"', plots.to_svg(axes))[1])

    assert width("W" * 26) > width("W") + 100


def test_each_score_gets_the_uplift_that_was_measured_among_like_scores(tmp_path):
    score, arm, noise = np.random.default_rng(0).random((3, 20_000))
    treated, outcome = arm < 0.5, noise - score * (arm < 0.5)
    sums = curve_sums(score, treated, outcome, np.arange(20_000), np.linspace(0, 1, 201))
    ranges = evaluate_curves({("T", "m"): sums}, direction=-1).ranges["T", "m"]
    write_score_ranges(str(tmp_path), ScoreRanges({"T": ranges}))
    columns = read_score_ranges(str(tmp_path)).columns({"uplift_T": score})
    assert len(np.unique(columns["similar_uplift_T"])) == 10
    for value in np.unique(columns["similar_uplift_T"]):
        like = columns["similar_uplift_T"] == value
        assert value == pytest.approx(outcome[like & ~treated].mean() - outcome[like & treated].mean(), abs=0.005)
    assert (columns["similar_low_T"] < columns["similar_high_T"]).all()


def test_a_score_beyond_a_gap_gets_the_uplift_of_its_own_side():
    rank, arm, noise = np.random.default_rng(0).random((3, 20_000))
    score, treated = np.where(rank > 0.89, 0.7, 0) + rank / 10, arm < 0.5  # the second tenth has a few high scores
    sums = curve_sums(score, treated, noise + score * treated, np.arange(20_000), np.linspace(0, 1, 2001))
    ranges = ScoreRanges({"T": evaluate_curves({("T", "m"): sums}).ranges["T", "m"]})
    assert ranges.columns({"uplift_T": score})["similar_uplift_T"] == pytest.approx(score, abs=0.1)
