"""`uplift evaluate`, and `EvaluateUplift` in a pipeline of one's own."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from liftline import Trial, UsageError, uplift
from liftline.transforms import EvaluateUplift, ReadTable
from support import figure, output_of, sorted_gain

COLUMNS = {"treatment": "group", "control": "holdout", "outcome": "bought"}


@pytest.fixture(scope="module")
def scored(trial):
    noise = np.random.default_rng(0).normal(size=len(trial.uplift))
    return trial.table.append_column("truth", [trial.uplift]).append_column("noise", [noise])


def test_scores_are_evaluated_and_compared(scored, tmp_path):
    result = uplift.evaluate(scored, score="noise,truth", id="customer", out=tmp_path, **COLUMNS)
    frame, gain = scored.to_pandas(), figure(result, "gain", model="truth")
    expected = sorted_gain(frame.truth.to_numpy(), (frame.group == "offer").to_numpy(), frame.bought.to_numpy())
    assert abs(gain.value - expected) < 0.01 * (gain.high - gain.low)
    assert figure(result, "gain_difference", model="noise - truth").high < 0
    assert 'No evidence that targeting by "noise"' in result.verdict
    assert '"truth" targets better than "noise"' in result.verdict

    path = tmp_path / "backwards.parquet"
    pq.write_table(scored.take(np.arange(len(scored))[::-1]), path, row_group_size=7000)
    transform = EvaluateUplift(Trial(**COLUMNS, id="customer"), ["truth"])
    (own,) = output_of(lambda job: job | ReadTable(path, scored.column_names, piece_bytes=1) | transform)
    estimate = next(metric.estimate for metric in own.evaluation.metrics if metric.metric == "gain")
    assert (estimate.value, estimate.low) == pytest.approx((gain.value, gain.low))


def test_the_questions_are_answered_from_text_where_lower_is_better(scored, tmp_path):
    rows = scored[:20_000].to_pandas()
    rows = rows.assign(lost=1 - rows.bought, calls=2.0 * rows.bought, plan=np.where(rows.truth > 0.05, "yes", "no"))
    rows.drop(columns="bought").to_csv(tmp_path / "trial.csv", index=False)
    options = COLUMNS | {"outcome": "lost", "minimize": True, "segments": "Plan,age", "guardrails": "calls"}
    result = uplift.evaluate(tmp_path / "trial.csv", score="truth", **options, out=tmp_path / "out")

    means = rows.groupby(["plan", "group"]).lost.mean()["yes"]
    assert figure(result, "effect", slice="Plan=yes").value == pytest.approx(means["offer"] - means["holdout"])
    effect = figure(result, "effect", slice="all")
    assert effect.high < 0 < figure(result, "gain").low
    assert figure(result, "uplift_at_100").value == pytest.approx(-effect.value)
    assert figure(result, "effect_calls").value == pytest.approx(-2 * effect.value)
    for words in ("so it helps", "cuts lost by", "differs by Plan", "raised the guardrail calls"):
        assert words in result.verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": "bought"}, "which is the outcome"),
        ({"segments": "Group"}, "which is the treatment"),
        ({"segments": "customer", "id": "customer"}, "which is the id"),
        ({"segments": "noise", "guardrails": "noise"}, "which is a guardrail"),
        ({"segments": "regoin"}, "region"),
        ({"segments": "region", "observational": True, "features": "age"}, "in --features as well"),
        ({"guardrails": "bought"}, "'bought' has two roles, in --outcome and in --guardrails"),
    ],
)
def test_a_wrong_segment_or_guardrail_is_refused(scored, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        uplift.evaluate(scored[:500], score="truth", **COLUMNS, **options, out=tmp_path)


def test_out_of_fold_scores_get_wider_intervals(scored, tmp_path):
    widths = []
    for name in ("fresh", "out_of_fold_uplift"):
        rows = scored[:4000].rename_columns({"truth": name})
        gain = figure(uplift.evaluate(rows, score=name, id="customer", out=tmp_path / name, **COLUMNS), "gain")
        widths.append(gain.high - gain.low)
    assert widths[1] / widths[0] == pytest.approx(np.sqrt(2), abs=0.05)


def test_tied_scores_give_no_increment_in_any_number_of_files(tmp_path):
    for number, row in enumerate(["T,1", "C,0", "T,0", "C,1"]):
        (tmp_path / f"{number}.csv").write_text(f"arm,y,s\n{row},0.3\n")
    options = {"score": "s", "treatment": "arm", "control": "C", "outcome": "y"}
    assert uplift.evaluate(tmp_path / "*.csv", **options, out=tmp_path / "out").curve.incremental.tolist() == [0, 0]


def test_figures_that_are_not_estimable_are_blank_in_the_files(tmp_path):
    frame = pd.DataFrame({"arm": [1, 1, 0, 0], "y": [1, 0, 0, 1], "s": [4, 3, 2, 1]})
    result = uplift.evaluate(frame, score="s", treatment="arm", control=0, outcome="y", out=tmp_path)
    assert result.curve.incremental.isna().tolist() == [False, True, True, False, False]
    assert np.isnan(figure(result, "auuc_normalised").value)
    assert "not estimable" in (tmp_path / "report.html").read_text()


def test_a_blank_score_stops_with_its_row(tmp_path):
    frame = pd.DataFrame({"arm": [1, 0], "y": [1, 0], "s": [0.5, None]})
    with pytest.raises(UsageError, match="blank or infinite in data row 2"):
        uplift.evaluate(frame, score="s", treatment="arm", control=0, outcome="y", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_scores_are_evaluated_on_an_observational_log_among_each_arms_treated(tmp_path):
    random, rows = np.random.default_rng(0), 6000
    x, z = random.uniform(-1.5, 1.5, (2, rows))
    arm = (np.outer(x, [0, 1, -1]) + random.gumbel(size=(rows, 3))).argmax(axis=1)
    effects = {"A": 1 + x, "B": z}
    y = 3 * x**2 + 3 * x + np.choose(arm, [0, *effects.values()]) + random.normal(size=rows)
    log = pd.DataFrame({"arm": np.array([*"CAB"])[arm], "y": y, "x": x, "z": z, "by_x": 2 * x, "by_z": z})
    options = {"score": "by_*", "treatment": "arm", "control": "C", "outcome": "y", "observational": True}
    with pytest.raises(UsageError, match="needs --features"):
        uplift.evaluate(log, **options, out=tmp_path)
    result = uplift.evaluate(log, **options, features="x,z", estimand="treated", out=tmp_path)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["curve.csv", "metrics.csv", "report.html", "run.json"]
    for label, effect in effects.items():
        treated = log.assign(effect=effect)[log.arm == label]
        found = [(figure(result, "effect", arm=label), treated.effect.mean())]
        for score in ("by_x", "by_z"):
            true_gain = ((treated[score].rank(pct=True) - 0.5) * treated.effect).mean()
            found.append((figure(result, "gain", arm=label, model=score), true_gain))
        for row, truth in found:
            assert abs(row.value - truth) < row.high - row.low < 0.3
