"""Nights that retrain an uplift model on a sliding window."""

import json
import pathlib
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from scipy import stats

import liftline
from liftline.errors import UsageError
from liftline.nightly import fingerprints
from liftline.nightly.retraining import uplift_model
from liftline.stats.uplift.promotion import LevelShift
from liftline.trainer.uplift.export import recalibrate
from liftline.uplift.batches import in_test_quarter, unit_keys
from liftline.uplift.retraining_window import predicted_outcomes
from liftline.uplift.scorer import Scorer
from nights import Shop, customers, date, exit_code


class Mailer(Shop):
    def retrain(self, **table):
        self.configure()
        table = {"data": f"{self.folder}/outcomes/{{date}}/*"} | table
        lines = [f"{name} = {json.dumps(value)}" for name, value in table.items() if value is not None]
        self.file.write_text("\n".join([self.file.read_text(), "[nightly.retrain]", *lines]))
        return self

    def log(self, day, frame, csv=False):
        (folder := self.folder / "outcomes" / date(day)).mkdir(parents=True, exist_ok=True)
        table = pa.Table.from_pandas(frame, preserve_index=False)
        pyarrow.csv.write_csv(table, folder / "0.csv") if csv else pq.write_table(table, folder / "0.parquet")

    def decision(self, day):
        return json.loads(max(self.out.glob(f"models/{date(day)}/*/decision.json")).read_text())

    def tonight(self, day, **options):
        self.deliver(day, customers(100 + day))
        return self.night(day, **options).nights[0]


def trial(rows, seed, effect="smooth", more=0.0):
    """With `more` added to every unit's effect. Also gives the true uplifts."""
    made, random = liftline.simulate.trial(rows, effect=effect, seed=seed), np.random.default_rng(seed + 1000)
    frame, uplift = made.table.to_pandas(), np.minimum(made.uplift + more, 1 - made.baseline)
    frame["bought"] = (random.random(rows) < made.baseline + (frame.group == "offer") * uplift).astype(int)
    return frame, made.baseline, uplift


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"data": None}, "lacks `data`"),
        ({"data": "outcomes/*"}, "{date} in their path"),
        ({"day": 3}, "Did you mean 'days'"),
        ({"every": 0}, "every cannot be 0"),
        ({"randomised": True, "propensity": "p"}, "one design"),
        ({"strata": "region"}, "needs `randomised = true`"),
        ({"trainer": "vertex"}, "needs a project"),
    ],
)
def test_a_mistake_in_the_retrain_table_is_raised_before_anything_is_written(table, message, finished, tmp_path):
    shop = Mailer(tmp_path, finished.folder).retrain(**table)
    with pytest.raises(UsageError, match=message):
        shop.tonight(1)
    assert not shop.out.exists()


@pytest.mark.slow
def test_a_log_that_is_no_trial_leaves_the_model_serving(finished, tmp_path):
    shop, frame = Mailer(tmp_path, finished.folder).retrain(days=1), trial(2000, 5)[0]
    shop.log(2, frame)
    shop.log(3, frame.assign(propensity=np.where(frame.group == "offer", 1, np.nan)))
    for day, message in enumerate(
        ["No file matches", "has no propensities", "2,000 have a propensity that is blank"], 1
    ):
        status = shop.tonight(day)
        assert status.state == "published" and message in status.warnings[0] and shop.decision(day)["state"] == "failed"
    assert shop.night(3).nights[0].state == "unchanged" and len(list(shop.out.glob(f"models/{date(3)}/*"))) == 1


def test_a_programming_error_in_retraining_exits_with_1_and_keeps_its_traceback(finished, tmp_path, monkeypatch):
    def broken_step(*_):
        raise KeyError("oops")

    monkeypatch.setattr(uplift_model, "_open_log", broken_step)
    shop = Mailer(tmp_path, finished.folder).retrain(randomised=True)
    shop.log(1, trial(100, 5)[0])
    shop.deliver(1, customers(1))
    for _ in range(2):  # a scheduler's next try must not hide it
        with pytest.raises(liftline.Failure, match="broken_step") as failure:
            shop.night(1)
        assert (failure.value.exit_code, shop.status["state"], shop.status["renewal"]) == (1, "crashed", "crashed")
    assert "broken_step" in shop.status["traceback"] and "broken_step" in shop.decision(1)["traceback"]
    assert len(shop.served()) == 2000


@pytest.mark.slow
def test_a_recalibrated_model_gives_the_shifted_scores_each_time(finished, tmp_path):
    source, batch = f"{finished.folder}/model", customers(1, 300).to_batches()[0]
    scorer = Scorer(source)
    card, wanted = scorer.card, predicted_outcomes(scorer(batch), scorer.card)
    for step, shift in enumerate([LevelShift((0.01, 0.1), (-np.inf, 0.05)), LevelShift((0, -0.02), (-np.inf,) * 2)]):
        recalibrate(source, source := str(tmp_path / str(step)), card, shift)
        wanted = shift(wanted)
    np.testing.assert_allclose(predicted_outcomes(Scorer(source)(batch), card), wanted, atol=1e-6)


@pytest.mark.slow
def test_a_holdback_renews_the_targeted_and_spares_the_others(finished, tmp_path):
    untouched = fingerprints.model_digest(finished.folder)
    shop = Mailer(tmp_path, finished.folder, "uplift target", value=20, count=12_000, holdback=0.3)
    frame, baseline, uplift = trial(30_000, 7, more=0.15)
    units = pa.Table.from_pandas(frame.drop(columns=["group", "bought"]))
    for day in (1, 2, 3):
        shop.deliver(day, units)
    first = shop.night(1).latest
    log = frame.drop(columns="group").merge(first.assignments, how="left").fillna({"arm": "holdout"})
    log["bought"] = np.random.default_rng(2).random(len(log)) < baseline + (log.arm == "offer") * uplift
    shop.retrain().log(1, log)
    status, decision = shop.night(2).nights[0], shop.decision(2)
    assert decision["state"] == "promoted", decision["reason"]
    assert decision["figures"]["rows_used"] == len(first.assignments) and "propensity is blank or 1" in str(status)
    (model,) = shop.out.glob(f"models/{date(2)}/*/model")
    assert not (model.parent / "held_out").exists()
    old, new = (
        liftline.uplift.score(run, units, out=tmp_path / name, quiet=True).scores.uplift.to_numpy()
        for name, run in (("old", finished.folder), ("new", model))
    )
    targeted = log.propensity.notna().to_numpy()
    assert np.abs(new - uplift)[targeted].mean() < 0.6 * np.abs(old - uplift)[targeted].mean()
    before, after = (np.corrcoef(scores[targeted], uplift[targeted])[0, 1] for scores in (old, new))
    assert after > before - 0.01 and stats.spearmanr(new, uplift)[0] > stats.spearmanr(old, uplift)[0] - 0.01
    assert np.abs(new - old)[old < np.quantile(old, 0.4)].mean() < 0.04

    assert shop.night(1).nights[0].state == shop.night(2).nights[0].state == "unchanged"
    assert liftline.nightly(shop.file, rollback=True, quiet=True).latest.targets.equals(first.targets)
    assert shop.night(2, force=True).latest.targets.equals(first.targets)
    assert shop.night(3).latest.targets.equals(first.targets) and len(list(shop.out.glob("models/*/*/run.json"))) == 1
    assert fingerprints.model_digest(finished.folder) == untouched


@pytest.mark.slow
def test_a_model_without_ids_is_evaluated_only_on_days_after_the_last_one(tmp_path):
    options = liftline.simulate.trial(10).options | {"id": None}
    run = liftline.uplift.run(trial(8000, 1, "none")[0], **options, out=tmp_path / "run")
    shop = Mailer(tmp_path, run.folder, keep_nights=1).retrain(randomised=True, every=2, days=3)
    shop.log(1, trial(12_000, 2, more=0.1)[0], csv=True)
    assert "was promoted" in shop.tonight(1).message
    assert liftline.Result(next(shop.out.glob(f"models/{date(1)}/*/run.json")).parent).metrics.size
    shop.log(2, trial(4000, 3, more=0.1)[0].assign(group="offer"))
    shop.tonight(2)
    shop.log(3, trial(4000, 4, more=0.1)[0])
    shop.tonight(3)
    figures = shop.decision(3)["figures"]
    assert not (shop.out / "models" / date(2)).exists() and date(1) in shop.decision(3)["parent"]
    assert (figures["rows_read"], figures["rows_used"]) == (20_000, 16_000) and 900 < figures["rows_judged"] < 1100


@pytest.mark.slow
def test_a_log_is_read_as_its_table_says_and_the_units_as_the_night_does(finished, tmp_path):
    units, log = customers(1).to_pandas(), trial(8000, 2, more=0.2)[0]
    shop = Mailer(tmp_path, finished.folder, columns=list(units))
    shop.retrain(randomised=True, columns=list(log), separator="semicolon", decimal="comma")
    units.to_csv(shop.deliver(1, None, files=0) / "units.csv", header=False, index=False)
    (folder := tmp_path / "outcomes" / date(1)).mkdir(parents=True)
    log.to_csv(folder / "log.csv", header=False, index=False, sep=";", decimal=",")
    shop.night(1)
    assert shop.decision(1)["state"] == "promoted", shop.decision(1)["reason"]
    assert shop.decision(1)["figures"]["rows_used"] == len(log) and shop.served().uplift.mean() > 0.15
    assert "ingest" in liftline.Result(next(shop.out.glob("models/*/*/run.json")).parent).record.timings


@pytest.mark.slow
def test_a_model_of_all_rows_is_not_compared_on_outcomes_that_it_has_seen(finished, trial_file, tmp_path):
    shop, seen = Mailer(tmp_path, finished.folder).retrain(randomised=True), pd.read_parquet(trial_file)[:8000]
    shop.log(1, seen)
    shop.tonight(1)
    held_out = finished.scores[:8000][in_test_quarter(unit_keys(pa.record_batch(seen), "customer"))]
    figures = shop.decision(1)["figures"]
    assert figures["rows_judged"] == len(held_out)
    assert figures["current_mean_uplift"] == pytest.approx(held_out.out_of_fold_uplift.mean(), abs=1e-6)
    assert figures["current_mean_uplift"] != pytest.approx(held_out.uplift.mean(), abs=1e-6)


@pytest.mark.slow
def test_a_worse_model_is_not_promoted(finished, tmp_path):
    shop = Mailer(tmp_path, finished.folder).retrain(randomised=True, model="plain", epochs=1)
    shop.log(1, trial(10_000, 2)[0])
    assert "was not promoted" in shop.tonight(1).warnings[0] and not list(shop.out.glob("models/*/*/model"))
    assert json.loads((shop.out / shop.latest.strip() / "night.json").read_text())["model"].startswith(finished.folder)


@pytest.mark.slow
def test_a_holdback_of_several_arms_renews_a_model_with_features_of_every_kind(tmp_path):
    def world(rows, seed):
        random = np.random.default_rng(seed)
        frame = pd.DataFrame({"id": np.arange(rows), "x": random.normal(size=rows), "z": random.normal(size=rows)})
        frame["since"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(random.integers(300, size=rows), "D")
        frame["tags"] = [["a", "b", "c"][:count] for count in random.integers(4, size=rows)]
        frame["vector"] = list(random.normal(size=(rows, 2)).astype(np.float32))
        return frame.assign(store=random.integers(5, size=rows)), random

    def effects(frame, more):
        return {"none": 0 * frame.x, "mail": 1 + frame.x + more, "call": 1 - frame.x + more}

    def played(frame, random, more):
        by_arm = effects(frame, more)
        spend = np.select([frame.arm == arm for arm in by_arm], list(by_arm.values()))
        return frame.assign(spend=5 + frame.z + spend + random.normal(size=len(frame)))

    frame, random = world(15_000, 1)
    options = {"treatment": "arm", "control": "none", "outcome": "spend", "id": "id", "categorical": "store"}
    first = played(frame.assign(arm=random.choice(["none", "mail", "call"], len(frame))), random, 0)
    run = liftline.uplift.run(first, **options, features="x,z,since,tags,vector,store", out=tmp_path / "run")
    shop = Mailer(tmp_path, run.folder, "uplift target", value=1, cost=1.3, holdback=0.2)
    frame, random = world(20_000, 2)
    for day in (1, 2):
        shop.deliver(day, pa.Table.from_pandas(frame))
    log = played(frame.merge(shop.night(1).latest.assignments), random, 1)
    shop.retrain().log(1, log)
    targets = shop.night(2).latest.targets.merge(frame)
    assert shop.decision(2)["state"] == "promoted", shop.decision(2)["reason"]
    assert ((targets.arm == "mail") == (targets.x > 0)).mean() > 0.9
    assert abs(shop.decision(2)["figures"]["new_mean_uplift"] - shop.decision(2)["figures"]["effect"]) < 0.3


@pytest.mark.slow
def test_a_killed_retraining_is_finished_by_a_rerun(finished, tmp_path):
    shop = Mailer(tmp_path, finished.folder)
    shop.tonight(1)
    shop.retrain(randomised=True).log(1, trial(8000, 2, more=0.2)[0])
    shop.deliver(2, customers(2))
    saved = shutil.copytree(shop.out, tmp_path / "saved")
    changes = exit_code(shop.start(2, ("count", None)))
    for share in (0.3, 0.7, 0.8, 0.9):
        shutil.rmtree(shop.out)
        shutil.copytree(saved, shop.out)
        assert exit_code(shop.start(2, ("kill", int(share * changes)))) < 0 and len(shop.served()) == 2000
        shop.night(2)
        assert shop.latest.startswith(date(2)) and shop.decision(2)["state"] == "promoted"
        assert shop.served().uplift.mean() > 0.15


@pytest.mark.slow
def test_a_window_in_cents_is_refused_and_one_with_strata_weights_and_maps_is_promoted(tmp_path):
    def world(rows, day, more=0, unit=1):
        random = np.random.default_rng(day)
        x, store = random.normal(size=rows), random.integers(2, size=rows)
        mailed = random.random(rows) < np.where(store, 0.7, 0.4)
        columns = {"id": np.arange(rows) + day * 10**6, "x": x, "store": store, "w": random.uniform(1, 2, rows)}
        columns["arm"] = np.where(mailed, "mail", "none")
        columns["spend"] = unit * (5 + mailed * (1 + x + more) + random.normal(size=rows))
        columns["visit"] = pd.Timestamp(date(day)) - pd.to_timedelta(random.integers(48, size=rows), "h")
        columns["likes"] = pa.array(
            [[("a", weight)] for weight in random.random(rows)], pa.map_(pa.string(), pa.float64())
        )
        return pa.table(columns)

    options = {"treatment": "arm", "control": "none", "outcome": "spend", "id": "id", "strata": "store", "weight": "w"}
    run = liftline.uplift.run(world(8000, 1), **options, features="x,visit,likes", out=tmp_path / "run")
    shop = Mailer(tmp_path, run.folder).retrain(randomised=True, days=1, every=1)
    for day, rows, log in ((2, 3000, world(8000, 2, unit=100)), (3, 9000, world(8000, 3, more=1))):
        shop.deliver(day, world(rows, day))
        (folder := tmp_path / "outcomes" / date(day)).mkdir(parents=True)
        pq.write_table(log, folder / "0.parquet")
    assert "Look for a new unit" in str(shop.night(2))
    shop.night(3, accept="rows")
    assert shop.decision(3)["state"] == "promoted" and abs(shop.served().uplift.mean() - 2) < 0.3
    shop.night(2, rollback=True)
    assert shop.latest.startswith(date(3)) and abs(shop.served().uplift.mean() - 1) < 0.5


@pytest.mark.slow
def test_a_retraining_inherits_the_runs_clusters(tmp_path):
    def world(seed, stores, more=0):
        random = np.random.default_rng(seed)
        store, mailed = np.repeat(np.arange(stores), 6), np.repeat(random.random(stores) < 0.5, 6)
        x, arm = random.normal(size=len(store)), np.where(mailed, "mail", "none")
        spend = random.normal(size=stores)[store] + mailed * (1 + x + more) + random.normal(size=len(store))
        return pd.DataFrame({"id": np.arange(len(store)), "store": store, "x": x, "arm": arm, "spend": spend})

    options = {"treatment": "arm", "control": "none", "outcome": "spend", "id": "id", "cluster": "store"}
    run = liftline.uplift.run(world(1, 1200), **options, features="x", out=tmp_path / "run")
    shop = Mailer(tmp_path, run.folder).retrain(randomised=True, days=1, every=1)
    logs = world(2, 1200, 1).drop(columns="store"), world(3, 200, 1), world(4, 1600, 1).query("x > -0.5")
    for day, log in enumerate(logs, 1):
        shop.deliver(day, pa.Table.from_pandas(world(10 + day, 500)[["id", "x"]]))
        shop.log(day, log)
        shop.night(day)
    assert "lacks 'store'" in shop.decision(1)["reason"]
    assert re.search(r"only \d\d held-out units", shop.decision(2)["reason"])
    assert shop.decision(3)["state"] == "promoted" and shop.decision(3)["figures"]["uncovered"] > 0.2


@pytest.mark.slow
def test_a_saved_estimator_is_not_compared_on_the_rows_that_it_was_fitted_on(tmp_path):
    seen, new = trial(6000, 1)[0], trial(4000, 2)[0]
    features = liftline.simulate.trial(10).options["features"].split(",")
    model = liftline.UpliftModel(control="holdout", model="plain").fit(seen[features], seen.bought, seen.group)
    model.save(tmp_path / "run")
    shop = Mailer(tmp_path, tmp_path / "run", id="customer")
    shop.retrain(randomised=True, every=1, treatment="group", outcome="bought")
    shop.log(1, seen.sample(frac=1, random_state=0), csv=True)
    assert "only 0 fresh held-out rows" in shop.tonight(1).warnings[0]
    shop.log(2, new)
    shop.tonight(2)
    figures = shop.decision(2)["figures"]
    assert figures["rows_used"] == 10_000 and 900 < figures["rows_judged"] < 1100


def discounts(rows, seed, more=0.0):
    """A discount lowers the days to pay, most where x is high, and costs its amount."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(rows) + seed * 10**6, "x": random.normal(size=rows)})
    frame["plan"], frame["arm"] = random.choice(["basic", "plus"], rows), random.choice(["0", "5", "10"], rows)
    dose = frame.arm.astype(int)
    frame["days"] = 20 - dose / 10 * (2 + frame.x + more) + random.normal(size=rows)
    return frame.assign(rebate=dose + random.normal(size=rows), mine=np.where(frame.x > 1, "10", "0"))


@pytest.fixture(scope="module")
def with_every_option(tmp_path_factory):
    design = {"treatment": "arm", "control": "0", "outcome": "days", "id": "id", "features": "x"}
    options = {"minimize": True, "guardrails": "rebate", "dose": True, "segments": "plan,x", "keep": "mine"}
    return liftline.uplift.run(discounts(9000, 1), **design, **options, out=tmp_path_factory.mktemp("run"))


@pytest.mark.slow
def test_a_retraining_keeps_the_runs_direction_guardrails_doses_and_segments(with_every_option, tmp_path):
    shop = Mailer(tmp_path, with_every_option.folder, explain=1).retrain(randomised=True, days=1, every=1)
    for day, log in ((1, discounts(12_000, 2, more=2)), (2, discounts(12_000, 3, more=4).drop(columns="plan"))):
        units = discounts(2000, 10 + day)[["id", "x"]]
        shop.deliver(day, pa.Table.from_pandas(units))
        shop.log(day, log)
        shop.night(day)
        decision, served = shop.decision(day), shop.served().merge(units)
        assert decision["reason"].startswith("The retrained model was promoted."), decision["reason"]
        assert decision["figures"]["effect"] == pytest.approx(0.75 * (2 + 2 * day), abs=0.3)
        assert np.abs(served.uplift_10 - (2 + served.x + 2 * day)).mean() < 0.4
        assert served.effect_rebate_10.mean() == pytest.approx(10, abs=0.5) and set(served.reason_1.dropna()) == {"x"}

        result = liftline.Result(next(shop.out.glob(f"models/{date(day)}/*/run.json")).parent)
        assert json.loads((pathlib.Path(result.folder) / "model/liftline.json").read_text())["dose"]
        assert ("plan=plus" in set(result.metrics["slice"])) == ("plan" in log)
        assert result.metrics["slice"].str.startswith("x").any()


@pytest.mark.slow
def test_with_minimize_a_worse_model_gives_way_to_the_current_one_at_the_new_level(with_every_option, tmp_path):
    shop = Mailer(tmp_path, with_every_option.folder).retrain(randomised=True, epochs=1)
    units = discounts(2000, 11)[["id", "x"]]
    shop.deliver(1, pa.Table.from_pandas(units))
    log = discounts(6000, 2, more=2)
    trained_on = ~in_test_quarter(unit_keys(pa.record_batch(log), "id"))
    shop.log(1, log.assign(x=np.where(trained_on, -log.x, log.x)))  # so the new model learns the opposite order
    shop.night(1)
    served = shop.served().merge(units)
    assert "promoted at the window's level" in shop.decision(1)["reason"]
    assert np.abs(served.uplift_10 - (4 + served.x)).mean() < 0.4


@pytest.mark.slow
def test_a_night_keeps_to_a_limit_and_compares_a_policy_with_the_retrained_model(with_every_option, tmp_path):
    campaign = {"value": 5, "cost": 1, "limit": "rebate=3000", "compare": "mine"}
    shop = Mailer(tmp_path, with_every_option.folder, "uplift target", **campaign).retrain(randomised=True, days=1)
    units = discounts(2000, 11)[["id", "x"]]
    shop.deliver(1, pa.Table.from_pandas(units))
    shop.log(1, discounts(9000, 2, more=2))
    targets = shop.night(1).latest.targets.merge(units)
    assert shop.decision(1)["state"] == "promoted" and targets.x.min() > 0
    assert targets.arm.astype(int).sum() == pytest.approx(3000, rel=0.1)
    again = shop.night(1)
    assert again.nights[0].state == "unchanged" and "mine" in again.latest.verdict

    shutil.rmtree(next(shop.out.glob("models/*/*/held_out")))  # as after a shift, or a window with pseudo-labels
    shop.deliver(2, pa.Table.from_pandas(discounts(2000, 12)[["id", "x"]]))
    status = shop.night(2).nights[0]
    assert status.state == "published" and "not compared with 'mine'" in " ".join(status.warnings)
