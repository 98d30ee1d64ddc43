"""A night runs again when its input or the way it is read changes, and never because Liftline was upgraded."""

import deltalake
import pytest

from liftline.config.options import build_settings
from liftline.config.read_options import ReadOptions
from liftline.nightly import attempt, fingerprints
from liftline.nightly.retraining import uplift_model
from liftline.nightly.settings import RetrainSettings
from liftline.recs.serving.settings import RecommendSettings
from liftline.uplift.settings import ScoreSettings
from liftline.uplift.targeting.settings import TargetSettings
from nights import Shop, customers

PLACES = {"run": "m", "out": "o"}


@pytest.mark.parametrize(
    ("settings", "given", "ignored", "released"),
    [
        (ScoreSettings, PLACES | {"data": "d"}, attempt.UNHASHED_OPTIONS, "5e29a922d752b21a6e97"),
        (TargetSettings, PLACES | {"data": "d", "value": 2}, attempt.UNHASHED_OPTIONS, "8d48a2a9fdb159a74f83"),
        (RecommendSettings, PLACES, attempt.UNHASHED_OPTIONS, "9e83df0d747953dc3175"),
        (RetrainSettings, {"data": "d"}, uplift_model.UNHASHED_OPTIONS, "a2eac4b335fdfab1b77e"),
        (ReadOptions, {}, (), "eccd9de14cee72e4dce5"),
    ],
)
def test_options_keep_their_stored_fingerprint_until_a_newer_one_is_set(settings, given, ignored, released):
    def digest(**more):
        return fingerprints.digest(fingerprints.hashed_options(build_settings(settings, given | more), ignored))

    assert digest() == released
    assert len({released, digest(format="csv"), digest(columns="a,b"), digest(columns="b,a")}) == 4


@pytest.mark.parametrize(
    ("settings", "given", "newer"),
    [
        (ScoreSettings, {}, {"explain": 2}),
        (TargetSettings, {"value": 2}, {"limit": "refunds=5", "cost_per_outcome": "1", "compare": "mine"}),
    ],
)
def test_a_question_that_is_asked_anew_runs_the_night_again(settings, given, newer):
    def digest(**more):
        options = build_settings(settings, PLACES | {"data": "d"} | given | more)
        return fingerprints.digest(fingerprints.hashed_options(options, attempt.UNHASHED_OPTIONS))

    assert len({digest(), *(digest(**{name: value}) for name, value in newer.items())}) == 1 + len(newer)


def test_format_and_columns_reach_a_night_from_the_job_file_and_the_command_line(finished, tmp_path):
    units = customers(1, 200).to_pandas()
    shop = Shop(tmp_path, finished.folder, columns=list(units))
    units.to_csv(shop.deliver(1, None, files=0) / "export.dat", header=False, index=False)
    assert shop.night(1, format="csv").nights[0].rows == len(units)
    assert list(shop.served().customer.astype(int)) == list(units.customer)
    assert shop.night(1, format="csv").nights[0].state == "unchanged"
    assert shop.night(1).nights[0].state == "published"


def test_a_commit_that_only_deletes_rows_changes_a_delta_table(tmp_path):
    def versions():
        return fingerprints.file_versions(fingerprints.input_files(str(tmp_path)))

    deltalake.write_deltalake(tmp_path, customers(1, 200), partition_by=["region"])
    before, data_files = versions(), set(tmp_path.glob("region=*/*"))
    deltalake.DeltaTable(tmp_path).delete("region = 'north'")
    assert set(tmp_path.glob("region=*/*")) == data_files and versions() != before
