import shutil
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from liftline.trainer import task
from liftline.trainer.uplift import data
from liftline.transforms import io
from support import output_of


def test_a_sorted_log_streams_in_well_mixed_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "SEGMENT_BYTES", 80_000)
    monkeypatch.setattr(data, "MIN_CHUNK_BYTES", 40_000)
    batches = pa.table({"n": np.arange(105_000)}).to_batches(10_000)
    output_of(lambda job: job | beam.Create(batches, reshuffle=False) | io.WriteShards(str(tmp_path)))
    chunks = [
        chunk["n"].to_numpy() for chunk in data.ShardReader(str(tmp_path)).batches(np.random.default_rng(0), 5000)
    ]
    assert sorted(np.concatenate(chunks)) == list(range(105_000))
    assert len(chunks) > 15
    for chunk in chunks[:-1]:  # the last 5% of the log stands for a rare outcome
        assert (chunk >= 100_000).mean() == pytest.approx(5 / 105, abs=0.01)
        assert abs(np.corrcoef(chunk, np.arange(len(chunk)))[0, 1]) < 0.06


def test_training_stops_on_validation_and_logs_to_tensorboard(finished):
    log = EventAccumulator(f"{finished.folder}/tensorboard", {"tensors": 0}).Reload()
    losses = [tf.make_ndarray(event.tensor_proto) for event in log.Tensors("validation_loss")]
    assert 2 < len(losses) < finished.record.settings["epochs"]
    assert min(losses) < losses[0]


def test_the_task_and_its_model_need_no_beam(finished, tmp_path):
    shutil.copytree(Path(finished.folder) / "prepared", tmp_path / "prepared")
    script = """
import runpy, shutil, sys
runpy.run_module("liftline.trainer.task", run_name="__main__")
shutil.rmtree("prepared")
shutil.move("out/model", "moved")
import tensorflow as tf
model = tf.saved_model.load("moved")
row = {name: tf.constant([50.0]) for name in ("days_since_order", "past_spend", "age")}
row |= {"member": tf.constant([1.0]), "region": tf.constant(["north"])}
assert model(row)["uplift_offer"] == model.signatures["serving_default"](**row)["uplift_offer"]
assert "apache_beam" not in sys.modules
print(float(model(row)["baseline"][0]))
"""
    command = [sys.executable, "-c", script, "prepared", "out", "--epochs", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0.03 < float(done.stdout) < 0.4


def test_the_task_writes_where_vertex_says_and_explains_a_wrong_folder(prepared_clicks, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AIP_MODEL_DIR", f"{tmp_path}/model/")
    task.main(["--model", "popularity", prepared_clicks])
    assert (tmp_path / "model/published.npz").exists()
    assert "Training on 1 " in capsys.readouterr().err
    for message, arguments in {
        "no prepared shards": [str(tmp_path)],
        "no option 'epochs'": [prepared_clicks, "--epochs=1"],
        "cannot open nowhere://": [prepared_clicks, "nowhere://out"],
    }.items():
        with pytest.raises(SystemExit, match="2"):
            task.main(arguments)
        assert message in capsys.readouterr().err


def test_in_a_cluster_only_the_chief_trains_a_recommender_and_wmf_needs_no_tensorflow(prepared_clicks, tmp_path):
    script = f"""
import json, os, sys
from liftline.trainer import task

for index in (1, 0):  # The second does not wait for the chief, nor the chief for it.
    cluster = {{"worker": ["localhost:1", "localhost:2"]}}
    os.environ["TF_CONFIG"] = json.dumps({{"cluster": cluster, "task": {{"type": "worker", "index": index}}}})
    task.main([{prepared_clicks!r}, str(index), "--model=wmf"])
assert not {{"tensorflow", "apache_beam"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("this worker has nothing to do") == 1
    assert [path.parts[-2] for path in tmp_path.glob("*/trained.json")] == ["0"]
