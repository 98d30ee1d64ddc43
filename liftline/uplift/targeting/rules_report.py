"""The files and the verdict of `uplift rules`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from liftline.artifacts.csv_tables import CommandReport, to_csv
from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.record import RunRecord
from liftline.errors import quote_names
from liftline.report import page
from liftline.report.formatting import MetricLookup, format_interval, significant_sign
from liftline.stats.uplift.policy import EVERYBODY, NOBODY, POLICY
from liftline.uplift.targeting.conditions import sql_text
from liftline.uplift.targeting.held_out_sample import GUARDRAIL_EFFECT
from liftline.uplift.targeting.report import OBSERVATIONAL_NOTE, PAYS, describe_lead, describe_terms, format_money
from liftline.uplift.targeting.rules import RULE, RULES, Rule, RuleSearch, RuleSet

RULES_CSV, RULES_SQL = "rules.csv", "rules.sql"
POLICY_NAMES = {
    RULES: "these rules",
    POLICY: "the model's list",
    EVERYBODY: "treating everybody",
    NOBODY: "treating nobody",
}


def rule_files(rules: Sequence[Rule]) -> dict[str, str]:
    """Return rules.csv, and rules.sql with an expression for a row's arm."""
    rows = [
        (rule.condition.sql, rule.arm, rule.share, rule.effect.value, rule.effect.low, rule.effect.high)
        for rule in rules
    ]
    table = pd.DataFrame(rows, columns=["rule", "arm", "share", "effect", "low", "high"])
    cases = "".join(f"  WHEN {rule.condition.sql} THEN {sql_text(rule.arm)}\n" for rule in rules)
    return {RULES_CSV: to_csv(table), RULES_SQL: f"CASE\n{cases}END\n"}


@dataclasses.dataclass(frozen=True)
class RulesReport:
    """The rules in words.

    Attributes:
        found: The rules and their metrics.
        search: What was looked for.
        card: That of the run's model.
        notes: Sentences on the features that could not be used.
    """

    found: RuleSet
    search: RuleSearch
    card: ModelCard
    notes: Sequence[str] = ()

    @property
    def metrics(self) -> MetricLookup:
        """The metrics, by name."""
        return MetricLookup(self.found.metrics, self.card.binary)

    def render(self, record: RunRecord) -> CommandReport:
        """Return the verdict, the page and the metrics."""
        paragraphs = list(self.verdict())
        html = page.render(
            "rules.html",
            title=f"Rules for {'less' if self.card.minimize else 'more'} {self.card.outcome}",
            answer=paragraphs,
            record=record,
            report=self,
            metrics=self.metrics,
            terms=describe_terms(self.search.campaign, self.card.outcome),
            sql=rule_files(self.found.rules)[RULES_SQL],
            slice_of=RULE.format,
        )
        return CommandReport(paragraphs, html, self.found.metrics)

    def policy_name(self, model: str, arm: str = "") -> str:
        """Return a policy's name in words."""
        return POLICY_NAMES[model] + (f' with "{arm}"' if arm and len(self.search.campaign.costs) > 1 else "")

    def verdict(self) -> Iterator[str]:
        """Yield the verdict's paragraphs."""
        rules, control = self.found.rules, self.card.labels[0]
        treating = [rule for rule in rules if rule.arm != control]
        if len(rules) > 1:
            number = "One rule picks" if len(treating) == 1 else f"{len(treating)} rules pick"
            yield f"{number} {sum(rule.share for rule in treating):.0%} of the units. {self._describe_profit()}"
            for rule in treating:
                yield f'Give "{rule.arm}" where {rule.condition.words} ({rule.share:.0%} of the units).'
        else:
            yield f'Give "{treating[0].arm}" to everybody. {self._describe_profit()}' if treating else "Treat nobody."
            within = "" if self.search.campaign.budget is None else " within the budget"
            yield f"No split of the units earned enough more{within} to stand out from the noise."
        if treating and self.card.guardrails:
            effects = (
                f"{name} by {format_interval(self.metrics.get(GUARDRAIL_EFFECT.format(name), model=RULES))}"
                for name in self.card.guardrails
            )
            yield f"In all, that would change {' and '.join(effects)}."
        if comparison := " ".join(self._compare()):
            yield comparison
        if self.search.campaign.is_free:
            yield "Treatment was taken to be free. Give --value and --cost to weigh it against what it earns."
        if self.card.observational:
            yield OBSERVATIONAL_NOTE
        yield from self.notes

    def _describe_profit(self) -> str:
        profit, spend = self.metrics.get("profit", model=RULES), self.metrics.get("spend", model=RULES).value
        if math.isnan(profit.low):
            return "That is untested: too few of the rows that measure the rules are treated, or they lack overlap."
        costs = f" costs {format_money(spend)} and" if spend else ""
        return (
            f"For {self.search.units:,} units, that{costs} earns a profit of "
            f"{format_interval(profit, label='95% interval ')}, {PAYS[significant_sign(profit)]}."
        )

    def _compare(self) -> Iterator[str]:
        """Yield what the model's list earns, and how the rules fare against it and against the best single arm."""
        metrics, campaign = self.metrics, self.search.campaign
        if not math.isnan((model := metrics.get("profit", model=POLICY)).low):
            yield (
                "Profits are measured on rows that had no part in choosing the rules. "
                f"There the model's list earns {format_interval(model)}."
            )
        profits = {arm: metrics.get("profit", arm, EVERYBODY).value for arm in campaign.costs}
        best, subject = max(profits, key=lambda arm: np.nan_to_num(profits[arm], nan=-np.inf)), "The rules' policy"
        for name, arm in ((POLICY, ""), (EVERYBODY, best)):
            if (lead := metrics.get("profit_difference", arm, f"{RULES} - {name}")).error > 0:
                ignores = " regardless of the budget" * (name == EVERYBODY and campaign.budget is not None)
                yield describe_lead(subject, self.policy_name(name, arm) + ignores, lead)
                subject = "It"


def describe_unused(missing: Sequence[str], untestable: Sequence[str]) -> list[str]:
    """Return sentences on the features that the held-out rows lack, and on those that SQL cannot test."""
    notes = []
    if missing:
        notes.append(
            f"The run is from a version that did not store {quote_names(missing)} with its held-out rows, so no rule "
            "can use them. Train again with `uplift run` to allow that."
        )
    if untestable:
        notes.append(
            "Rules cannot use lists, durations, labels that are stored as times or in single precision, or times that "
            f"are stored as numbers: {quote_names(untestable)}."
        )
    return notes
