"""Limits, costs per outcome, the user's own policy and the list's description, from scores with a known truth."""

import dataclasses

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from held_out_rows import LABELS, held_out_sample
from scipy.optimize import linprog

from liftline import UsageError
from liftline.aggregates import KEY
from liftline.artifacts.prepared import ModelCard
from liftline.ingest.features import Feature, Kind
from liftline.report.formatting import MetricLookup
from liftline.stats.common.intervals import Estimate, Metric
from liftline.transforms.uplift.targeting import AllocateWithinLimits
from liftline.uplift.scores import RowIdentity, ScoredBatch
from liftline.uplift.targeting import campaign as campaigns
from liftline.uplift.targeting import composition
from liftline.uplift.targeting.campaign import GuardrailLimit, parse_terms
from liftline.uplift.targeting.evaluation import evaluate_policy
from liftline.uplift.targeting.offers import AllocatedUnits, EligibleUnits, OfferSummary, build_offer_rows
from liftline.uplift.targeting.own_policy import read_own_policy
from liftline.uplift.targeting.report import CampaignSummary, verdict
from support import output_of

CARD = ModelCard(2, (), LABELS, "bought", False, "id", False)
GUARDED = dataclasses.replace(CARD, guardrails=("left", "margin"))
IDENTITY = RowIdentity("id", {"id": pa.int64()})
ROWS = 20_000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def scored_batch(scores, **columns):
    rows = len(next(iter(scores.values())))
    return ScoredBatch(pa.record_batch({"id": np.arange(rows), **columns}), pa.record_batch(scores), {}, {})


def eligible(scores, campaign):
    rows = build_offer_rows(scored_batch(scores), campaign, IDENTITY, has_suppression=False)
    return EligibleUnits.from_rows(rows.sort_by(KEY), campaign, IDENTITY)


def evaluated(sample, campaign, compare=None):
    """The evaluation for units that are just like the held-out rows."""
    (rows,) = sample.rows().to_batches()
    population = OfferSummary.from_units(
        eligible(dict(zip(rows.schema.names, rows.columns, strict=True)), campaign), campaign
    )
    return evaluate_policy(sample, population, LABELS, campaign, compare)


def assert_near(estimate, truth):
    assert abs(estimate.value - truth) < 3.5 * estimate.error < abs(truth)


def test_beam_keeps_a_budget_and_two_limits_and_earns_what_the_linear_programme_does(random):
    card = dataclasses.replace(GUARDED, labels=("none", "mail", "call"))
    uplift, left, margin = random.normal([[[1]], [[0.1]], [[-0.3]]], 0.5, (3, 2, 300))
    names = [f"{kind}_{arm}" for kind in ("uplift", "effect_left", "effect_margin") for arm in card.labels[1:]]
    limits = campaigns._parse_limits(["Left=2", "margin>=-10"], card.guardrails)
    campaign = dataclasses.replace(
        parse_terms(card, "3", ["mail=1", "call=2"], []), budget=200, guardrail_limits=limits
    )
    units = eligible(dict(zip(names, [*uplift, *left, *margin], strict=True)), campaign)

    def build(pipeline):
        summary = (
            pipeline | "Summary" >> beam.Create([0]) | beam.Map(lambda _: OfferSummary.from_units(units, campaign))
        )
        passes = tuple(pipeline | str(n) >> beam.Create([units.rows[:99], units.rows[99:]]) for n in range(2))
        return (
            passes | AllocateWithinLimits(campaign, summary) | beam.Map(AllocatedUnits.target_rows, campaign, IDENTITY)
        )

    targets, cost = pa.Table.from_batches(output_of(build)).to_pandas(), np.repeat([1, 2], 300)
    chosen = (targets.arm == "call").to_numpy(int), targets.id
    assert targets.id.is_unique and (targets.expected_effect_left == left[chosen]).all()
    assert targets.cost.sum() <= 200 and left[chosen].sum() <= 2 and margin[chosen].sum() >= -10
    rows = np.vstack([cost, left.ravel(), -margin.ravel(), np.tile(np.eye(300), 2)])
    best = linprog(cost - 3 * uplift.ravel(), rows, [200, 2, 10, *[1] * 300])
    assert (best.ineqlin.marginals[:3] < 0).all()
    assert (targets.expected_gain - targets.cost).sum() == pytest.approx(-best.fun, rel=0.01)


@pytest.mark.parametrize("understated", [1, 3])
def test_held_out_rows_test_a_limit_and_tell_when_the_model_understates_the_harm(random, understated):
    effect, harm = random.random((2, ROWS))
    stored = {"effect_left_mail": harm, "robust_left_0": random.normal(size=ROWS), "robust_left_1": understated * harm}
    terms = parse_terms(dataclasses.replace(CARD, guardrails=("left",)), "1", ["0"], [])
    campaign = dataclasses.replace(terms, guardrail_limits=(GuardrailLimit("left", ROWS / 6),))
    evaluation = evaluated(held_out_sample(random, {}, effect, stored=stored), campaign)
    metrics = MetricLookup(evaluation.metrics)  # the best list is those whose effect is over their harm
    assert_near(metrics.get("profit", model="policy"), ROWS / 3)
    assert_near(metrics.get("effect_left", model="policy"), understated * ROWS / 6)
    expected = dataclasses.replace(metrics.all("expected_profit")[0], metric="expected_gain", model="")
    summary = CampaignSummary(campaign, "bought", False, [expected, *evaluation.metrics], evaluation.curves)
    text = " ".join(verdict(summary, {"treated": 1, "eligible": ROWS}))
    assert ("would break that limit" in text) == (understated > 1)


@pytest.mark.parametrize("minimize", [False, True])
def test_a_voucher_also_costs_for_those_who_would_have_bought_anyway(random, minimize):
    uplift, stays = np.full(ROWS, 0.4), np.tile([0.05, 0.55], ROWS // 2)
    card = dataclasses.replace(CARD, minimize=minimize)
    campaign = parse_terms(card, "10", ["5"] * minimize, ["mail=-5" if minimize else "5"])
    sample = held_out_sample(
        random, {}, card.direction * uplift, direction=card.direction, baseline=1 - stays if minimize else stays
    )
    metrics = MetricLookup(evaluated(sample, campaign).metrics)  # it earns 4, and costs 2.25 or 4.75
    assert metrics.get("expected_profit", model="policy").value == pytest.approx(ROWS / 2 * 1.75)
    assert_near(metrics.get("profit", model="policy"), ROWS / 2 * 1.75)
    assert_near(metrics.get("held_out_spend", model="policy"), ROWS / 2 * 2.25)


def test_an_own_rule_is_read_as_arms_flags_or_scores_and_paired_with_the_list(random):
    effect, campaign = random.uniform(-2, 2, ROWS), parse_terms(CARD, "1", ["0.5"], [])
    columns = {
        "arms": pa.array(np.where(effect > 1, "Mail", "none"), mask=effect < -1),
        "flags": np.where(effect > 1, "yes", "no"),
        "scores": -effect,
        "random": effect > 0.5,
    }
    sample = held_out_sample(random, columns, effect)
    for column, arm, truth in (("arms", "", 0.25), ("flags", "mail", 0.25), ("scores", "mail", -0.375 * 1.75)):
        evaluation = evaluated(sample, campaign, column)
        metrics = MetricLookup(evaluation.metrics)
        own, lead = metrics.get("profit", arm, column), metrics.get("profit_difference", arm, f"policy - {column}")
        assert evaluation.own_policy.kind == column
        assert_near(own, truth * ROWS)
        assert lead.value == pytest.approx(metrics.get("profit", model="policy").value - own.value)
        assert (lead.error < own.error) == (column != "scores")  # the rows that both treat cancel
    same = MetricLookup(evaluated(sample, campaign, "random").metrics).get(
        "profit_difference", "mail", "policy - own_random"
    )
    assert (same.value, same.error) == (0, 0)


def test_free_lists_are_compared_with_others_of_as_many_units(random):
    effect = random.uniform(-2, 2, ROWS)
    sample = held_out_sample(random, {"mine": -effect}, effect)
    metrics = MetricLookup(evaluated(sample, parse_terms(CARD, "1", ["0"], []), "mine").metrics)
    assert metrics.get("held_out_treated", "mail", "mine").value == pytest.approx((effect > 0).sum(), rel=0.01)
    assert_near(metrics.get("profit", "mail", "mine"), -ROWS / 2)
    everybody, half = (metrics.get("profit", "mail", name).value for name in ("everybody", "random"))
    assert half == pytest.approx(everybody * (effect > 0).mean(), rel=0.01)


@pytest.mark.parametrize(
    ("cells", "kind", "arms"),
    [
        ([20, 0, None, 1], "arms", [1, -1, -1, 0]),
        ([1, 0, None, 1], "flags", [0, -1, -1, 0]),
        ([20, 7, 1, 0], "scores", [0] * 4),
    ],
)
def test_bare_amounts_name_the_doses(cells, kind, arms):
    rows = pa.record_batch({"arm": ["none"] * 4, "column_mine": cells})
    own, policies = read_own_policy(rows, "mine", ("none", "1%", "20%"), ["1%", "20%"])
    assert (own.kind, policies[0].arms.tolist()) == (kind, arms)


@pytest.mark.parametrize(("binary", "cost"), [(False, []), (True, ["4"])])
def test_a_reward_for_staying_cannot_become_an_income(binary, cost):
    with pytest.raises(UsageError, match="give --cost 5 too"):
        parse_terms(dataclasses.replace(CARD, minimize=True, binary=binary), "10", cost, ["-5"])


@pytest.mark.parametrize(("treated", "words"), [(1, "write 'margin>=-50'"), (0, "such as that on margin")])
def test_the_verdict_names_a_limit_that_misses_the_fall_or_empties_the_list(treated, words):
    campaign = parse_terms(GUARDED, "1", ["1"], [])
    campaign = dataclasses.replace(campaign, guardrail_limits=(GuardrailLimit("margin", 50),))
    summary = CampaignSummary(campaign, "bought", False, [Metric("expected_effect_margin", Estimate(-80.0), "mail")])
    assert words in " ".join(verdict(summary, {"treated": treated, "eligible": 9}))


def test_a_column_that_is_no_policy_is_refused(random):
    sample = held_out_sample(
        random, {"note": ["mail", "later"] * 250, "empty": pa.nulls(500, pa.string())}, np.ones(500)
    )
    sample = dataclasses.replace(sample, table=sample.table.append_column("column_given", sample.table["arm"]))
    for column, message in (("note", "holds 'later'"), ("empty", "blank in all"), ("given", "that the trial gave")):
        with pytest.raises(UsageError, match=message):
            evaluated(sample, parse_terms(CARD, "1", [], []), column)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["lft=5"], "Did you mean 'left'"),
        (["5"], "GUARDRAIL=X"),
        (["left=5%"], "GUARDRAIL=X"),
        (["left=nan"], "cannot be nan"),
        (["margin=-5"], "'margin>=-5'"),
        (["left=1", "left=2"], "twice"),
    ],
)
def test_a_wrong_limit_is_named(entries, message):
    with pytest.raises(UsageError, match=message):
        campaigns._parse_limits(entries, GUARDED.guardrails)


def test_doses_are_offered_in_order_and_each_needs_a_cost():
    card = dataclasses.replace(CARD, labels=("none", "10%", "20%", "5%"), dose=True, minimize=True)
    assert list(parse_terms(card, "1", [], ["5%=1", "10%=2", "20%=4"]).costs) == ["5%", "10%", "20%"]
    with pytest.raises(UsageError, match="no --cost for '20%'"):
        parse_terms(card, "1", [], ["5%=1", "10%=2"])
    with pytest.raises(UsageError, match="Give 40"):
        parse_terms(card, "-40", [], [])


def test_a_list_is_described_by_what_sets_it_apart_and_by_no_rare_value(random, monkeypatch):
    monkeypatch.setattr(composition, "SAMPLED_UNITS", 3000)
    age, plan = random.integers(20, 60, ROWS), random.choice(["free", "paid"], ROWS).astype(object)
    listed = (age >= 50) & (plan == "paid")
    plan[np.flatnonzero(listed)[:15]] = "ann@x.org"
    features = [Feature("noise", Kind.NUMBER), Feature("plan", Kind.CATEGORY), Feature("age", Kind.NUMBER)]
    scored = scored_batch({"uplift_mail": 1.0 * listed}, noise=random.random(ROWS), plan=plan, age=age)
    campaign = parse_terms(CARD, "1", [], [])
    rows = build_offer_rows(scored, campaign, IDENTITY, has_suppression=False)
    arms = composition.sample_arms(AllocatedUnits._from_arms(rows, campaign, listed - 1, np.ones(ROWS, bool)))
    described = composition.describe_list(composition.sample_features(scored, features, "id"), arms, features, ["mail"])
    assert [trait.text.split()[0] for trait in described.traits] == ["age", "plan"] and "ann@" not in str(described)
    cut = float(described.traits[0].text.removeprefix("age is over "))
    assert described.traits[0].shares == pytest.approx([(age[g] > cut).mean() for g in (listed, ~listed)], abs=0.03)


@pytest.mark.parametrize(("kind", "low", "high"), [(Kind.NUMBER, 51.46, 51.54), (Kind.TIME, 20456, 20464)])
def test_a_statement_about_a_list_holds_for_the_rows_that_it_is_written_of(random, kind, low, high):
    numbers = random.uniform(low, high, ROWS)
    statements = composition._statements(Feature("x", kind), pa.array(numbers), np.arange(ROWS))
    above = {text.split()[-1]: holds for text, holds in statements.items() if " over " in text or " after " in text}
    assert len(above) >= 3
    for cut, holds in above.items():
        least = np.datetime64(cut).astype(int) + 1 if kind is Kind.TIME else float(cut)
        assert (holds == (numbers > least)).mean() > 0.999


def test_scores_whose_order_single_precision_has_lost_are_refused():
    def read(step):
        rows = pa.record_batch({"column_mine": (1e12 + step * np.arange(500)).astype(np.float32)})
        return read_own_policy(rows, "mine", ("none", "mail"), ["mail"])[0]

    assert read(1e6).kind == "scores"
    with pytest.raises(UsageError, match="last digits"):
        read(1)
