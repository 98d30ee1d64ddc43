"""The demo's three runs. Each runs a command on simulated data, and adds metrics that only the truth can give."""

import dataclasses

import numpy as np

from liftline import simulate, storage
from liftline.artifacts.impression_files import UPLIFT
from liftline.artifacts.record import HELD_OUT
from liftline.artifacts.trial import Trial
from liftline.config.options import build_settings
from liftline.config.settings import ExecutionSettings
from liftline.incremental import report as incremental_report
from liftline.incremental import run
from liftline.incremental.settings import IncrementalSettings
from liftline.recs import report as recs_report
from liftline.recs.commands import run as recs_command
from liftline.recs.recommender import ModelFolder
from liftline.recs.settings import RecsRunSettings
from liftline.runtime.job import start_job
from liftline.runtime.result import Result
from liftline.simulate import SimulatedClicks, SimulatedTrial
from liftline.stats.common.intervals import Estimate, Metric
from liftline.stats.incremental.metrics import SHOWN_LABEL
from liftline.uplift.commands import run as uplift_command
from liftline.uplift.scores import OUT_OF_FOLD
from liftline.uplift.settings import UpliftRunSettings

TRIAL_ROWS = 100_000


def uplift_demo(out: str, execution: ExecutionSettings) -> Result:
    """Run `uplift run` on a simulated trial, and add the true ATE and the true quality of the scores."""
    simulated = simulate.trial(TRIAL_ROWS)
    given = vars(execution) | simulated.options | {"data": simulated.table, "out": out}
    options = build_settings(UpliftRunSettings, given)
    with start_job("uplift demo", out, options, uplift_command.OUTPUTS, follows="uplift demo") as job:
        report = uplift_command.run_stages(job, options)
        trial = report.checks.trial
        scores = storage.read_parquet(job.path("scores")).sort_by(trial.id)[OUT_OF_FOLD.format("uplift")].to_numpy()
        report = dataclasses.replace(report, metrics=report.metrics + _true_uplift_metrics(simulated, trial, scores))
        job.write_report(report.render(job.record))
    return Result(out)


def recs_demo(out: str, execution: ExecutionSettings) -> Result:
    """Run `recs run` on a simulated click log, and add the true NDCG of the chosen model and of two baselines."""
    log = simulate.clicks(users=1000, items=500, clicks=25_000)
    given = vars(execution) | {"data": log.table, "user": "user", "item": "item", "time": "time", "out": out}
    options = build_settings(RecsRunSettings, given)
    with start_job("recs demo", out, options, recs_command.OUTPUTS, follows="recs demo") as job:
        findings = recs_command.run_stages(job, options)
        (evaluation,), models = findings.evaluations, ModelFolder(job.path(HELD_OUT))
        truth = [
            Metric("true_ndcg", Estimate(_true_ndcg(models, name, log, evaluation.k)), model=name)
            for name in dict.fromkeys([evaluation.models[0], "wmf", "popularity"])
        ]
        evaluation = dataclasses.replace(evaluation, metrics=evaluation.metrics + truth)
        job.write_report(recs_report.build_report(dataclasses.replace(findings, evaluations=[evaluation]), job.record))
    return Result(out)


def incremental_demo(out: str, execution: ExecutionSettings) -> Result:
    """Run `recs incremental` on a simulated shop, and add what its lists, and the best possible ones, truly cause."""
    shop = simulate.shop("hits", users=1000, items=150, showings=60_000, hits=10, browsed=6.0, tastes=3)
    given = vars(execution) | shop.options | {"shown": shop.shown, "outcomes": shop.outcomes, "factors": 6, "out": out}
    options, command = build_settings(IncrementalSettings, given), "recs incremental demo"
    with start_job(command, out, options, run.OUTPUTS, follows=command) as job:
        findings = run.run_stages(job, options)
        lists = storage.read_parquet(job.path("lists"))
        caused = {
            UPLIFT: shop.caused(lists["user"].to_numpy(), lists["item"].to_numpy()),
            "best": shop.best(findings.k),
        }
        truth = [Metric("true_caused_per_list", Estimate(value), SHOWN_LABEL, name) for name, value in caused.items()]
        findings = dataclasses.replace(findings, metrics=findings.metrics + truth)
        job.write_report(incremental_report.build_report(findings, job.record))
    return Result(out)


def _true_uplift_metrics(simulated: SimulatedTrial, trial: Trial, scores: np.ndarray) -> list[Metric]:
    """Return the true ATE, and how well the out-of-fold `scores` rank the rows by their true CATE."""
    effects = simulated.uplift
    ranked = effects[np.argsort(-scores)]
    values = {
        "true_effect": simulated.uplift.mean(),
        "true_uplift_at_30": ranked[: int(0.3 * len(effects))].mean(),
        "true_gain": _true_gain(ranked),
        "best_possible_gain": _true_gain(np.sort(effects)[::-1]),
        "true_correlation": np.corrcoef(scores, effects)[0, 1],
    }
    return [Metric(name, Estimate(value), trial.arms[0]) for name, value in values.items()]


def _true_gain(ranked_effects: np.ndarray) -> float:
    """Return the area between the true uplift curve of a ranking and the line of random targeting."""
    return float(np.cumsum(ranked_effects - ranked_effects.mean()).sum() / len(ranked_effects) ** 2)


def _true_ndcg(models: ModelFolder, name: str, log: SimulatedClicks, k: int) -> float:
    """Return a model's NDCG at `k` among each user's unclicked items, with their true relevance as the gains."""
    lists, _ = models.model(name).lists(np.arange(models.card.users), k, models.seen)
    relevance = log.truth.relevance(models.users.ids.to_numpy())[:, models.items.ids.to_numpy()]
    relevance *= ~models.seen.toarray()
    discounts = 1 / np.log2(np.arange(k) + 2)
    ideal = -np.sort(-relevance)[:, :k] @ discounts
    return float(np.mean(np.take_along_axis(relevance, lists, 1) @ discounts / ideal))
