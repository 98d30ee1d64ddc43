import numpy as np
import pandas as pd
import pytest

from liftline.artifacts.prepared import ModelCard
from liftline.artifacts.trial import Trial
from liftline.ingest.features import Feature, Kind
from liftline.ingest.table import Table
from liftline.uplift import fitted_rows
from liftline.uplift.retraining_window import WindowLog

FEATURES = Feature("x", Kind.NUMBER), Feature("city", Kind.CATEGORY), Feature("since", Kind.TIME)
CARD = ModelCard(2, FEATURES, ("none", "mail"), "y", True, None, False)
ROWS = 2000


def customers(random, coarse):
    x = random.integers(300, size=ROWS) if coarse else random.normal(size=ROWS)
    since = pd.Timestamp("2026-01-01") + pd.to_timedelta(random.integers(2, size=ROWS), "D")
    frame = pd.DataFrame({"x": np.where(x > 1.5, x, np.nan) if coarse else x, "since": since})
    return frame.assign(city=random.choice(["Ulm", "Hof", None], ROWS), arm=random.choice(CARD.labels, ROWS))


def with_outcomes(frame, random):
    return frame.assign(y=(random.random(len(frame)) < np.where(frame.city == "Ulm", 0.2, 0.05)).astype(float))


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_only_files_with_the_fitted_rows_are_recognised(tmp_path, coarse, seed):
    random = np.random.default_rng(seed)
    fitted = with_outcomes(customers(random, coarse), random)
    stored = fitted.astype({"x": "float32"}).rename(columns={"y": "outcome"})
    stored.rename(columns={name: f"column_{name}" for name in ("x", "city", "since")}).to_parquet(tmp_path / "held_out")
    days = {
        "the same rows in another order": (fitted.sample(frac=1, random_state=seed), False),
        "some of them": (fitted[:600], False),
        "other customers": (with_outcomes(customers(random, coarse), random), True),
        "the same, drawn anew": (with_outcomes(fitted.assign(arm=random.choice(CARD.labels, ROWS)), random), True),
        "the same in a lasting holdout": (with_outcomes(fitted, random), True),
    }
    for number, (frame, _) in enumerate(days.values()):
        frame.to_csv(tmp_path / f"{number}.csv", index=False)

    rows = fitted_rows.StoredRows.from_folder(str(tmp_path / "held_out"), CARD)
    (batch,) = rows.table.batches(rows.columns)
    known = fitted_rows.FittedRows.from_sample(fitted_rows.sample_stored_rows(batch, FEATURES, CARD), rows.features)
    log = WindowLog(CARD, Trial("arm", "none", "y", arms=("mail",)), None, ("day",) * 5, (0,) * 5, (True,) * 5)
    batches = Table.from_path(f"{tmp_path}/*.csv").with_types(FEATURES, numbers=["y"]).batches(log.columns)
    counts = sum(fitted_rows.count_disagreements(batch, log, known) for batch in batches)
    assert fitted_rows.without_fitted_files(counts, log).fresh == tuple(is_fresh for _, is_fresh in days.values())
