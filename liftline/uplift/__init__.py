"""Whom a treatment moves, from the log of a randomised trial."""

from typing import TYPE_CHECKING

from liftline.runtime.command import command
from liftline.uplift import settings
from liftline.uplift.targeting import settings as targeting_settings

if TYPE_CHECKING:
    from liftline.runtime.result import Result

__all__ = ["check", "evaluate", "plan", "prepare", "rules", "run", "score", "target", "train"]


@command
def run(options: settings.UpliftRunSettings) -> "Result":
    r"""Check a trial, train a model, score every row and report on held-out rows.

    The model predicts each row's uplift: the effect of each arm, given its features. This is `check`, `prepare` and
    `train` in one.

    Returns:
        The run, with its `verdict`, `metrics`, uplift `curve`, `scores` and `report`.

    Example:
        liftline uplift run trial.csv --treatment group --control holdout \
            --outcome bought --id customer --features 'age,region,past_*' --out runs/offer
    """
    from liftline.uplift.commands.run import run

    return run(options)


@command
def check(options: settings.CheckSettings) -> "Result":
    r"""Tell whether a trial is sound, and its average effect.

    A trial that fails a check ends the command with an error, but its report is written all the same.

    Returns:
        The checks' `verdict` and `report`, with each arm's average effect among the `metrics`.

    Example:
        liftline uplift check trial.csv --treatment group --control holdout \
            --outcome bought --features age,region --out runs/offer
    """
    from liftline.uplift.commands.run import check

    return check(options)


@command
def prepare(options: settings.UpliftPrepareSettings) -> "Result":
    r"""Split and preprocess a trial for `train`. Checks it first, unless that is done.

    Returns:
        The prepared run, to give to `train`, with the checks' `verdict`, `metrics` and `report`.

    Example:
        liftline uplift prepare trial.csv --treatment group --control holdout \
            --outcome bought --features age,region --out runs/offer
    """
    from liftline.uplift.commands.run import prepare

    return prepare(options)


@command
def train(options: settings.UpliftTrainSettings) -> "Result":
    """Finish a prepared run: train, score and report.

    It reads the trial again, as `prepare` did, so the files must be unchanged.

    Returns:
        The finished run, as `run` gives it.

    Example:
        liftline uplift train runs/offer
    """
    from liftline.uplift.commands.run import train

    return train(options)


@command
def score(options: settings.ScoreSettings) -> "Result":
    """Predict the uplift of every row with a run's model.

    Gates compare the rows with those that the model was trained on, and stop the command if they look broken.

    Returns:
        The `scores`, and a `verdict` with any warnings of the gates.

    Example:
        liftline uplift score runs/offer customers.parquet --out scored
    """
    from liftline.uplift.commands.score import score

    return score(options)


@command
def target(options: targeting_settings.TargetSettings) -> "Result":
    r"""Give each unit an arm, or none, for the greatest profit within a budget.

    The profit of the same policy is also measured on the run's held-out rows.

    Returns:
        The `targets`, any `assignments` of a holdback, and the `verdict`, `metrics`, `profit` curves and `report`.

    Example:
        liftline uplift target runs/offer customers.csv --value 40 --cost mail=0.6 --cost voucher=5 \
            --budget 10000 --holdback 0.1 --csv --out campaign
    """
    from liftline.uplift.commands.target import target

    return target(options)


@command
def rules(options: targeting_settings.RulesSettings) -> "Result":
    """Find a few simple rules for whom to treat, as sentences and as SQL.

    Some of the run's held-out rows choose the rules. The others measure their profit, beside that of the model.

    Returns:
        The `rules`, with the `verdict`, `metrics` and `report`.

    Example:
        liftline uplift rules runs/offer --value 40 --cost 0.6 --out rules
    """
    from liftline.uplift.commands.rules import rules

    return rules(options)


@command
def plan(options: targeting_settings.PlanSettings) -> "Result":
    """Find the size of trial that detects an effect, and the size that shows whether targeting pays.

    It starts from an earlier run, or from a base rate.

    Returns:
        The `verdict` and `report`, with the sizes among the `metrics`.

    Example:
        liftline uplift plan --base-rate 0.02 --lift 0.1 --out plan
    """
    from liftline.uplift.commands.plan import plan

    return plan(options)


@command
def evaluate(options: settings.UpliftEvaluateSettings) -> "Result":
    r"""Evaluate anyone's scores by uplift curves, on trial rows that their model did not train on.

    Returns:
        The `verdict`, `metrics`, uplift `curve` and `report` of each column of scores.

    Example:
        liftline uplift evaluate scored.csv --score ours,theirs --treatment group \
            --control holdout --outcome bought --out compared
    """
    from liftline.uplift.commands.evaluate import evaluate

    return evaluate(options)
