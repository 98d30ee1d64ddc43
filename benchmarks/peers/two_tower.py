"""The reference two-tower network of tf-models-official: `two_tower.py run|score DATA MODEL SCORES`.

`run` fits on three quarters of the rows, as Liftline does, and then scores them all. It is well fed: training from
cached batches of its own size, many to a call, and scoring from a stream of large ones.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
import tf_keras as keras
from official.recommendation.uplift.layers.encoders.concat_features import ConcatFeatures
from official.recommendation.uplift.layers.heads.two_tower_logits_head import TwoTowerLogitsHead
from official.recommendation.uplift.layers.uplift_networks.two_tower_uplift_network import TwoTowerUpliftNetwork
from official.recommendation.uplift.losses.true_logits_loss import TrueLogitsLoss
from official.recommendation.uplift.models.two_tower_uplift_model import TwoTowerUpliftModel

BATCH, EPOCHS, SCORED_BATCH = 1024, 3, 65_536
FEATURES = [f"f{number}" for number in range(12)]
SCORES = pa.schema({"row": pa.int64(), "uplift": pa.float32(), "baseline": pa.float32()})


def perceptron(*widths: int) -> list[keras.layers.Layer]:
    return [layer for width in widths for layer in (keras.layers.Dense(width, "relu"), keras.layers.Dropout(0.1))]


def built() -> TwoTowerUpliftModel:
    network = TwoTowerUpliftNetwork(
        backbone=keras.Sequential([ConcatFeatures(["x"]), *perceptron(64, 32)]),
        control_tower=keras.Sequential(perceptron(16)),
        treatment_tower=keras.Sequential(perceptron(16)),
        logits_head=TwoTowerLogitsHead(keras.layers.Dense(1), keras.layers.Dense(1)),
    )
    model = TwoTowerUpliftModel("treated", network, tf.sigmoid)
    model.compile(
        keras.optimizers.Adagrad(0.05), TrueLogitsLoss(tf.nn.sigmoid_cross_entropy_with_logits), steps_per_execution=256
    )
    model({"x": tf.zeros([1, len(FEATURES)])})
    return model


def fit(model: TwoTowerUpliftModel, data: str) -> None:
    rows = pq.read_table(data)
    rows = rows.filter(np.random.default_rng(0).random(len(rows)) < 0.75).combine_chunks().to_batches()[0]
    inputs = {"x": rows.select(FEATURES).to_tensor().to_numpy(), "treated": rows["treatment"].to_numpy()[:, None] > 0}
    whole = len(rows) // BATCH * BATCH
    examples = inputs, rows["visit"].to_numpy()[:, None].astype(np.float32)
    batches = tf.nest.map_structure(lambda each: each[:whole].reshape(-1, BATCH, each.shape[1]), examples)
    model.fit(tf.data.Dataset.from_tensor_slices(batches).prefetch(tf.data.AUTOTUNE), epochs=EPOCHS, verbose=0)


def score(model: TwoTowerUpliftModel, data: str, out: str) -> None:
    done, predict = 0, tf.function(model, input_signature=[{"x": tf.TensorSpec([None, len(FEATURES)])}])
    with pq.ParquetWriter(out, SCORES, use_dictionary=False, compression={"row": "snappy"}) as writer:
        for batch in pq.ParquetFile(data, pre_buffer=False).iter_batches(SCORED_BATCH, columns=FEATURES):
            found = predict({"x": batch.to_tensor().to_numpy()})
            columns = (
                np.arange(done, done + len(batch)),
                found.uplift.numpy()[:, 0],
                found.control_predictions.numpy()[:, 0],
            )
            writer.write_batch(pa.record_batch(list(columns), schema=SCORES))
            done += len(batch)


def main(verb: str, data: str, folder: Path, out: str) -> None:
    model = built()
    if verb == "run":
        fit(model, data)
        folder.mkdir(exist_ok=True)
        np.savez(folder / "weights.npz", *model.get_weights())
    else:
        model.set_weights(list(np.load(folder / "weights.npz").values()))
    score(model, data, out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
