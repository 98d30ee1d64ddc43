import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from liftline import UsageError, uplift
from liftline.ingest.splits import FileSplit
from liftline.stats.common.corruption import is_rescaled_amount
from liftline.transforms import spill
from liftline.uplift.targeting import evaluation, held_out_sample
from support import figure


@pytest.fixture(scope="module")
def customers(trial):
    return trial.table.to_pandas().drop(columns=["group", "bought"])


def test_the_list_is_the_best_that_the_budget_buys_and_its_profit_is_measured(finished, trial, customers, tmp_path):
    terms = {"value": 20, "cost": {"offer": 0.7}, "budget": 7000.5, "compare": "member"}
    result = uplift.target(finished.folder, customers, **terms, out=tmp_path)
    targets, scores = result.targets, finished.scores.set_index("customer").uplift
    assert list(targets) == ["customer", "arm", "cost", "expected_gain"] and len(targets) == 10_000
    assert scores[targets.customer].min() >= scores.drop(targets.customer).max() - 1e-6
    np.testing.assert_allclose(targets.expected_gain, 20 * scores[targets.customer], atol=1e-4)
    profit = figure(result, "profit", model="policy")
    assert profit.low < (20 * trial.uplift[targets.customer - 1] - 0.7).sum() < profit.high
    assert figure(result, "profit_difference", model="policy - random").low > 0
    assert {"nobody", "everybody", "random", "likeliest_buyers"} < set(result.metrics.model)
    own = figure(result, "profit", model="member")
    assert own.value == pytest.approx((20 * trial.uplift - 0.7)[customers.member == 1].sum(), abs=own.high - own.low)
    assert "your rule 'member' would treat" in result.verdict and "Who is on it: " in result.verdict

    # These are the trial's own rows, so the estimate is of those with the highest out-of-fold scores, unweighted.
    best = pd.read_parquet(Path(finished.folder, "held_out")).nlargest(10_000, "uplift")
    assert profit.value == pytest.approx((20 * (best.robust_1 - best.robust_0) - 0.7).sum(), rel=0.01)


def test_columns_suppression_repeats_and_a_holdback(finished, customers, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "PARTITION_BYTES", 100_000)
    priced = customers[:20_000].assign(postage=0.1 + 0.2 * (customers.customer % 3))
    (tmp_path / "no.csv").write_text("\n".join(f"{id}.0" for id in range(1, 20_000, 2)))
    options = {
        "value": "past_spend",
        "cost": "postage",
        "budget": 900,
        "holdback": 0.2,
        "suppress": tmp_path / "no.csv",
    }
    result = uplift.target(finished.folder, pd.concat([priced, priced[:50]]), **options, csv=True, out=tmp_path / "a")
    targets, assigned = result.targets, result.assignments
    assert targets.customer.is_unique and (targets.customer % 2 == 0).all()
    assert 899.9 < targets.cost.sum() <= 900 + 1e-9 and (targets.expected_gain > targets.cost).all()
    assert set(assigned.customer[assigned.arm == "offer"]) == set(targets.customer)
    assert assigned.groupby("arm").propensity.agg(set).to_dict() == {"holdout": {0.2}, "offer": {0.8}}
    assert (assigned.arm == "holdout").mean() == pytest.approx(0.2, abs=0.025)
    assert [result.record.rows[name] for name in ("repeats", "suppressed", "eligible")] == [50, 10_000, 10_000]
    assert "mean of 'postage'" in result.verdict
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a" / "targets.csv"), targets)


@pytest.mark.slow
def test_the_order_of_the_rows_changes_neither_the_list_nor_who_is_held_back(finished, customers, tmp_path):
    options = {"value": 20, "cost": 0.3, "budget": 900, "holdback": 0.2}
    forwards, backwards = (
        uplift.target(finished.folder, customers[:20_000][::step], **options, out=tmp_path / str(step))
        for step in (1, -1)
    )
    assert set(forwards.targets.customer) == set(backwards.targets.customer)


@pytest.mark.slow
def test_each_unit_gets_its_dose_against_churn_within_a_limit_on_complaints(tmp_path):
    random, rows = np.random.default_rng(0), 40_000
    x, z, dose = *random.normal(size=(2, rows)), random.choice([0, 5, 10], rows)

    def saved(dose):
        return np.where(x > 0, 0.03 * dose, 0.1 * (dose > 0))

    churned, complained = random.random((2, rows)) < [0.5 - saved(dose), 0.1 + 0.02 * dose * (z > 0)]
    log = pd.DataFrame({"id": range(rows), "x": x, "z": z, "dose": dose, "churned": churned, "complained": complained})
    design = {"treatment": "dose", "control": 0, "outcome": "churned", "id": "id", "features": "x,z"}
    run = uplift.run(log, **design, minimize=True, dose=True, guardrails="complained", out=tmp_path / "run")
    terms = {"value": 100, "cost": {5: 4, 10: 8}}
    result = uplift.target(run, log, **terms, limit={"complained": 1000}, budget=150_000, out=tmp_path / "list")
    given = result.targets.set_index("id").arm.astype(int).reindex(log.id, fill_value=0).to_numpy()
    assert 999 < result.targets.expected_effect_complained.sum() <= 1000 and result.targets.cost.sum() <= 150_000
    assert (given[(x > 0.5) & (z < -0.5)] == 10).mean() > 0.9 and (given[(x < -0.5) & (z > 0.5)] == 0).mean() > 0.9
    for metric, truth in (("profit", 100 * saved(given) - 0.8 * given), ("effect_complained", 0.02 * given * (z > 0))):
        measured = figure(result, metric, model="policy")
        assert measured.value == pytest.approx(truth.sum(), abs=measured.high - measured.low)
    rules = uplift.rules(run, **terms, out=tmp_path / "rules").rules.set_index("arm")
    assert rules.rule["10"].startswith('"x" >') or rules.rule["10"].startswith('("x" >')
    assert rules.effect[["5", "10"]].tolist() == pytest.approx([-0.1, -0.3], abs=0.06)


@pytest.mark.slow
def test_a_head_count_with_a_moved_model_and_no_ids(finished, customers, tmp_path):
    model = shutil.copytree(Path(finished.folder) / "model", tmp_path / "moved")
    result = uplift.target(model, customers[:500], id="", value=1, count=40, out=tmp_path / "out")
    assert sorted(result.targets.row) == sorted(finished.scores.uplift[:500].nlargest(40).index)
    assert "untested" in result.verdict


def test_nobody_is_treated_at_a_loss(finished, customers, tmp_path):
    result = uplift.target(finished.folder, customers[:500], value=1, cost=2, budget=1e6, csv=True, out=tmp_path)
    assert result.targets.empty and result.verdict.startswith("Treat none")
    assert (tmp_path / "targets.csv").read_text() == "customer,arm,cost,expected_gain\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": "ofer=1"}, "Did you mean 'offer'"),
        ({"cost": -1}, "--cost cannot be -1"),
        pytest.param({"cost": "age"}, "'age' is blank or out of range", marks=pytest.mark.slow),
        ({"cost": "postage"}, "no column 'postage'"),
        ({"cost": 1, "budget": 5, "count": 5}, "not both"),
        ({"cost": "0,5"}, "ambiguous"),
        ({"cost": "offer=1,200"}, "ambiguous"),
        ({"cost": 1, "suppress": pd.DataFrame({"customer": ["x1"]})}, "No id in"),
        ({}, "Missing --cost"),
        ({"cost_per_outcome": -1}, "--cost-per-outcome cannot be -1"),
        ({"cost": 1, "limit": "returns=5"}, "--guardrails"),
        ({"cost": 1, "compare": "membr"}, "Did you mean 'member'.*--keep"),
        ({"cost": 1, "compare": "bought"}, "names the outcome"),
        pytest.param({"cost": 1, "id": "region"}, "several rows that differ", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_is_named(finished, customers, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        uplift.target(finished.folder, customers[:500], value=9, **options, out=tmp_path)


@pytest.mark.slow
def test_a_list_from_unlike_units_or_a_short_one_is_not_credited_with_the_trials_profit(
    finished, trial, customers, tmp_path
):
    middling = finished.scores.uplift.between(*finished.scores.uplift.quantile([0.3, 0.6])).to_numpy()
    result = uplift.target(finished.folder, customers[middling], value=20, cost=0.1, budget=900, out=tmp_path / "a")
    profit = figure(result, "profit", model="policy")
    assert profit.low < (20 * trial.uplift[result.targets.customer - 1] - 0.1).sum() < profit.high
    short = uplift.target(finished.folder, customers, value=20, count=50, out=tmp_path / "b")
    assert np.isnan(figure(short, "profit", model="policy").value) and "untested" in short.verdict


@pytest.mark.slow
@pytest.mark.parametrize("cost", [2e9, 2e-9])
def test_a_budget_buys_the_same_list_in_a_huge_or_a_tiny_currency(finished, customers, tmp_path, cost):
    result = uplift.target(finished.folder, customers, value=30 * cost, cost=cost, budget=500 * cost, out=tmp_path)
    assert set(result.targets.customer) == set(finished.scores.nlargest(500, "uplift").customer)
    assert "for 0.00 " not in result.verdict


@pytest.mark.slow
def test_people_who_opted_out_are_left_out_however_the_list_spells_them(finished, customers, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "PARTITION_BYTES", 20_000)
    people = customers[:3000].assign(email=[f"josé.{n}@example.com" for n in range(3000)])
    spellings = (str, str.upper, lambda text: f" {text.replace('é', 'e')}\u00a0", str.title)
    entries = [spellings[n % 4](email) for n, email in enumerate(people.email[:1000], 1)]
    (tmp_path / "no.csv").write_text("\n".join([*entries, "gone@example.com"]), encoding="utf-8")  # with no header
    options = {"id": "email", "value": 20, "cost": 0, "suppress": tmp_path / "no.csv"}
    result = uplift.target(finished.folder, people, **options, out=tmp_path / "out")
    assert len(result.targets) > 500 and set(result.targets.email) <= set(people.email[1000:])
    assert [result.record.rows[name] for name in ("suppressed", "suppression_ids_not_found")] == [1000, 1]


@pytest.mark.slow
def test_a_list_that_names_some_people_by_other_means_stops_the_run(finished, customers, tmp_path):
    barred = pd.DataFrame({"customer": ["1", "2", *(f"person{n}@example.com" for n in range(30))]})
    with pytest.raises(UsageError, match=r"e-mail addresses \(30\)"):
        uplift.target(finished.folder, customers[:500], value=20, cost=0, suppress=barred, out=tmp_path)


@pytest.mark.slow
def test_no_profit_is_claimed_for_values_that_the_held_out_rows_lack(finished, customers, tmp_path):
    priced = customers[:5000].assign(margin=np.random.default_rng(0).lognormal(2, 1, 5000))
    result = uplift.target(finished.folder, priced, value="margin", cost=0.5, out=tmp_path)
    assert np.isnan(figure(result, "profit", model="policy").value)
    assert "untested" in result.verdict and "--keep" in result.verdict


@pytest.mark.slow
def test_a_constant_column_is_tested_like_a_number_also_on_a_sample(finished, customers, tmp_path, monkeypatch):
    monkeypatch.setattr(held_out_sample, "MAX_HELD_OUT_ROWS", 3000)
    column = uplift.target(finished.folder, customers.assign(fee=0.5), value=20, cost="fee", out=tmp_path / "a")
    plain = uplift.target(finished.folder, customers, value=20, cost=0.5, out=tmp_path / "b")
    assert column.record.rows["test"] == 3000 and "untested" not in column.verdict
    pd.testing.assert_frame_equal(column.metrics, plain.metrics)


def test_amounts_in_another_unit_are_told_from_those_of_a_segment():
    known = np.random.default_rng(0).lognormal(3, 1, 5000)
    assert is_rescaled_amount(100 * known.mean(), known) and is_rescaled_amount(0, known)
    assert not any(is_rescaled_amount(part.mean(), known) for part in np.array_split(np.sort(known), 20))


@pytest.mark.slow
def test_a_value_column_in_another_unit_stops_the_list(finished, customers, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "is_rescaled_amount", lambda mean, known: is_rescaled_amount(100 * mean, known))
    with pytest.raises(UsageError, match=r"'past_spend' has drifted.*--accept drift"):
        uplift.target(finished.folder, customers[:2000], value="past_spend", cost=1, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_text_table_is_parsed_once_with_its_costs_as_it_spells_them(finished, customers, tmp_path, monkeypatch):
    priced = customers[:2000].assign(postage=np.tile([0.25, 1.125], 1000))
    priced.to_csv(tmp_path / "people.csv", sep=";", decimal=",", index=False)
    read, parsed = FileSplit.read, []

    def counting_read(split, *arguments, **options):
        parsed.append(split.file.name)
        return read(split, *arguments, **options)

    monkeypatch.setattr(FileSplit, "read", counting_read)
    options = {"value": 20, "cost": "postage", "budget": 300, "out": tmp_path / "out"}
    targets = uplift.target(finished.folder, tmp_path / "people.csv", **options).targets
    assert sum(name.endswith("people.csv") for name in parsed) == 1
    assert targets.cost.tolist() == priced.set_index("customer").postage[targets.customer.astype(int)].tolist()
    assert 299 < targets.cost.sum() <= 300
