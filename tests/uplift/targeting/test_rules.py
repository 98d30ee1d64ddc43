import contextlib
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from held_out_rows import LABELS, held_out_sample

from liftline import UsageError, uplift
from liftline.artifacts.prepared import ModelCard
from liftline.ingest.features import Feature, Kind
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.report.formatting import MetricLookup
from liftline.uplift.commands.rules import _as_in_input
from liftline.uplift.targeting.campaign import Campaign, parse_terms
from liftline.uplift.targeting.conditions import bin_feature, is_usable, sql_name
from liftline.uplift.targeting.rules import RuleSearch, find_rules
from liftline.uplift.targeting.rules_report import RulesReport
from support import figure

ODD = 'it\'s "odd"; -- <b>'


def evaluate_sql(frame, expressions):
    """Each expression's value for each row, by SQLite. Its `?` and `%` must not be taken for parameters."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("units", database, index=False)
        return [np.array(database.execute(f"SELECT {sql} FROM units").fetchall())[:, 0] for sql in expressions]


def with_blanks(random, values):
    return pd.Series(values).mask(random.random(len(values)) < 0.1)


RAW_COLUMNS = {
    "amounts": (Kind.NUMBER, lambda random: with_blanks(random, random.lognormal(3, 2, 2000).round(2) - 20)),
    "tenths": (Kind.NUMBER, lambda random: random.integers(-30, 30, 2000) / 10),
    "codes past single precision": (Kind.NUMBER, lambda random: random.choice([20260131, 20260215, 20260301], 2000)),
    "days past single precision": (Kind.NUMBER, lambda random: 20260101 + random.integers(31, size=2000)),
    "seconds past single precision": (Kind.NUMBER, lambda random: 1_767_225_600 + random.integers(9000, size=2000)),
    "debts past single precision": (Kind.NUMBER, lambda random: random.integers(60, size=2000) - 20 - 2**25),
    "single precision": (Kind.NUMBER, lambda random: (random.integers(0, 90, 2000) / 10).astype(np.float32)),
    "tiny": (Kind.NUMBER, lambda random: random.normal(0, 1e-9, 2000)),
    "codes": (Kind.NUMBER, lambda random: with_blanks(random, random.choice([1, 2, 5, 9], 2000))),
    "booleans": (Kind.NUMBER, lambda random: random.random(2000) < 0.3),
    "words": (Kind.NUMBER, lambda random: with_blanks(random, random.choice(["Yes", "no", " NO"], 2000))),
    "dates": (
        Kind.TIME,
        lambda random: with_blanks(random, pd.to_datetime(random.integers(0, 900, 2000) * 12, unit="h")),
    ),
    "times within a week": (
        Kind.TIME,
        lambda random: pd.to_datetime(20456 * 86400 + random.integers(7 * 86400, size=2000), unit="s"),
    ),
    "labels": (
        Kind.CATEGORY,
        lambda random: with_blanks(random, random.choice(["O'Neil", " é\n?", '"%s\\', ""], 2000)),
    ),
    "many labels": (Kind.CATEGORY, lambda random: [f"shop {number}" for number in random.geometric(0.1, 2000)]),
    "numbered labels": (Kind.CATEGORY, lambda random: with_blanks(random, random.integers(3, size=2000))),
    "boolean labels": (Kind.CATEGORY, lambda random: random.random(2000) < 0.3),
    "true or blank": (Kind.CATEGORY, lambda random: random.choice([True, None], 2000)),
    "true in any case": (Kind.CATEGORY, lambda random: random.choice(["True", "TRUE", "False"], 2000)),
    "versions": (Kind.CATEGORY, lambda random: random.choice(["2.0", "2.1", "3", "4.0-beta"], 2000)),
    "labels with exponents": (Kind.CATEGORY, lambda random: random.choice([1e-7, 0.5, 2], 2000)),
}


@pytest.mark.parametrize("case", RAW_COLUMNS)
def test_sqlite_gives_every_condition_the_rows_that_the_search_gave_it(case):
    random, (kind, draw) = np.random.default_rng(0), RAW_COLUMNS[case]
    raw = pd.Series(draw(random))
    stored = pa.array(raw.astype(np.float32) if kind is Kind.NUMBER and case != "words" else raw)
    feature = Feature(ODD, kind, flag_words=("no", "yes") if case == "words" else ())
    frame = pd.concat([raw, pd.Series([None], dtype=object)], ignore_index=True).infer_objects().to_frame(ODD)
    for binned in bin_feature(feature, stored, np.arange(2000), random.normal(size=(2000, 1))):
        sides = [*binned.splits, *~binned.splits]
        assert len(sides) >= 2
        pairs = [sides[one] & sides[other] for one, other in random.integers(len(sides), size=(30, 2))]
        allowed = [bins for bins in (*sides, *pairs) if bins.any()]
        found = evaluate_sql(frame, [binned.condition(bins).sql for bins in allowed])
        for bins, rows in zip(allowed, found, strict=True):
            assert ((rows == 1) == np.append(bins[binned.bins], bins[-1])).all(), binned.condition(bins).sql


def test_true_and_false_that_a_file_wrote_as_text_are_found_in_a_column_of_booleans():
    flags = np.arange(100) < 40
    (binned,) = bin_feature(Feature("x", Kind.CATEGORY), pa.array(map(str, flags)), np.arange(100), np.ones((100, 1)))
    (found,) = evaluate_sql(pd.DataFrame({"x": flags}), [binned.condition(np.arange(3) == binned.bins[0]).sql])
    assert (found == flags).all()


def test_no_condition_names_a_label_that_few_units_have():
    labels, units = pa.array(["ann@x.org"] * 500 + ["a", "b"] * 250), np.r_[np.zeros(500, int), np.arange(1, 501)]
    (binned,) = bin_feature(Feature("who", Kind.CATEGORY), labels, units, np.ones((1000, 1)))
    assert binned.labels == ["a", "b"]


def rules_for(random, rows, effect_of, campaign, direction=1, cluster_size=1):
    """The rules of a simulated trial, with each row's true effect and its rule by SQLite."""
    frame = pd.DataFrame({"x": random.normal(size=rows).round(2), "z": random.integers(4, size=rows)})
    effect = effect_of(frame).to_numpy()
    sample = held_out_sample(random, frame.astype(np.float32), effect, direction=direction, cluster_size=cluster_size)
    features = tuple(Feature(name, Kind.NUMBER) for name in frame)
    found = find_rules(sample, RuleSearch(LABELS, features, campaign, 2, rows))
    members = np.array(evaluate_sql(frame, [rule.condition.sql for rule in found.rules])) == 1
    assert (members.sum(axis=0) == 1).all()
    assert members.mean(axis=1) == pytest.approx([rule.share for rule in found.rules])
    return found, effect, members


@pytest.mark.parametrize("direction", [1, -1])
def test_a_planted_rule_is_found_whichever_way_is_better(direction):
    def effect_of(frame):
        return direction * 2.0 * ((frame.x > 0) & frame.z.isin([0, 2]))

    campaign = Campaign(1.0, {"mail": 1.0}, direction=direction)
    found, effect, members = rules_for(np.random.default_rng(0), 12_000, effect_of, campaign, direction)
    assert [rule.arm for rule in found.rules] == ["mail", "none", "none"]
    assert (members[0] == (effect != 0)).mean() > 0.99
    assert found.rules[0].effect.value == pytest.approx(2 * direction, abs=0.25)


def test_the_verdict_says_what_the_rules_do_to_a_guardrail():
    card = ModelCard(2, (), LABELS, "bought", False, "id", False, guardrails=("left",))
    stored = {"robust_left_0": np.zeros(3000), "robust_left_1": np.full(3000, 0.5)}
    sample = held_out_sample(np.random.default_rng(0), {"x": np.arange(3000.0)}, np.ones(3000), stored=stored)
    search = RuleSearch(LABELS, (Feature("x", Kind.NUMBER),), parse_terms(card, "1", [], []), 1, 1000)
    assert "In all, that would change left by 500." in RulesReport(find_rules(sample, search), search, card).verdict()


def test_a_budget_binds_even_where_all_units_respond_alike():
    campaign = Campaign(1.0, {"mail": 0.1}, budget=200)
    found, _, members = rules_for(np.random.default_rng(0), 6000, lambda frame: 0 * frame.x + 2, campaign)
    assert 1700 < sum(rows.sum() for rule, rows in zip(found.rules, members, strict=True) if rule.arm == "mail") <= 2000


def test_a_small_budget_is_spent_although_it_earns_less_than_the_noise_of_all_rows():
    campaign, random = Campaign(1.0, {"mail": 0.01}, budget=10), np.random.default_rng(0)
    found = [rules_for(random, 30_000, lambda frame: 0 * frame.x + 0.15, campaign)[0] for _ in range(5)]
    assert sum(each.rules[0].arm == "mail" for each in found) >= 4


@pytest.mark.parametrize(
    ("slope", "cluster_size", "trials"),
    [(0, 1, 40), *(pytest.param(*case, 500, marks=pytest.mark.slow) for case in ((0, 1), (0.2, 1), (0.2, 20)))],
)
def test_the_measured_profit_and_effects_are_honest_even_for_rules_that_fit_noise(slope, cluster_size, trials):
    random, errors, covered, effects_covered = np.random.default_rng(0), [], [], []
    for _ in range(trials):
        found, effect, members = rules_for(
            random, 3000, lambda frame: slope * frame.x, Campaign(1.0, {"mail": 0.0}), cluster_size=cluster_size
        )
        treating = [(rule, rows) for rule, rows in zip(found.rules, members, strict=True) if rule.arm == "mail"]
        profit, truth = (
            MetricLookup(found.metrics).get("profit", model="rules"),
            sum(effect[r].sum() for _, r in treating),
        )
        if profit.error > 0:
            errors.append((profit.value - truth) / profit.error)
            covered.append(profit.low < truth < profit.high)
        effects_covered += [
            r.effect.low < effect[rows].mean() < r.effect.high for r, rows in treating if r.effect.error > 0
        ]
    assert len(errors) > trials / 2 and abs(np.mean(errors)) < 3.5 / np.sqrt(len(errors))
    assert min(np.mean(covered), np.mean(effects_covered)) > 0.95 - 3.5 * np.sqrt(0.0475 / len(errors))


def test_the_command_writes_sql_that_earns_what_it_says(finished, trial, tmp_path):
    result = uplift.rules(finished, value=20, cost=0.7, budget=12_000, out=tmp_path)
    rules, frame = result.rules, trial.table.to_pandas()
    assert list(rules) == ["rule", "arm", "share", "effect", "low", "high"]
    arms, *members = evaluate_sql(frame, [(tmp_path / "rules.sql").read_text(), *rules.rule])
    assert np.mean(np.equal(members, 1), axis=1) == pytest.approx(rules.share)
    assert 0.7 * (arms == "offer").sum() == pytest.approx(figure(result, "spend").value)
    profit = figure(result, "profit", model="rules")
    assert figure(result, "spend").value <= 12_000 and profit.low > 0
    assert profit.value == pytest.approx((20 * trial.uplift - 0.7)[arms == "offer"].sum(), abs=profit.high - profit.low)
    assert "the model's list earns" in result.verdict


def test_columns_are_named_as_in_the_trials_file(finished):
    (feature,) = _as_in_input([Feature("Past Spend", Kind.NUMBER)], finished.record)
    assert sql_name(feature.name) == '"past_spend"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "regoin"}, "Did you mean 'region'"),
        ({"value": "margin"}, "--keep"),
        ({"budget": 5}, "needs a --cost"),
        ({"depth": 9}, "--depth cannot be 9"),
    ],
)
def test_a_mistake_is_named(finished, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        uplift.rules(finished, **options, out=tmp_path)


def test_a_boolean_column_is_known_as_one_so_that_sql_compares_it_with_no_number(tmp_path):
    pd.DataFrame({"vip": [True, False], "cars": [1, 0]}).to_parquet(path := str(tmp_path / "trial.parquet"))
    preview = Preview.from_table(Table.from_path(path), ["vip", "cars"])
    assert [preview.feature(name).flag_words for name in ("vip", "cars")] == [("false", "true"), ()]


def test_no_rule_uses_a_column_whose_stored_values_its_sql_would_miss(tmp_path):
    days = np.arange(3).astype("timedelta64[D]")
    columns = {"wait": days, "at": pd.Timestamp("2026-01-01") + days, "rate": np.float32([0.1, 0.2, 0.3]), "code": 1}
    pd.DataFrame(columns).to_parquet(path := tmp_path / "trial.parquet")
    preview = Preview.from_table(Table.from_path(str(path)), list(columns))
    assert [name for name in columns if is_usable(preview.feature(name))] == ["at", "rate", "code"]
    assert [name for name in columns if is_usable(preview.feature(name, categorical=True))] == ["code"]
