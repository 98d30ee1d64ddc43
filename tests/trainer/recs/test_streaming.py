"""Training from files, block by block, gives what training in memory does. What cannot fit is refused."""

import numpy as np
import pytest

from liftline import devices
from liftline.config.settings import RecsModelSettings
from liftline.errors import UsageError
from liftline.recs.recommender import ModelFolder
from liftline.stats.ranking import spool
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer import task
from liftline.trainer.recs import blocks, item_to_item, memory, search
from liftline.trainer.recs.als import WMF, ImpressionMF, RelMF
from liftline.trainer.recs.item_biases import ClickRate, PopularityCorrection, Trend
from liftline.trainer.recs.item_to_item import EASE, RP3Beta
from liftline.trainer.recs.logistic import RelMFLog
from tests.helpers.rankings import all_scores

MODELS = [
    WMF(factors=4),
    RelMF(factors=4),
    RelMFLog(factors=4, steps=10),
    ImpressionMF(factors=2, regularization=0.3),
    EASE(recency=1, strength=1),
    RP3Beta(),
    Trend(0.3),
    ClickRate(),
    PopularityCorrection(),
]


def random_log():
    rng = np.random.default_rng(0)
    user, item, time = rng.integers(60, size=900), np.int32(40 * rng.random(900) ** 2), rng.random(900)
    columns = {"count": np.int32(rng.random(900) < item / 40 + 0.2), "impressions": np.ones(900, np.float32)}
    rows = {"user": user, "item": item, "first": time, "last": time, "weight": 1 + time} | columns
    return Interactions.from_rows([rows], (60, 40))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_a_fit_from_files_in_small_blocks_equals_one_in_memory(model, monkeypatch):
    expected = all_scores(model.fit(random_log()))
    monkeypatch.setattr(spool, "MAX_HELD_BYTES", 64)
    monkeypatch.setattr(spool, "BLOCK_ENTRIES", 100)
    monkeypatch.setattr(blocks, "CELLS_PER_BLOCK", 16)
    monkeypatch.setattr(blocks, "SORTED_BLOCKS", 2)
    monkeypatch.setattr(item_to_item, "HELD_CLICKS", 100)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(all_scores(model.fit(random_log())), expected, atol=1e-3)


def test_a_blend_that_is_trained_stored_and_opened_in_files_lists_the_same(prepared_clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "CLICK_PARTS", [(model, 0.3, np.inf) for model in (WMF(factors=4), EASE(), RP3Beta())])

    def scores(out):
        task.train(prepared_clicks, str(out), RecsModelSettings(eta=0.1))
        folder = ModelFolder(str(out / "model"))
        return folder.model("published").lists(np.arange(folder.card.users), 5, folder.seen)[1]

    expected = scores(tmp_path / "held")
    monkeypatch.setattr(spool, "MAX_HELD_BYTES", 64)
    monkeypatch.setattr(spool, "BLOCK_ENTRIES", 500)
    np.testing.assert_allclose(scores(tmp_path / "spooled"), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "wmf", "factors": 1000}, r"Training wmf on this log of \d+ users .* Give fewer --factors, train"),
        ({"model": "exposure-mf"}, "Give --model wmf or fewer --factors"),
        ({}, "Training blend"),
    ],
)
def test_a_model_that_memory_cannot_hold_is_refused_before_any_fit(
    prepared_clicks, tmp_path, monkeypatch, options, message
):
    monkeypatch.setattr(devices, "memory_bytes", lambda: memory.BASE_BYTES + 400_000)
    task.train(prepared_clicks, str(tmp_path), RecsModelSettings(model="wmf"))
    monkeypatch.setattr(search._Search, "_try", lambda *_, **__: pytest.fail("A fit began."))
    with pytest.raises(UsageError, match=message):
        task.train(prepared_clicks, str(tmp_path), RecsModelSettings(**options))
