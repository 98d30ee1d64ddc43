"""Sharing rows among replicas, the training loop and checkpoints, as far as one process can show them."""

import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras as keras

from liftline import devices, progress
from liftline.artifacts import prepared, serialization
from liftline.artifacts.impression_files import IncrementalModelSettings
from liftline.config.settings import RecsModelSettings, UpliftModelSettings
from liftline.errors import UsageError
from liftline.storage import arrow_files
from liftline.trainer import checkpoints, distribution, task
from liftline.trainer.keras.layers import EmbedTokens
from liftline.trainer.recs import optimizer
from liftline.trainer.uplift import data, loop
from liftline.trainer.uplift.loop import DeviceTrainer, TrainingPlan
from liftline.trainer.uplift.task import fit_model

TOKENS = 50


class TokenMeans(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.bias = EmbedTokens(TOKENS, 1), self.add_weight("bias", (), initializer="zeros")

    def call(self, rows):
        return self.embed(rows["codes"])[:, 0] + self.bias

    def loss(self, rows, training=False):
        return tf.reduce_mean(tf.square(self(rows) - rows["outcome"])), 0.0


def network():
    keras.utils.set_random_seed(0)
    return TokenMeans()


def token_rows(count):
    random = np.random.default_rng(0)
    codes = random.integers(1, TOKENS, count)
    outcome = (np.sin(codes) / 4 + random.normal(0, 0.1, count)).astype(np.float32)
    return pa.record_batch({"codes": pa.FixedSizeListArray.from_arrays(codes, 1), "outcome": outcome})


def killed_at(call, function):
    """Return `function` changed so that its call of that number raises, and the list of its calls."""
    calls = []

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    return counted, calls


@pytest.mark.parametrize("replicas", [2, 3, 300])
def test_replicas_share_out_even_one_file(tmp_path, write_shard, replicas):
    shards = data.ShardReader(write_shard(tmp_path, pa.record_batch({"n": np.arange(1000)})))
    shares = [list(shards.for_replica(n, replicas).chunks(np.random.default_rng(n))) for n in range(replicas)]
    assert sorted(n for share in shares for chunk in share for n in chunk["n"].to_pylist()) == list(range(1000))
    assert max(sum(map(len, share)) for share in shares) <= 1000 / replicas + 8


@pytest.mark.parametrize("held", [0, 1 << 30])
def test_shards_in_a_store_give_what_those_on_a_disk_do(tmp_path, write_shard, monkeypatch, held):
    monkeypatch.setattr(arrow_files, "HELD_BYTES", held)
    folders = [write_shard(tmp_path / name, token_rows(700)) for name in ("a b", "100%")]
    near, far = (data.ShardReader(*(scheme + folder for folder in folders)) for scheme in ("", "file://"))
    assert far.sample(np.random.default_rng(0), 2000) == near.sample(np.random.default_rng(0), 2000)


def test_tf_config_puts_the_chief_first_and_names_what_it_cannot_use():
    def parse(role, index, **cluster):
        return distribution.parse_tf_config(json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))

    assert parse("worker", 1, worker=["b", "c"], master=["a"]) == ({"chief": ["a"], "worker": ["b", "c"]}, 2)
    assert parse("chief", 0, chief=["a"], ps=[]) == distribution.parse_tf_config("{}") == ({}, 0)
    with pytest.raises(UsageError, match=r"TF_CONFIG .*'ps'"):
        parse("worker", 0, worker=["a"], ps=["b"])
    for wrong in (lambda: parse("worker", 2, worker=["a", "b"]), lambda: distribution.parse_tf_config("[")):
        with pytest.raises(UsageError, match="TF_CONFIG"):
            wrong()


def test_the_steps_for_a_gpu_compile_and_are_the_same_steps():
    rows, plan = data.to_tensors(token_rows(640)), TrainingPlan(640, 64, 0.01, 1, 1)
    plain, compiled = (DeviceTrainer(network(), rows, plan, on_gpu) for on_gpu in (False, True))
    assert "HloModule" in compiled.train_steps.experimental_get_compiler_ir(rows, 10)()
    assert float(compiled.train_steps(rows, 10)) == pytest.approx(float(plain.train_steps(rows, 10)), rel=1e-4)
    np.testing.assert_allclose(compiled.get_flat_state(), plain.get_flat_state(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "observational"), [("auto", True), ("plain", False)])
def test_each_uplift_network_compiles_for_a_gpu_with_embeddings(
    tmp_path, write_shard, monkeypatch, name, observational
):
    random, count = np.random.default_rng(0), 2000
    ones, arm = np.ones(count, np.float32), random.integers(2, size=count).astype(np.int8)
    rows = {
        "dense": pa.FixedSizeListArray.from_arrays(random.lognormal(size=count).astype(np.float32), 1),
        "codes": pa.FixedSizeListArray.from_arrays(random.integers(1, 300, count), 1),
        "arm": arm,
        "outcome": (arm + random.normal(size=count)).astype(np.float32),
    }
    rows |= {"weight": ones, "propensity": ones / 2, "fold": (np.arange(count) % prepared.FOLDS).astype(np.int8)}
    counts = {"train": np.bincount(arm).tolist(), "validation": np.bincount(arm).tolist()}
    for split in counts:
        write_shard(tmp_path / split, pa.record_batch(rows))
    manifest = prepared.Manifest(prepared.ModelCard(1, (), ("C", "T"), "y", False, None, observational), 300, counts)

    def loss(on_gpu):
        monkeypatch.setattr(devices, "is_gpu", lambda _: on_gpu)
        _, (epoch,) = fit_model(str(tmp_path), manifest, UpliftModelSettings(model=name, epochs=1))
        return epoch.validation_loss

    assert loss(on_gpu=True) == pytest.approx(loss(on_gpu=False), rel=1e-3)


def test_a_replica_without_rows_holds_nobody_up_and_dilutes_nothing(tmp_path):
    rows = token_rows(2000)
    with pa.ipc.new_file(tmp_path / "part.arrow", rows.schema) as shard:
        for bucket in range(256):  # only the first replica's buckets have rows
            shard.write_batch(rows[:0] if bucket % 2 else rows[bucket * 8 : bucket * 8 + 16])
    shards, plan = data.ShardReader(str(tmp_path)), TrainingPlan(2000, 64, 0.01, 3, 100)
    with distribution.using_group(distribution.ReplicaGroup(local_devices=devices.available_devices() * 2)):
        history = loop.fit_network(network(), shards, rows, plan, np.random.default_rng(0), lambda *_: None)
    assert history[-1].validation_loss == pytest.approx(0.1**2, rel=0.15)


def test_gradient_steps_resume_in_mid_epoch_as_if_never_stopped(tmp_path, write_shard, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "MAX_BYTES_PER_CALL", 3000)
    rows, kept = token_rows(1000), tmp_path / "kept"
    source = write_shard(tmp_path / "train", rows)

    def fit(stop=0, seed=0):
        advance, rounds = killed_at(stop, lambda _: None)
        monkeypatch.setattr(progress, "advance", advance)
        own, random = network(), np.random.default_rng(0)
        with checkpoints.checkpointing(str(kept), source, seed):
            history = loop.fit_network(
                own, data.ShardReader(source), rows, TrainingPlan(1000, 64, 0.01, 3, 100), random, lambda *_: None
            )
        return len(rounds), (history, [weight.tolist() for weight in own.get_weights()], random.random())

    with pytest.raises(KeyboardInterrupt):
        fit(stop=7)
    (all_rounds, unbroken), (rounds, resumed) = fit(seed=1), fit()  # other settings must not use the checkpoint
    assert (all_rounds, rounds) == (12, 6)
    assert resumed == unbroken
    assert not list(kept.iterdir())


@pytest.mark.parametrize(
    ("source", "options", "stop", "saved"),
    [
        ("prepared_clicks", RecsModelSettings(model="exposure-mf", factors=4), 45, 40),
        pytest.param("prepared_impressions", IncrementalModelSettings(factors=4), 603, 600, marks=pytest.mark.slow),
    ],
)
def test_a_factor_model_resumes_as_if_never_stopped(source, options, stop, saved, request, tmp_path, monkeypatch):
    source = request.getfixturevalue(source)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    step = optimizer.OptimizerState.step

    def train(out, stop=0):
        counted, steps = killed_at(stop, step)
        monkeypatch.setattr(optimizer.OptimizerState, "step", counted)
        task.train(source, str(tmp_path / out), options, str(tmp_path / out))
        return len(steps), serialization.from_npz((tmp_path / out / "model/published.npz").read_bytes())["items"]

    all_steps, unbroken = train("unbroken")
    with pytest.raises(KeyboardInterrupt):
        train("killed", stop)
    steps, resumed = train("killed")
    assert steps == all_steps - saved
    np.testing.assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize(("rows", "epochs", "growth"), [(200_000, 5, 1), (10**7, 3, 4), (10**9, 1, 8)])
def test_batches_grow_only_while_many_steps_remain(rows, epochs, growth):
    grown = TrainingPlan(rows, 4096, 0.01, epochs, 100).with_larger_batches()
    assert grown == TrainingPlan(rows, 4096 * growth, 0.01 * growth, epochs, 100)
