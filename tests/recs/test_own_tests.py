"""The sample of `--unbiased`, and the tests that a run holds: on that sample, on impressions and with repeats."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from liftline import UsageError, recs, simulate
from liftline.artifacts import click_files
from liftline.artifacts.trial import Split
from liftline.ingest.table import Table
from liftline.recs.recommender import ModelFolder
from liftline.recs.report import most_recommended
from liftline.recs.unbiased import describe_sample, write_sample
from liftline.stats.ranking import csr
from support import figure
from tests.helpers.rankings import all_scores

PAIR = ["who", "sku"]


@pytest.fixture(scope="module")
def log():
    frame = simulate.clicks(users=300, items=150, clicks=3500, seed=1).table.to_pandas()
    return pd.DataFrame({"who": frame.user, "sku": [f"s{item}" for item in frame["item"]]})


@pytest.fixture(scope="module")
def sample(log):
    """Eight random items for each user, some of which the log has too."""
    rng, users = np.random.default_rng(0), log.who.unique()
    items = np.concatenate([rng.choice(log.sku.unique(), 8, replace=False) for _ in users])
    return pd.DataFrame({"who": np.repeat(users, 8), "sku": items, "liked": (rng.random(len(items)) < 0.3).astype(int)})


@pytest.fixture(scope="module")
def run(log, sample, tmp_path_factory):
    strangers = pd.DataFrame({"who": [-1, -1, log.who[0]], "sku": [log.sku[0], "new", "new"], "liked": 1})
    unbiased = pd.concat([sample, sample[:5], strangers])
    return recs.run(
        log, user="who", item="sku", unbiased=unbiased, model="wmf", k=5, out=tmp_path_factory.mktemp("run")
    )


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "run")


def stored_sample(run):
    folder = ModelFolder(f"{run}/prepared")
    rows = pd.DataFrame(folder.arrays(click_files.UNBIASED))
    return rows.assign(
        who=folder.users.ids.take(rows.user.to_numpy()), sku=folder.items.ids.take(rows["item"].to_numpy())
    )


def store(frame, run, liked=None, clicked=None, **csv):
    frame.to_csv(path := run.parent / "sample.csv", index=False, **csv)
    return write_sample(describe_sample(Table.from_path(str(path)), *PAIR, liked, clicked), f"{run}/prepared")


def reference_ndcg(rows, models, name, k):
    """The mean over users with both labels of scikit-learn's NDCG, with the items that the model lacks last."""
    model = ModelFolder(str(models)).model(name)
    user, item = rows.user.to_numpy(), rows["item"].to_numpy()
    rows = rows.assign(score=np.where(model.known[item], model.scores(user, item), -1e9))
    both = [own for _, own in rows.groupby("user") if own.liked.nunique() == 2]
    return np.mean([ndcg_score([own.liked.astype(int)], [own.score], k=k) for own in both]), len(both)


def test_the_sample_is_split_by_user_without_the_pairs_that_cannot_test(run, log, sample):
    stored, new = (
        stored_sample(run.folder),
        sample.merge(log, how="left", indicator=True).query("_merge == 'left_only'"),
    )
    assert sorted(stored[[*PAIR, "liked"]].to_numpy().tolist()) == sorted(new[[*PAIR, "liked"]].to_numpy().tolist())
    halves = stored.groupby("user").split
    assert set(stored.split) == {Split.VALIDATION, Split.TEST} and (halves.nunique() == 1).all()
    assert 0.35 < (halves.first() == Split.TEST).mean() < 0.65
    counts = [run.record.rows[f"unbiased_{name}"] for name in ("repeats", "unknown_user", "unknown_item", "in_the_log")]
    assert counts == [5, 2, 1, len(sample) - len(new)] and "2 whose user is not in the log" in run.verdict


def test_the_headline_is_the_test_half_and_held_out_clicks_keep_their_rows(run):
    expected, users = reference_ndcg(
        stored_sample(run.folder).query("split == 2"), f"{run.folder}/model", "published", 5
    )
    assert figure(run, "unbiased_ndcg", model="published").value == pytest.approx(expected)
    assert run.verdict.startswith(f"For {users} users, on the test half") and "on held-out clicks" in run.verdict
    assert set(run.metrics.query("metric == 'ndcg'").model) == {"wmf", "popularity"}
    ours, by_chance = (figure(run, "unbiased_ndcg", model=name).value for name in ("published", "random"))
    assert figure(run, "unbiased_ndcg_difference", model="published - random").value == pytest.approx(ours - by_chance)
    assert not run.metrics.duplicated(["metric", "model", "slice"]).any()
    assert "published" in [label.get_text() for label in run.plot().get_yticklabels()]


def test_evaluate_repeats_the_runs_tests(run, tmp_path):
    again = recs.evaluate(run.folder, k=5, out=tmp_path)
    pd.testing.assert_frame_equal(again.metrics, run.metrics)
    assert again.verdict == run.verdict


def test_the_half_that_chose_the_model_is_no_test(run, copy, tmp_path):
    stored = stored_sample(run.folder)[[*PAIR, "liked", "split"]]
    users = stored[stored.liked].groupby("split").who.nunique()
    named = recs.evaluate(run.folder, test=stored, liked="liked", out=tmp_path / "named")
    assert named.record.rows["users_judged"] == users.sum()  # only auto chooses on the sample

    search = copy / click_files.SEARCH
    search.write_text(json.dumps(json.loads(search.read_text()) | {"evidence": "unbiased"}))
    result = recs.evaluate(copy, test=stored, liked="liked", out=tmp_path / "both")
    assert result.record.rows["users_judged"] == users[Split.TEST]
    assert f"{users[Split.VALIDATION]} users were left out, since the model was chosen on" in result.verdict
    with pytest.raises(UsageError, match="chosen on these pairs"):
        recs.evaluate(copy, test=stored.query("split == 1"), liked="liked", out=tmp_path / "half")


@pytest.mark.slow
def test_the_test_halfs_labels_do_not_reach_the_model(copy):
    before, arrays = recs.train(copy, overwrite=True), ModelFolder(f"{copy}/prepared").arrays(click_files.UNBIASED)
    np.savez(copy / "prepared" / click_files.UNBIASED, **arrays | {"liked": arrays["liked"] ^ (arrays["split"] == 2)})
    after = recs.train(copy, overwrite=True)
    pd.testing.assert_frame_equal(after.lists, before.lists)
    assert len({figure(result, "unbiased_ndcg", model="published").value for result in (before, after)}) == 2
    assert "the validation half of the randomly shown items" in after.verdict


def relabelled(frame, no, yes, name):
    return frame[PAIR].assign(**{name: np.where(frame.liked, yes, no)})


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda rows: relabelled(rows, "No", " YES", "answer")[::-1], {"sep": ";"}),
        (lambda rows: relabelled(rows, False, True, "Liked").assign(day=1).rename(columns={"who": "User"}), {}),
        (lambda rows: relabelled(rows, 0.0, 1.0, "y").assign(liked=7), {"liked": "y", "sep": ";", "decimal": ","}),
        (lambda rows: relabelled(rows, 0, 1, "click").assign(day=1), {"clicked": "click"}),
        (lambda rows: relabelled(rows, "view", "Buy", "event").assign(day=1), {"clicked": "event=buy"}),
    ],
)
def test_a_sample_is_read_however_it_was_saved(run, sample, copy, change, options):
    store(change(sample), copy, **options)
    pd.testing.assert_frame_equal(stored_sample(copy), stored_sample(run.folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, _: rows.assign(liked=rows.liked * 4 + 1), "neither 0 nor 1"),
        (lambda rows, _: rows.assign(liked=rows.liked.where(rows.index != 3)), "'liked' is blank in data row 4"),
        (lambda rows, _: rows.assign(liked="maybe"), "holds 'maybe'"),
        (lambda rows, _: rows.assign(sku=rows.sku.where(rows.index != 3)), "'sku' is blank"),
        (lambda rows, _: pd.concat([rows, rows[:2].assign(liked=1 - rows.liked)]), "both liked and not liked: 2"),
        (lambda rows, _: rows[rows.liked == 1], "Every row"),
        (lambda rows, _: rows.assign(liked=0), "No row"),
        (lambda rows, _: rows[:0], "no rows"),
        (lambda rows, _: rows.assign(who="u" + rows.who.astype(str)), "users that are not in the log"),
        (lambda rows, _: rows.assign(sku=rows.sku.str[1:]), "items that are not in the log"),
        (lambda rows, _: rows[:160], "too small"),
        (lambda rows, _: rows.drop_duplicates("who"), "Only 0 users"),
        (lambda rows, _: rows[PAIR], "add it"),
        (lambda rows, _: rows[PAIR].assign(a=1, b=0), "name one of 'a'"),
        (lambda rows, _: rows.rename(columns={"sku": "thing"}), "no column 'sku'"),
        (lambda rows, log: pd.concat([log.assign(liked=1), rows.assign(liked=0)]).drop_duplicates(PAIR), "already has"),
    ],
)
def test_a_bad_sample_is_refused(log, sample, copy, change, message):
    with pytest.raises(UsageError, match=message):
        store(change(sample, log), copy)


def with_impressions(run, unclicked_users):
    """Make the run one of impressions, in which the first users passed over three items. Return its test's rows."""
    (run / "prepared" / click_files.UNBIASED).unlink()
    folder = ModelFolder(f"{run}/held_out")
    items = np.random.default_rng(0).integers(folder.card.items, size=3 * unclicked_users)
    shown = folder.held_out + csr.from_pairs(np.repeat(np.arange(unclicked_users), 3), items, folder.held_out.shape)
    click_files.write_clicks(folder.folder, click_files.TEST_IMPRESSIONS, shown)
    user, item = shown.nonzero()
    return pd.DataFrame({"user": user, "item": item, "liked": folder.held_out[user, item]})


def test_held_out_impressions_are_ranked_for_the_users_who_can_tell_models_apart(run, copy, tmp_path):
    rows = with_impressions(copy, 200)
    factors = dict(np.load(copy / "held_out/wmf.npz"))
    factors["known"][rows["item"][rows.liked].mode()[0]] = False
    np.savez(copy / "held_out/wmf.npz", **factors)
    result, (expected, users) = (
        recs.evaluate(copy, out=tmp_path / "out"),
        reference_ndcg(rows, copy / "held_out", "wmf", 10),
    )
    assert figure(result, "impressions_ndcg", model="wmf").value == pytest.approx(expected)
    assert (
        result.verdict.startswith(f"For {users} users, on held-out impressions") and "a random order" in result.verdict
    )

    both = [own.liked.astype(int) for _, own in rows.groupby("user") if own.liked.nunique() == 2]
    by_chance = np.mean([ndcg_score([liked], [np.zeros(len(liked))]) for liked in both])  # it averages over ties
    assert figure(result, "impressions_ndcg", model="random").value == pytest.approx(by_chance, abs=0.08)


def test_impressions_that_every_order_ranks_alike_are_not_presented_as_quality(copy, tmp_path):
    with_impressions(copy, 5)
    result = recs.evaluate(copy, out=tmp_path / "out")
    assert "on held-out clicks" in result.verdict.splitlines()[0] and "impressions cannot test" in result.verdict
    assert not result.metrics.metric.str.startswith("impressions").any()


def test_with_repeats_lists_hold_a_users_own_items_and_the_two_kinds_are_shown_apart(log, copy, tmp_path):
    (copy / "prepared" / click_files.UNBIASED).unlink()
    before = most_recommended(f"{copy}/model", 5)
    for name in ("model", "held_out"):
        card = ModelFolder(f"{copy}/{name}").card
        click_files.write_card(f"{copy}/{name}", dataclasses.replace(card, repeats=True), card.models)
    assert most_recommended(f"{copy}/model", 5) != before

    folder = ModelFolder(f"{copy}/held_out")
    first, repeats = folder.held_out.toarray(), folder.seen.toarray() & (np.arange(folder.card.items) % 2 == 0)
    click_files.write_clicks(
        folder.folder, click_files.TEST_CLICKS, csr.from_pairs(*(first | repeats).nonzero(), first.shape)
    )
    model, result = folder.model("wmf"), recs.evaluate(copy, out=tmp_path / "own")
    scores = np.where(model.known, all_scores(model.factors), -1e9)
    for part, relevant in {"all": first | repeats, "repeat": repeats, "first": first}.items():
        expected = ndcg_score(relevant[relevant.any(axis=1)], scores[relevant.any(axis=1)], k=10)
        assert figure(result, "ndcg", model="wmf", slice=part).value == pytest.approx(expected)
    assert "on repeats and" in result.verdict and "On first clicks" in Path(result.report).read_text()

    given = recs.evaluate(copy, test=log, out=tmp_path / "given")
    assert figure(given, "ndcg", model="published", slice="repeat").value > 0 and "it is no test" in given.verdict
