"""Off-policy evaluation without Beam: the estimators, their intervals, the checks and bad input."""

import bandit_logs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from liftline.errors import CheckFailed, UsageError
from liftline.ingest.values import to_keys
from liftline.recs.off_policy import evaluation
from liftline.recs.off_policy.checks import check_policy
from liftline.recs.off_policy.log import Rows
from liftline.stats.ranking.off_policy import ESTIMATORS

BANDIT = bandit_logs.simulate(0, rows=8000, items=12, rate=0.1, rows_per_user=4)


@pytest.fixture
def log():
    return BANDIT.log.to_pandas()


@pytest.fixture
def policy():
    return BANDIT.policy.to_pandas()


def checked(log, policy, accept=(), **options):
    placed, totals, described, _ = bandit_logs.evaluate(pa.table(log), pa.table(policy), **options)
    return check_policy(placed, totals, described, accept)


def figures(result):
    estimates = result.estimates
    return [(each.value, each.low, each.high) for each in (*estimates.values.values(), *estimates.differences.values())]


def lists_for(log, length=3):
    user, rank = np.indices((log["user"].max() + 1, length)).reshape(2, -1)
    return pd.DataFrame({"user": user, "rank": rank + 1, "item": (user + rank) % 12})


def test_estimates_equal_their_formulas(log, policy):
    _, totals, described, profile = bandit_logs.evaluate(BANDIT.log, BANDIT.policy)
    log["fold"] = described.read(bandit_logs.as_read(BANDIT.log)[0]).fold

    def predict(rows):
        item = np.searchsorted(profile.items, to_keys(pa.array(rows["item"])))
        model, fold = profile.rewards, rows["fold"]
        return model.position_means[fold, rows["position"] - 1] * model.item_factors[fold, item]

    weight = log.merge(policy, how="left")["probability"] / log["propensity"]
    offered = log[["segment", "position", "fold"]].merge(policy)
    direct = (offered["probability"] * predict(offered)).sum() / len(log)
    expected = {
        "dr": direct + (weight * (log["reward"] - predict(log))).mean(),
        "snips": np.average(log["reward"], weights=weight),
        "ips": (weight * log["reward"]).mean(),
    }
    estimates = totals.sums.estimates()
    assert {name: estimate.value for name, estimate in estimates.values.items()} == pytest.approx(expected)
    assert estimates.effective_rows == pytest.approx(weight.sum() ** 2 / (weight**2).sum())
    assert estimates.differences["ips"].value == pytest.approx(expected["ips"] - log["reward"].mean())


def test_a_fold_is_predicted_without_its_own_rewards(log):
    _, _, described, before = bandit_logs.evaluate(BANDIT.log, BANDIT.policy)
    log.loc[described.read(bandit_logs.as_read(BANDIT.log)[0]).fold == 0, "reward"] = 0
    after = bandit_logs.evaluate(pa.table(log), BANDIT.policy)[3]
    for name, fitted in vars(before.rewards).items():
        assert np.allclose(fitted[0], getattr(after.rewards, name)[0])
        assert not np.allclose(fitted[1], getattr(after.rewards, name)[1])


def test_the_logging_policy_gets_its_own_rate_with_a_binomial_interval(log):
    log = log.drop(columns="user").assign(propensity=1 / 12, item=np.arange(len(log)) % 12, position=1)
    estimates = checked(log, pd.DataFrame({"item": range(12), "probability": 1 / 12})).estimates
    exact, value = stats.binomtest(log["reward"].sum(), len(log)).proportion_ci(), estimates.values["snips"]
    assert value.value == pytest.approx(log["reward"].mean())
    assert (value.low, value.high) == pytest.approx(exact, rel=0.02)
    difference = estimates.differences["snips"]
    assert (difference.low, difference.high) == pytest.approx((0, 0), abs=0.25 * value.margin())


def test_order_and_sharding_change_nothing(log, policy):
    shuffled = checked(log.sample(frac=1, random_state=0), policy[::-1], batch_rows=500)
    assert np.allclose(figures(shuffled), figures(checked(log, policy)))


def test_repeating_each_users_rows_barely_narrows_the_interval(log, policy):
    once, often = (checked(rows, policy).estimates.values["ips"] for rows in (log, pd.concat([log] * 9)))
    assert often.margin() > 0.9 * once.margin()


@pytest.mark.parametrize(
    "design",
    [
        {"rows": 3000, "items": 10},
        pytest.param({"rows": 10_000, "rate": 0.005, "skew": 1.4}, marks=pytest.mark.slow),
        pytest.param({"rows_per_user": 50, "rate": 0.1}, marks=pytest.mark.slow),
        pytest.param({"amounts": True}, marks=pytest.mark.slow),
    ],
)
def test_intervals_cover_the_truth(design):
    covered = []
    for seed in range(100):
        bandit = bandit_logs.simulate(seed, **design)
        estimates, gain = bandit_logs.evaluate(bandit.log, bandit.policy)[1].sums.estimates(), bandit.logging_value
        pairs = [(estimates.values[name], bandit.value) for name in ESTIMATORS]
        pairs += [(estimates.differences[name], bandit.value - gain) for name in ESTIMATORS]
        covered.append([estimate.low <= truth <= estimate.high for estimate, truth in pairs])
    assert np.mean(covered, axis=0).min() >= 0.88  # three standard errors below 95%


def test_a_policy_that_is_joined_by_context_gives_the_same_sums(log, monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_ROWS", 700)
    lists = pa.table(lists_for(log)[30:])
    placed, held, described, profile = bandit_logs.evaluate(BANDIT.log, lists)
    parts = described.read(bandit_logs.as_read(BANDIT.log)[0], True), placed.source.read(bandit_logs.as_read(lists)[0])
    rows = Rows.from_arrow(pa.Table.from_batches([part.to_arrow() for part in parts]).sort_by("key"))
    joined = evaluation.PolicyEvaluator(placed, profile, None).evaluate_contexts(rows)
    assert joined.counts == held.counts and held.counts["without_policy"] == (log["user"] < 10).sum()
    assert np.allclose(joined.sums.by_bucket, held.sums.by_bucket)


@pytest.mark.parametrize(("log_base", "own_base"), [(0, 0), (0, 1), (1, 0)])
def test_either_file_may_count_from_0_or_1(log, policy, log_base, own_base):
    renumbered = log.assign(position=log["position"] - 1 + log_base)
    for table, column in ((policy, "position"), (lists_for(log), "rank")):
        moved = table.assign(**{column: table[column] - 1 + own_base})
        top = 1 if column == "rank" and own_base < log_base else None  # which is in doubt, as the next test has it
        assert np.allclose(figures(checked(renumbered, moved, first_position=top)), figures(checked(log, table)))


def test_positions_that_are_in_doubt_stop_until_the_top_is_named(log, policy):
    stray = log.assign(position=log["position"].where(log.index >= 20, 0))
    cases = [
        (log[log["position"] > 1], policy, 1, log[log["position"] > 1], policy[policy["position"] > 1]),
        (log.drop(columns="position"), lists_for(log), 1, log.assign(position=1), lists_for(log, 1)),
        (log, lists_for(log).eval("rank = rank - 1"), 1, log, lists_for(log)),
        (stray, lists_for(log), 1, log[20:], lists_for(log)),
        (log, policy[policy["position"] < 3].eval("position = position - 1"), 1, log, policy[policy["position"] < 3]),
    ]
    for doubtful_log, doubtful_policy, top, *plain in cases:
        with pytest.raises(UsageError, match="--first-position"):
            checked(doubtful_log, doubtful_policy)
        named = checked(doubtful_log, doubtful_policy, first_position=top)
        assert named.estimates.values["ips"].value == pytest.approx(checked(*plain).estimates.values["ips"].value)


def test_only_the_positions_that_lists_fill_count(log):
    for result in (checked(log, lists_for(log, 2)), checked(log, lists_for(log, 5), k=2)):
        assert result.estimates.rows == (log["position"] < 3).sum()
        assert result.estimates.logging.value == pytest.approx(log["reward"][log["position"] < 3].mean())


def test_ids_may_be_text_in_one_file_and_numbers_in_the_other(log, policy):
    texts = policy.astype({"item": str, "segment": str})
    assert np.allclose(figures(checked(log, texts)), figures(checked(log, policy)))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("propensity", 0, "'propensity' is 0"),
        ("propensity", -1.2, "negative"),
        ("propensity", 12.5, "above 1"),
        ("propensity", np.inf, "above 1"),
        ("propensity", np.nan, "'propensity' is blank"),
        ("position", 1.5, "not a whole number"),
        ("position", np.nan, "not a whole number"),
        ("item", np.nan, "'item' is blank"),
        ("reward", -3, "negative or infinite"),
    ],
)
def test_a_bad_value_is_refused_with_its_row(log, policy, column, value, message):
    log[column] = log[column].where(log.index != 6, value)
    with pytest.raises(UsageError, match=f"{message}.* in data row 7 "):
        checked(log, policy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda policy: policy.eval("probability = probability * 0.9"), "add up to 0.9,"),
        (lambda policy: policy.eval("probability = probability * 100"), "percentage"),
        (lambda policy: policy.drop(columns="segment"), "second probability.*--context"),
        (lambda policy: policy.eval("segment = segment + 5"), "No row of --log has a user or a context"),
        (lambda policy: policy.eval("position = position * 10"), "begins at 10"),
        (lambda policy: policy.eval("item = item + 100"), "About 100% of the policy's impressions"),
        (lambda policy: policy.query("segment == 0"), "--accept coverage"),
    ],
)
def test_a_bad_policy_is_refused(log, policy, change, message):
    with pytest.raises(UsageError, match=message):
        checked(log, change(policy))


def test_a_list_may_repeat_a_row_but_not_a_rank(log):
    lists = lists_for(log)
    assert np.allclose(figures(checked(log, pd.concat([lists, lists[:9]]))), figures(checked(log, lists)))
    with pytest.raises(UsageError, match="two items of one rank"):
        checked(log, pd.concat([lists, lists[:1].assign(item=5)]))


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda log: log.eval("propensity = propensity / 3"), "weights"),
        (lambda log: log.eval("propensity = propensity * 1.3"), "weights"),
        (lambda log: log.query("not (item < 3 and segment == 0)"), "weights"),
        (lambda log: log.query("item > 2"), "support"),
        (lambda log: log.assign(propensity=log["propensity"].where(log.index != 6, 1e-6)), "sample-size"),
    ],
)
def test_a_log_that_cannot_support_the_policy_stops_unless_that_is_accepted(log, policy, change, check):
    with pytest.raises(CheckFailed, match=f"--accept {check}"):
        checked(change(log), policy)
    assert "accepted" in {finding.level for finding in checked(change(log), policy, [check, "weights"]).findings}


@pytest.mark.parametrize(("reward", "message"), [(0, "no row of --log has a reward"), (1, "only shown, too")])
def test_rewards_must_vary(log, policy, reward, message):
    with pytest.raises(UsageError, match=message):
        checked(log.assign(reward=reward), policy)


def test_a_few_users_give_no_estimate(log, policy):
    with pytest.raises(CheckFailed, match="Only about 8 users"):
        checked(log.eval("user = user % 8"), policy, ["weights"])


def test_items_that_a_log_lacks_by_chance_do_not_stop_it():
    bandit = bandit_logs.simulate(0, rows=5000, items=10_000, positions=1, skew=0.3)
    assert {finding.level for finding in checked(bandit.log, bandit.policy).findings} == {"pass"}


def test_a_bias_too_small_to_stop_widens_the_interval():
    bandit = bandit_logs.simulate(0, rows=20_000, items=5, skew=0, rate=0.1)
    uniform = pd.DataFrame({"item": range(5), "probability": 0.2})
    right, off = (checked(bandit.log.to_pandas().assign(propensity=p), uniform).estimates for p in (0.2, 0.197))
    value = right.values["snips"]
    assert off.values["snips"].margin() == pytest.approx(value.margin() + 0.015 * value.value, rel=0.02)


def test_users_for_whom_the_logger_had_no_choice_are_unsupported(log):
    log.loc[log["user"] < 200, ["item", "propensity"]] = 11, 1
    result = checked(log, lists_for(log), ["support", "weights"])
    unsupported = (log["user"] < 200) & ((log["user"] + log["position"] - 1) % 12 != 11)
    assert result.estimates.unsupported.value == pytest.approx(unsupported.mean())
    with pytest.raises(CheckFailed, match="--accept support"):
        checked(log, lists_for(log))


def test_a_table_from_0_is_not_moved_onto_a_log_that_may_lack_its_top(log, policy):
    with pytest.raises(UsageError, match="--first-position"):
        checked(log, pd.concat([policy, policy.query("position == 1").assign(position=0)]))


def test_a_list_may_not_repeat_an_item(log):
    with pytest.raises(UsageError, match="one item at two ranks"):
        checked(log, lists_for(log).assign(item=3))
