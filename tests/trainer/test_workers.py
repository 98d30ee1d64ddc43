"""Training in real processes, which meet on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from liftline.artifacts import prepared
from liftline.uplift.scorer import Scorer
from support import free_port

WORKER = """
import sys
import tensorflow as tf
from liftline.config.settings import UpliftModelSettings
from liftline.trainer import checkpoints, distribution, task

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * {devices})
checkpoints.SAVE_INTERVAL_SECONDS = 0
{work}
assert "apache_beam" not in sys.modules
"""
COUNTING = """
from liftline import progress
progress.advance = (rows := []).append
{work}
print(sum(rows), file=open("rows", "w"), flush=True)
"""


@contextlib.contextmanager
def workers(folder, work, *devices):
    """A process for each count of virtual devices, each in a folder of its own."""
    cluster, processes = {"worker": [f"localhost:{free_port()}" for _ in devices]}, []
    try:
        for index, count in enumerate(devices):
            (own := folder / str(index)).mkdir(exist_ok=True)
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": config, "AIP_MODEL_DIR": "out/model", "AIP_CHECKPOINT_DIR": "kept"}
            command = [sys.executable, "-c", WORKER.format(devices=count, work=work)]
            processes.append(subprocess.Popen(command, cwd=own, env=environment))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def exit_codes(processes):
    return [process.wait(timeout=600) for process in processes]


def effect_error(model, trial):
    (batch,) = trial.table.combine_chunks().to_batches()
    return np.sqrt(np.mean((Scorer(str(model))(batch).scores["uplift"].to_numpy() - np.ravel(trial.uplift)) ** 2))


def trained(out):
    return json.loads(Path(out, "trained.json").read_text())


@pytest.mark.slow
def test_two_workers_with_three_devices_train_as_well_as_one(finished, trial, tmp_path):
    work = f"""
with distribution.join_cluster():
    task.train({finished.folder + "/prepared"!r}, "uplift", UpliftModelSettings(epochs=6))
"""
    with workers(tmp_path, work, 2, 1) as processes:
        assert exit_codes(processes) == [0, 0]
    assert not list((tmp_path / "1").iterdir())  # only the chief writes
    assert trained(tmp_path / "0/uplift")["devices"] == "3 CPU devices of 2 workers"
    assert effect_error(tmp_path / "0/uplift/model", trial) < 1.2 * effect_error(f"{finished.folder}/model", trial)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["auto", "plain"])
def test_virtual_devices_reach_the_loss_of_one(finished, tmp_path, model):
    losses = []
    for devices in (1, 4):
        with workers(tmp_path, f"task.main([{finished.folder + '/prepared'!r}, '--model={model}'])", devices) as one:
            assert exit_codes(one) == [0]
        assert trained(tmp_path / "0/out")["devices"].startswith(str(devices))
        losses.append(min(epoch["validation_loss"] for epoch in trained(tmp_path / "0/out")["result"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.005)


@pytest.mark.slow
def test_a_mistake_ends_every_worker(finished, tmp_path):
    source = shutil.copytree(f"{finished.folder}/prepared", tmp_path / "damaged")
    (source / prepared.MANIFEST).write_text("{}")
    with workers(tmp_path, f"task.main([{str(source)!r}])", 1, 1) as processes:
        chief, other = exit_codes(processes)
    assert chief == 2 and other != 0
    assert "damaged" in (tmp_path / "0/out/mistake.txt").read_text()


@pytest.mark.slow
def test_scoring_processes_spread_over_the_devices(finished):
    script = f"""
import os
import tensorflow as tf
import liftline
from liftline.uplift.scorer import Scorer

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
(batch,), scores = liftline.simulate.trial(100).table.to_batches(), []
liftline.devices.require_gpus = lambda *_: None  # the two stand in for a worker's GPUs
for number in range(2):
    os.getpid = lambda: number
    scorer = Scorer({finished.folder + "/model"!r}, gpu_worker=True)
    assert scorer._model.weights[0].device.endswith(f"CPU:{{number}}")
    scores.append(scorer(batch).scores)
assert scores[0] == scores[1] and os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_killed_worker_stops_the_others_and_all_then_resume(finished, tmp_path):
    work = f"task.main([{finished.folder + '/prepared'!r}, '--model=plain', '--epochs=8'])"
    with workers(tmp_path, work, 1, 1) as (chief, other):
        saves = set()
        while len(saves) < 150 and chief.poll() is None:  # well into the five networks
            saves |= {path.stat().st_mtime_ns for path in tmp_path.glob("0/kept/*/*.npz")}
            time.sleep(0.01)
        other.kill()
        assert all(exit_codes([chief, other]))
    assert not (tmp_path / "0/out/model").exists()
    (tmp_path / "unbroken").mkdir()
    for folder in (tmp_path, tmp_path / "unbroken"):
        with workers(folder, COUNTING.format(work=work), 1, 1) as processes:
            assert exit_codes(processes) == [0, 0]
    assert trained(tmp_path / "0/out") == trained(tmp_path / "unbroken/0/out")
    assert int((tmp_path / "0/rows").read_text()) < 0.8 * int((tmp_path / "unbroken/0/rows").read_text())
