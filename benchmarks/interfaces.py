"""The survey's uses of Liftline from Python, as a user would write them: `interfaces.py FUNCTION [RUN] DATA OUT`."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import liftline

NUMBERS = ["days_since_order", "past_spend", "age"]
FEATURES = [*NUMBERS, "region", "member"]
ARMS = ["group", "bought", "customer"]


def api(run: str, data: str, out: str) -> None:
    import pandas as pd

    rows = pd.read_parquet(data)
    assert len(liftline.uplift.score(run, rows, out=out, overwrite=True).scores) == len(rows)


def estimator(data: str, out: str) -> None:
    import pandas as pd

    rows = pd.read_parquet(data)
    model = liftline.UpliftModel(control="holdout").fit(rows[FEATURES], rows["bought"], rows["group"])
    assert len(model.predict(rows[FEATURES])) == len(rows)
    model.save(out)


def nightly(run: str, data: str, out: str, retraining: str = "") -> None:
    os.makedirs(os.path.dirname(day := f"{out}/days/2026-01-01/rows.parquet"))
    os.link(data, day)
    days = json.dumps(f"{out}/days/{{date}}/rows.parquet")
    job = f"[nightly]\njob = 'uplift score'\nmodel = {json.dumps(run)}\ndata = {days}\nready = {days}\n"
    Path(out, "job.toml").write_text(f"{job}out = {json.dumps(f'{out}/published')}\n{retraining.format(days)}")
    liftline.nightly(f"{out}/job.toml", date="2026-01-01")


def nightly_retraining(run: str, data: str, out: str) -> None:
    nightly(run, data, out, "[nightly.retrain]\ndata = {}\nrandomised = true\n")


def score_uplift(run: str, data: str, out: str) -> None:
    import apache_beam as beam

    from liftline.pipelines import pipeline
    from liftline.transforms import ReadTable, ScoreUplift, WriteParquet

    with pipeline() as job:
        scored = job | ReadTable(data, ["customer", *FEATURES]) | ScoreUplift(f"{run}/model")
        _ = scored | beam.Map(lambda each: each.scores.add_column(0, "id", each.batch["customer"])) | WriteParquet(out)


def copy(data: str, out: str) -> None:
    from liftline.pipelines import pipeline
    from liftline.transforms import ReadTable, WriteParquet

    with pipeline() as job:
        _ = job | ReadTable(data, [*ARMS, *FEATURES]) | WriteParquet(out)


def check_trial(data: str, _out: str) -> Any:
    from liftline.transforms import CheckTrial, ReadTable

    features = [liftline.Feature(name, liftline.Kind.NUMBER) for name in NUMBERS]
    return _result_of(ReadTable(data, [*ARMS, *NUMBERS]) | CheckTrial(_trial(), features))


def prepare_trial(data: str, out: str) -> None:
    from liftline.pipelines import pipeline
    from liftline.transforms import PrepareTrial

    prepare = PrepareTrial(check_trial(data, out), out)
    with pipeline() as job:
        _ = _read_twice(job, data) | prepare


def evaluate_uplift(data: str, _out: str) -> None:
    from liftline.pipelines import pipeline
    from liftline.transforms import EvaluateUplift

    with pipeline() as job:
        _ = _read_twice(job, data) | EvaluateUplift(_trial(), ["past_spend"])


def count_clicks(data: str, out: str) -> None:
    from liftline.transforms import CountClicks, ReadTable

    count = CountClicks(liftline.ClickColumns("user", "item"), out, os.path.getsize(data))
    assert _result_of(ReadTable(data, ["user", "item"]) | count).clickers.any()


def recommend(run: str, data: str, out: str) -> None:
    import apache_beam as beam
    import pyarrow.parquet as pq

    from liftline.pipelines import pipeline
    from liftline.transforms import Recommend, WriteParquet

    users = pq.read_table(data, columns=["user"])["user"].unique()
    with pipeline() as job:
        lists = job | beam.Create([users]) | Recommend(f"{run}/model", 10)
        _ = lists | beam.Map(lambda each: each.rows) | WriteParquet(out)


def loaded(run: str, _out: str) -> None:
    model = liftline.recs.load(run)
    assert all(model.recommend(user).items for user in range(1000))


def _trial() -> Any:
    return liftline.Trial("group", "holdout", "bought", id="customer")


def _read_twice(job: Any, data: str) -> tuple[Any, ...]:
    from liftline.transforms import ReadTable

    return tuple(job | f"Read {turn}" >> ReadTable(data, [*ARMS, *NUMBERS]) for turn in (1, 2))


def _result_of(transform: Any) -> Any:
    """Return the one element that a transform gives."""
    from liftline.runtime.engine import Engine

    with tempfile.TemporaryDirectory() as work:
        return Engine(work).run(lambda job: job | transform)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
