"""What users would like once popularity is taken out, from a click log."""

import os
from typing import TYPE_CHECKING

from liftline.incremental.settings import IncrementalSettings
from liftline.recs import settings
from liftline.recs.evaluate_settings import RecsEvaluateSettings
from liftline.recs.serving.settings import RecommendSettings, SimilarSettings, VectorSettings
from liftline.runtime.command import command

if TYPE_CHECKING:
    from liftline.recs.serving.loaded import LoadedModel
    from liftline.runtime.result import Result

__all__ = [
    "evaluate",
    "export",
    "incremental",
    "load",
    "prepare",
    "propensities",
    "recommend",
    "run",
    "similar",
    "train",
]


@command
def run(options: settings.RecsRunSettings) -> "Result":
    """Choose and train a relevance model, list items for every user, and report on held-out clicks.

    This is `prepare` and `train` in one.

    Returns:
        The run, with its `verdict`, `metrics`, `lists`, `propensities` and `report`.

    Example:
        liftline recs run clicks.csv --user user_id --item sku --time clicked_at --out runs/shop
    """
    from liftline.recs.commands.run import run

    return run(options)


@command
def propensities(options: settings.ClickLogSettings) -> "Result":
    """Count each item's distinct clickers, and give its propensity and the log's statistics.

    Returns:
        The `propensities`, and a `verdict` and `report` on the log.

    Example:
        liftline recs propensities 'clicks/*.parquet' --user user_id --item sku --eta 0.5 --out counted
    """
    from liftline.recs.commands.run import propensities

    return propensities(options)


@command
def prepare(options: settings.RecsPrepareSettings) -> "Result":
    """Count, number and split a log for `train`.

    Returns:
        The prepared run, to give to `train`, with the `propensities` and a `report` on the log.

    Example:
        liftline recs prepare clicks.csv --user user_id --item sku --out runs/shop
    """
    from liftline.recs.commands.run import prepare

    return prepare(options)


@command
def train(options: settings.RecsTrainSettings) -> "Result":
    """Finish a prepared run: train, list and report.

    Returns:
        The finished run, as `run` gives it.

    Example:
        liftline recs train runs/shop --model rel-mf
    """
    from liftline.recs.commands.run import train

    return train(options)


@command
def incremental(options: IncrementalSettings) -> "Result":
    """Rank items by the purchases that showing them causes, from a log of impressions and a log of purchases.

    Returns:
        The run, with its `verdict`, `metrics`, `curve`, `lists`, `items`, `propensities` and `report`.

    Example:
        liftline recs incremental shown.csv bought.csv --user user_id --item sku --time at --window 7 --out runs/lift
    """
    from liftline.incremental.run import run

    return run(options)


@command
def recommend(options: RecommendSettings) -> "Result":
    """List the best items for each user with a run's model.

    Returns:
        The `lists`, and a `verdict` that counts them.

    Example:
        liftline recs recommend runs/shop --k 20 --items in_stock.csv --out tonight
    """
    from liftline.recs.commands.recommend import recommend

    return recommend(options)


def load(run: str | os.PathLike[str]) -> "LoadedModel":
    """Load a run's model into this process, to ask it for lists without a job. It needs neither Beam nor TensorFlow.

    Args:
        run: A run's folder or its `Result`, its `model/` folder, or the `out` of a nightly job.

    Returns:
        The model, with `recommend`, `rank` and `similar`. Any number of threads may use it at once.
    """
    from liftline.recs.serving.loaded import LoadedModel

    return LoadedModel(run)


@command
def similar(options: SimilarSettings) -> "Result":
    """List the most similar items of each item with a run's model.

    Returns:
        The `similar` items, and a `verdict` that counts them.

    Example:
        liftline recs similar runs/shop --k 6 --items in_stock.csv --out more_like_this
    """
    from liftline.recs.commands.similar import similar

    return similar(options)


@command
def export(options: VectorSettings) -> "Result":
    """Write a run's users and items as vectors for a vector store, and measure how closely those give its lists.

    Returns:
        The `user_vectors` and `item_vectors`, and a `verdict` with the share of the lists that they give.

    Example:
        liftline recs export runs/shop --dimensions 128 --out vectors
    """
    from liftline.recs.commands.export import export

    return export(options)


@command
def evaluate(options: RecsEvaluateSettings) -> "Result":
    """Evaluate a run's models, or any other lists, on held-out clicks, a test set or a log with propensities.

    With --log, it estimates what a policy would have earned: the run's lists, --lists or --policy.

    Returns:
        The `verdict`, `metrics` and `report`.

    Example:
        liftline recs evaluate runs/shop --test survey.csv --liked liked --out evaluated
    """
    if options.log is not None:  # which needs none of the training pipelines, whose import takes half a second
        from liftline.recs.commands.off_policy import evaluate_off_policy

        return evaluate_off_policy(options)
    from liftline.recs.commands.evaluate import evaluate

    return evaluate(options)
