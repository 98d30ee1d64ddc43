"""The files of format 1 are read as those of today, through the one migration."""

import json
from pathlib import Path

import numpy as np
import pytest
from stored_runs import unpack

from liftline.artifacts import migration
from liftline.artifacts.checks import Checks
from liftline.artifacts.click_files import ModelSettings, RecsModelCard, read_recs_card
from liftline.artifacts.click_log import LogStatistics
from liftline.artifacts.serialization import from_json, to_json
from liftline.errors import UsageError
from liftline.stats.common.hashing import label_keys
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.logistic import ExposureMF
from liftline.trainer.recs.registry import model_from_settings


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return unpack(Path(__file__).with_name("version-1.tar.xz"), tmp_path_factory.mktemp("stored"))


def settings_of(text):
    card = {"format_version": 1, "user": "u", "item": "i", "users": 1, "items": 1, "eta": None, "clip": None}
    return from_json(RecsModelCard, json.dumps(card | {"settings": text}), "liftline.json").settings


def test_a_stored_run_gives_back_the_blend_that_it_chose(root):
    parts = (
        ExposureMF(factors=8),
        ExposureMF(factors=8, level=-3, prune=False, regularization=1),
        ExposureMF(factors=8, level=-2, regularization=1),
    )
    assert model_from_settings(read_recs_card(str(root / "recs/model")).settings) == Blend(parts, (0.33,) * 3)
    assert [read_recs_card(str(root / name)).settings for name in ("recs/prepared", "incremental/model")] == [None] * 2


def test_parameters_get_their_types_back():
    parameters = settings_of("exposure-mf(eta=1e-05, clip=0, factors=8, level=-2.5, prune=0, steps=70)").parameters
    assert (
        json.dumps(parameters)
        == '{"eta": 1e-05, "clip": 0.0, "factors": 8, "level": -2.5, "prune": false, "steps": 70}'
    )


def test_a_model_without_parameters_is_read():
    assert settings_of("popularity()") == ModelSettings("popularity")


@pytest.mark.parametrize("text", ["wmf(factors=many)", "wmf(factors)"])
def test_damaged_text_is_reported(text):
    with pytest.raises(UsageError, match="damaged"):
        settings_of(text)


def test_the_shares_of_strata_are_found_by_their_keys(root):
    stored = json.loads((root / "uplift/checks.json").read_text())
    stored["trial"]["shares"] = shares = {"north": [0.5, 0.25, 0.25], "keys": [0.2, 0.0, 0.8]}
    trial = from_json(Checks, json.dumps(stored), "checks.json").trial
    np.testing.assert_array_equal(trial.shares[label_keys([*shares, "unusable"])], [*shares.values(), [0, 0, 0]])


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Checks, "uplift/checks.json"), (LogStatistics, "recs/log.json"), (RecsModelCard, "recs/model/liftline.json")],
)
def test_an_upgrade_changes_an_old_file_and_leaves_a_current_one_alone(root, kind, name):
    old = (root / name).read_text()
    current = to_json(from_json(kind, old, name))
    assert json.loads(migration.upgrade(kind, old)) != json.loads(old)
    assert json.loads(migration.upgrade(kind, current)) == json.loads(current)


def test_a_logs_raw_values_are_withheld_but_its_length_in_days_is_kept(root):
    stored = json.loads((root / "recs/log.json").read_text())
    column = {"name": "note", "count": 2, "missing": 0, "quantiles": {"max": 9.0}, "commonest": [["mine", 0.5]]}
    stored |= {"time_range": ["2027-01-01T10:00:00", "2027-01-03T11:00:00"], "columns": [column]}
    log = from_json(LogStatistics, json.dumps(stored), "log.json")
    assert (log.time_range, log.days, log.clicks_per_user, log.pairs) == (None, 3, {}, stored["pairs"])
    assert (log.columns[0].quantiles, log.columns[0].commonest) == ({}, [])
