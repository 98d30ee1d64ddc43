"""Whether a log can say what a policy would earn. `benchmarks/off_policy.py` measures the rate of false stops."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from liftline.artifacts.checks import Finding
from liftline.errors import CheckFailed, UsageError
from liftline.recs.evaluation import MAX_MISMATCH_SHARE
from liftline.recs.off_policy.evaluation import PolicySums
from liftline.recs.off_policy.log import BanditLog
from liftline.recs.off_policy.policies import Policy
from liftline.report.formatting import format_interval
from liftline.stats.common import disclosure
from liftline.stats.ranking.off_policy import OffPolicyEstimates

MIN_EFFECTIVE_ROWS = 100
MIN_EFFECTIVE_REWARDS = 10  # below which the verdict warns
MAX_BIAS = 0.02  # as a share of the value. Less than this is allowed for in the intervals
STOP_ERRORS = 4.5  # the standard errors by which a sign of bias must stand out to stop the command
MAX_SHARE_WITHOUT_POLICY = 0.05


@dataclasses.dataclass(frozen=True)
class PolicyResult:
    """A policy, with its estimates, its `PolicySums.counts` and what the checks found."""

    policy: Policy
    estimates: OffPolicyEstimates
    counts: dict[str, int]
    findings: list[Finding]


def check_policy(policy: Policy, totals: PolicySums, log: BanditLog, accept: Collection[str]) -> PolicyResult:
    """Return a policy's estimates, or stop unless every check passes or is named in `accept`."""
    counts, accepted = totals.counts, {name.casefold() for name in accept}
    if counts["without_policy"] == counts["in_filled_positions"]:
        raise UsageError(f"No row of --log has a user or a context of {policy.title}. Spell them alike in both files.")
    if counts.get("unknown_users", 0) >= MAX_MISMATCH_SHARE * counts["in_filled_positions"] and "users" not in accepted:
        raise CheckFailed(
            f"{counts['unknown_users']:,} rows of --log are of users that the run does not know. Spell their ids as in "
            "its clicks. If they are new, and so get the fallback list, pass --accept users."
        )
    assert totals.sums is not None
    if not totals.sums.powers[-1]:
        raise UsageError(
            f"No row of --log in the positions and contexts of {policy.title} has a reward. Give a longer log."
        )
    estimates = totals.sums.estimates()
    findings = [*_check_rows(counts, log), *check_estimates(estimates)]
    for finding in findings:
        if finding.level == "stop" and (name := _option(finding)) not in accepted:
            raise CheckFailed(
                f"The log cannot evaluate {policy.title}. {finding.message} To overrule this, pass --accept {name}."
            )
    if not disclosure.may_show(estimates.buckets):
        raise CheckFailed(
            f"Only about {estimates.buckets} users or rows of the log agree with {policy.title}, and an "
            f"estimate needs {disclosure.MIN_UNITS}. Give a larger log."
        )
    findings = [dataclasses.replace(each, level="accepted") if each.level == "stop" else each for each in findings]
    return PolicyResult(policy, estimates, counts, findings)


def _option(finding: Finding) -> str:
    return finding.check.lower().replace(" ", "-")


def _check_rows(counts: Mapping[str, int], log: BanditLog) -> Iterator[Finding]:
    """Yield whether a model has learned from the log's rows, and whether the policy covers them."""
    if "rewarded" in counts and log.time:
        yield Finding("Leak", "pass", "Only rows that are later than the run's last click count.")
    elif "rewarded" in counts:
        share, which = max(
            (counts["listed_in_training"] / max(counts["listed_rewarded"], 1), "rewards of listed items"),
            (counts["in_training"] / counts["rewarded"], "rewards"),
            key=lambda found: found[0],
        )
        message = f"{share:.1%} of the {which} are for pairs of a user and an item that the run was trained on."
        fix = " It may have learned from these very rows. Give a later log, or give --time to both commands."
        yield Finding("Leak", "stop", message + fix) if share > MAX_BIAS else Finding("Leak", "pass", message)

    missing, rows = counts["without_policy"], counts["in_filled_positions"]
    message = f"The policy has no item for the user, context or position of {missing:,} of {rows:,} impressions."
    if missing > MAX_SHARE_WITHOUT_POLICY * rows:
        yield Finding("Coverage", "stop", f"{message} The estimate would hold only for the others.")
    elif missing:
        yield Finding("Coverage", "warn", f"{message} They are left out of both policies' figures.")
    else:
        yield Finding("Coverage", "pass", "The policy says what to show in every impression.")


def check_estimates(estimates: OffPolicyEstimates) -> Iterator[Finding]:
    """Yield whether the log supports the policy, whether its propensities add up, and whether it is large enough."""
    lacking = estimates.unsupported
    if lacking.value > max(MAX_BIAS, STOP_ERRORS * lacking.error):
        yield Finding(
            "Support",
            "stop",
            f"About {lacking.value:.0%} of the policy's impressions are of items that the log never shows in those "
            "positions, or that differ from one with the propensity 1, so nothing says what they would earn. Check "
            "that ids are spelled alike, or keep the policy to items that were explored.",
        )
    else:
        yield Finding("Support", "pass", "There is no sign that the policy shows what the logging policy never would.")

    size = f"The {estimates.rows:,} impressions are worth {estimates.effective_rows:,.0f} of the policy's own"
    if not estimates.effective_rows >= MIN_EFFECTIVE_ROWS:
        yield Finding(
            "Sample size",
            "stop",
            f"{size} (the effective sample size), and {MIN_EFFECTIVE_ROWS} are needed. The logging policy seldom "
            "shows what this one does, so give a longer log, or one with more exploration.",
        )
    elif estimates.effective_rewards < MIN_EFFECTIVE_REWARDS:
        rewards = (
            f"An effective sample of {estimates.effective_rows:,.0f} holds {estimates.effective_rewards:.1f} rewards"
        )
        yield Finding("Sample size", "warn", f"{rewards} at the log's rate, so the estimate is rough.")
    else:
        yield Finding("Sample size", "pass", f"{size}.")

    weight = estimates.mean_weight
    message = f"The mean importance weight is {format_interval(weight)}, and should be 1."
    if abs(weight.value - 1) <= max(MAX_BIAS, STOP_ERRORS * weight.error):
        yield Finding("Weights", "pass", message)
    else:
        cause = "the logging policy never or hardly shows some users what this one does, or " * (weight.value < 1)
        yield Finding(
            "Weights",
            "stop",
            f"{message} So {cause}the propensities are wrong, or rows were filtered. A propensity is the probability "
            "of this item in this position, and not that of the whole list or of any position.",
        )
