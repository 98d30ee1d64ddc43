"""The network that the commands train, put together from the public layers."""

from collections.abc import Sequence

import tensorflow as tf
import tf_keras as keras

from liftline import prepared
from liftline.trainer.features import EmbedTokens
from liftline.trainer.feed import Rows
from liftline.trainer.layers import LogitHeads, TableDropout, Towers

BACKBONE, TOWER, DROPOUT = (64, 32), (16,), 0.1


class TwoTower(keras.layers.Layer):
    """From prepared rows to a logit for each arm."""

    def __init__(self, arms: int, tokens: int, start: float) -> None:
        super().__init__()
        self.embed = EmbedTokens(tokens) if tokens > 1 else None
        towers = [perceptron(TOWER, seed=10 * (arm + 1)) for arm in range(arms)]
        self.towers = Towers(perceptron(BACKBONE, seed=0), towers)
        self.heads = LogitHeads(arms, start=start)

    def call(self, rows: Rows, training: bool | None = None) -> tf.Tensor:
        parts = [rows[prepared.DENSE]] if prepared.DENSE in rows else []
        if self.embed is not None:
            bags = [name for name in sorted(rows) if name.removeprefix(prepared.BAG.format("")).isdigit()]
            parts += [self.embed(rows[prepared.CODES])] if prepared.CODES in rows else []
            parts += [self.embed(rows[name], rows.get(f"{name}_weights")) for name in bags]
        return self.heads(self.towers(tf.concat(parts, axis=1), training=training))


def perceptron(widths: Sequence[int], seed: int) -> keras.Sequential:
    layers = []
    for depth, width in enumerate(widths):
        layers += [keras.layers.Dense(width, "relu"), TableDropout(DROPOUT, seed + depth)]
    return keras.Sequential(layers)
