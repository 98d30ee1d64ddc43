import numpy as np
import pytest

from liftline.stats.common.intervals import Estimate, Metric
from liftline.uplift.targeting.campaign import Campaign
from liftline.uplift.targeting.report import CampaignSummary, verdict

LEADS = {"nobody": 500, "everybody": 200, "random": 200, "likeliest_buyers": 200}


def summary_with(leads, profit=500.0, expected=500.0, arm="mail", budget=100):
    metrics = [Metric("spend", Estimate(100), "mail"), Metric("expected_gain", Estimate(600), "mail")]
    metrics += [Metric("expected_profit", Estimate(expected), model="policy")]
    metrics += [Metric("profit", Estimate(profit, 20, 200), model="policy")]
    for baseline, lead in leads.items():
        own_arm = "" if baseline == "nobody" else arm
        metrics += [Metric("profit", Estimate(500 - lead, 20, 200), own_arm, baseline)]
        metrics += [Metric("profit_difference", Estimate(lead + 0 * profit, 20, 200), own_arm, f"policy - {baseline}")]
    curves = [{"arm": "mail", "model": baseline} for baseline in ("random", "likeliest_buyers")]
    return CampaignSummary(Campaign(1, {"mail": 1, "call": 1}, budget), "bought", False, metrics, curves)


@pytest.mark.parametrize("expected", [500, 5000])
@pytest.mark.parametrize("arm", ["mail", "call"])
@pytest.mark.parametrize(
    ("baseline", "name"),
    [
        ("nobody", "treating nobody"),
        ("everybody", "treating everybody"),
        ("random", "a random list"),
        ("likeliest_buyers", "the likeliest buyers"),
    ],
)
def test_the_verdict_names_an_alternative_that_is_clearly_better_and_no_other(baseline, name, arm, expected):
    summary = summary_with(LEADS | {baseline: -370}, expected=expected, arm=arm)
    text = " ".join(verdict(summary, {"treated": 100, "eligible": 1000}))
    assert f"loses to {name}" in text and "by 370 (331 to 409)" in text and text.count("loses to") == 1


@pytest.mark.parametrize("treated", [0, 5])
def test_a_better_alternative_is_named_beside_a_list_that_is_empty_or_too_short_to_test(treated):
    summary = summary_with({"everybody": -370}, profit=np.nan, budget=None)
    text = " ".join(verdict(summary, {"treated": treated, "eligible": 1000}))
    assert 'treating everybody with "mail" would earn more: 870 (831 to 909)' in text
