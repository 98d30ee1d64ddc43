"""The reference two-tower network from tf-models-official, fed from cached batches.

Usage: two_tower.py PREPARED. It trains on the rows that Liftline prepared, and prints its figures as JSON.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tf_keras as keras
from official.recommendation.uplift.layers.encoders.concat_features import ConcatFeatures
from official.recommendation.uplift.layers.heads.two_tower_logits_head import TwoTowerLogitsHead
from official.recommendation.uplift.layers.uplift_networks.two_tower_uplift_network import TwoTowerUpliftNetwork
from official.recommendation.uplift.losses.true_logits_loss import TrueLogitsLoss
from official.recommendation.uplift.models.two_tower_uplift_model import TwoTowerUpliftModel

BATCH, EPOCHS, LARGE_BATCH = 1024, 3, 65_536


def load(folder: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rows = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in folder.iterdir()).combine_chunks()
    features = rows["dense"].chunk(0).flatten().to_numpy().reshape(len(rows), -1)
    return {"x": features, "treated": rows["arm"].to_numpy()[:, None] > 0}, rows["outcome"].to_numpy()[:, None]


def cached(rows: object, batch: int) -> tf.data.Dataset:
    batches = tf.data.Dataset.from_tensor_slices(rows).batch(batch).cache()
    batches.reduce(0, lambda count, _: count + 1)  # fill the cache before anything is timed
    return batches.prefetch(tf.data.AUTOTUNE)


def perceptron(*widths: int) -> list[keras.layers.Layer]:
    return [layer for width in widths for layer in (keras.layers.Dense(width, "relu"), keras.layers.Dropout(0.1))]


def main() -> None:
    train, validation = (load(Path(sys.argv[1]) / split) for split in ("train", "validation"))
    network = TwoTowerUpliftNetwork(
        backbone=keras.Sequential([ConcatFeatures(["x"]), *perceptron(64, 32)]),
        control_tower=keras.Sequential(perceptron(16)),
        treatment_tower=keras.Sequential(perceptron(16)),
        logits_head=TwoTowerLogitsHead(keras.layers.Dense(1), keras.layers.Dense(1)),
    )
    model = TwoTowerUpliftModel("treated", network, tf.sigmoid)
    model.compile(keras.optimizers.Adagrad(0.05), TrueLogitsLoss(tf.nn.sigmoid_cross_entropy_with_logits))
    batches, rows = cached(train, BATCH), len(train[1])
    started = time.perf_counter()
    model.fit(batches, epochs=EPOCHS, verbose=0)
    figures = {"train_seconds": time.perf_counter() - started, "trained_rows": EPOCHS * rows}
    figures["validation_loss"] = model.evaluate(cached(validation, LARGE_BATCH), verbose=0, return_dict=True)["loss"]
    for batch in (BATCH, LARGE_BATCH):
        batches = cached({"x": train[0]["x"]}, batch)
        model.predict(batches.take(2), verbose=0)
        started = time.perf_counter()
        model.predict(batches, verbose=0)
        figures[f"predicted_a_second_at_{batch}"] = rows / (time.perf_counter() - started)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
