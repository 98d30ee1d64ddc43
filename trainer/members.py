"""The layers of an ensemble, each with weights for every member."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from liftline.schemas import prepared
from liftline.trainer.columns import COMMON_TOKENS, Columns
from liftline.trainer.features import EmbedTokens
from liftline.trainer.feed import Rows, bags, embedded

EMBEDDING = 4


class Backbone(keras.layers.Layer):
    """What the towers share: the columns, and if there are more tokens than those hold, each member's embeddings."""

    def __init__(self, sample: Rows, tokens: int, members: int, rows: int) -> None:
        super().__init__()
        self.columns, self._members = Columns(sample, tokens), members
        self.embed = EmbedTokens(tokens, members * EMBEDDING) if tokens - 1 > COMMON_TOKENS else None
        if self.embed is not None:
            counts = np.bincount(_tokens(sample), minlength=tokens) * rows / len(sample[prepared.ARM])
            self._rarity = tf.constant(1 / np.maximum(counts, 1), tf.float32)

    def call(self, rows: Rows) -> tf.Tensor:
        return tf.stack(self.by_member(rows))

    def by_member(self, rows: Rows) -> list[tf.Tensor]:
        shared = self.columns(rows)
        if self.embed is None:
            return [shared] * self._members
        vectors = tf.concat(embedded(self.embed, rows), axis=1)
        own = tf.unstack(tf.reshape(vectors, [-1, vectors.shape[1] // self._members, self._members]), axis=2)
        return [tf.concat([shared, each], axis=1) for each in own]

    def size(self, rows: Rows) -> tf.Tensor:
        """An estimate of the table's squared norm over the number of rows, from only the tokens in `rows`."""
        if self.embed is None:
            return tf.zeros(())
        tokens = _tokens(rows)
        squares = tf.reduce_sum(tf.gather(self.embed.table, tokens) ** 2, axis=1) * tf.gather(self._rarity, tokens)
        return tf.reduce_sum(squares) / tf.cast(tf.size(rows[prepared.ARM]), tf.float32)


def _tokens(rows: Rows) -> tf.Tensor:
    codes = [tf.reshape(rows[prepared.CODES], [-1])] if prepared.CODES in rows else []
    return tf.concat([*codes, *(bag.flat_values for bag, _ in bags(rows))], axis=0)


class Tower(keras.layers.Layer):
    """A perceptron for each member, on [member, row, input]."""

    def __init__(self, widths: Sequence[int], start: Any) -> None:
        super().__init__()
        self._widths, self._start = widths, start

    def build(self, input_shape: tf.TensorShape) -> None:
        members, _, inputs = input_shape
        self.kernels, self.biases = [], []
        for depth, shape in enumerate(itertools.pairwise((inputs, *self._widths)), 1):
            last = depth == len(self._widths)
            drawn = keras.initializers.RandomNormal(stddev=(0.3 if last else 1) / np.sqrt(shape[0]))
            start = keras.initializers.Constant(np.resize(self._start if last else 0.0, (members, 1, shape[1])))
            self.kernels.append(self.add_weight(f"kernel_{depth}", [members, *shape], initializer=drawn))
            self.biases.append(self.add_weight(f"bias_{depth}", [members, 1, shape[1]], initializer=start))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return _perceptron(inputs, self.kernels, self.biases, tf.add)

    def by_member(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        """TensorFlow fuses a plain product with its `bias_add` and `relu`, but not a batch of products."""
        kernels, biases = [tf.unstack(each) for each in self.kernels], [tf.unstack(each[:, 0]) for each in self.biases]
        members = zip(inputs, zip(*kernels, strict=True), zip(*biases, strict=True), strict=True)
        return tf.stack([_perceptron(*each, tf.nn.bias_add) for each in members])

    def size(self) -> tf.Tensor:
        """Each input's weights count by their norm, not its square, which drives those of idle inputs to zero."""
        first, *others = self.kernels
        return tf.reduce_sum(tf.sqrt(tf.reduce_sum(first**2, axis=2) + 1e-8)) + sum(map(tf.nn.l2_loss, others))


def _perceptron(inputs: tf.Tensor, kernels: Sequence[Any], biases: Sequence[Any], add: Callable[..., Any]) -> tf.Tensor:
    for depth, (kernel, bias) in enumerate(zip(kernels, biases, strict=True)):
        inputs = add(tf.matmul(tf.nn.relu(inputs) if depth else inputs, kernel), bias)
    return inputs
