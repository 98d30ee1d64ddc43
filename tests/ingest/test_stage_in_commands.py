"""What the ingest stage does for whole commands."""

import numpy as np
import pandas as pd
import pytest

import liftline
from liftline.ingest import typed_copy
from liftline.ingest.formats import csv
from support import figure

TRIAL = {"treatment": "arm", "control": "0", "outcome": "y", "features": "spend,tier", "quiet": True}


@pytest.fixture
def trial():
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=2000)
    columns = {"spend": rng.integers(1000, 9999, 2000) / 100, "tier": rng.integers(1, 4, 2000) / 2}
    return pd.DataFrame({"arm": arm, "y": (rng.random(2000) < 0.2 + 0.1 * arm).astype(int), **columns})


def difference_in_means(trial):
    return trial.y[trial.arm == 1].mean() - trial.y[trial.arm == 0].mean()


@pytest.mark.slow
def test_a_run_parses_its_text_once_and_gives_the_results_of_parquet(trial, tmp_path, monkeypatch):
    trial.to_csv(tmp_path / "trial.csv", index=False, sep=";", decimal=",", float_format="%.2f")
    trial.to_parquet(tmp_path / "trial.parquet")
    passes, read = [], csv.read

    def counted(*arguments):
        yield from read(*arguments)
        passes.append(arguments)  # a look at the first rows never gets here

    monkeypatch.setattr(csv, "read", counted)
    options = TRIAL | {"keep": "spend", "model": "plain", "epochs": 1}
    text = liftline.uplift.run(tmp_path / "trial.csv", out=tmp_path / "text", **options)
    typed = liftline.uplift.run(tmp_path / "trial.parquet", out=tmp_path / "typed", **options)

    assert len(passes) == 1
    pd.testing.assert_frame_equal(text.metrics, typed.metrics)
    scores = pd.read_parquet(tmp_path / "text" / "scores").sort_values("row")
    assert scores.spend.tolist() == [f"{spend:.2f}".replace(".", ",") for spend in trial.spend]
    arrow_files = [sorted(path.name for path in (tmp_path / out).rglob("*.arrow")) for out in ("text", "typed")]
    assert arrow_files[0] == arrow_files[1]


def test_a_command_of_one_pass_writes_no_copy_and_takes_true_for_1(trial, tmp_path, monkeypatch):
    monkeypatch.delattr(typed_copy, "write_parts")
    (tmp_path / "data").mkdir()
    trial[:1000].astype({"arm": bool}).to_parquet(tmp_path / "data" / "a.parquet")
    trial[1000:].assign(spend=trial.spend.mask(trial.index % 9 == 0)).to_csv(
        tmp_path / "data" / "b.csv", index=False, na_rep="."
    )
    result = liftline.uplift.check(tmp_path / "data", out=tmp_path / "out", **TRIAL)
    effect = figure(result, "effect")
    assert str(effect.arm) == "1" and effect.value == pytest.approx(difference_in_means(trial))
