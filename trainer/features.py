"""Layers that turn features into one dense tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf_keras as keras

register = keras.saving.register_keras_serializable("liftline")


@register
class ConcatFeatures(keras.layers.Layer):
    """Join the named dense, sparse and ragged inputs into a float tensor of shape [batch, width].

    Each input is flattened after its batch axis. A ragged one, or a sparse one of unknown width, needs an
    entry in `widths`: shorter rows are padded with zeros, and a longer row is an error.
    """

    def __init__(self, names: Sequence[str], widths: Mapping[str, int] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.names, self.widths = list(names), dict(widths or {})

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        if missing := [name for name in self.names if name not in inputs]:
            raise ValueError(f"The inputs lack {missing}; they have {sorted(inputs)}.")
        return tf.concat([self._dense(name, inputs[name]) for name in self.names], axis=1)

    def _dense(self, name: str, feature: Any) -> tf.Tensor:
        shape = feature.shape[1:]
        if not shape.is_fully_defined() and name not in self.widths:
            raise ValueError(f"The width of {name!r} is not fixed. Give it, as in widths={{{name!r}: 10}}.")
        width = self.widths.get(name) or shape.num_elements()
        if isinstance(feature, tf.SparseTensor):
            feature = tf.sparse.to_dense(tf.sparse.reorder(feature))
        elif isinstance(feature, tf.RaggedTensor):
            feature = feature.to_tensor()
        rows = tf.shape(feature)
        flat = tf.reshape(tf.cast(feature, self.compute_dtype), [rows[0], tf.reduce_prod(rows[1:])])
        if name in self.widths:
            tf.debugging.assert_less_equal(tf.shape(flat)[1], width, f"A row of {name!r} is wider than {width}.")
            flat = tf.pad(flat, [[0, 0], [0, width - tf.shape(flat)[1]]])
        return tf.ensure_shape(flat, [None, width])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"names": list(self.names), "widths": dict(self.widths)}


@register
class EmbedTokens(keras.layers.Layer):
    """Embed token ids. Id 0 stands for an unseen value and is always zero.

    Dense ids [batch, k] give [batch, k * size]. Ragged ids are a bag, and give [batch, size]: their
    weighted sum over the root of their number.
    """

    def __init__(self, tokens: int, size: int = 8, **options: Any) -> None:
        super().__init__(**options)
        self.tokens, self.size = tokens, size
        self.table = self.add_weight("table", [tokens, size], initializer="uniform")

    def call(self, ids: Any, weights: tf.RaggedTensor | None = None) -> tf.Tensor:
        if not isinstance(ids, tf.RaggedTensor):
            return tf.reshape(self._vectors(ids), [-1, ids.shape[1] * self.size])
        vectors = self._vectors(ids.flat_values)
        if weights is not None:
            vectors *= weights.flat_values[:, tf.newaxis]
        return tf.math.unsorted_segment_sqrt_n(vectors, ids.value_rowids(), ids.nrows())

    def _vectors(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.table, ids) * tf.cast(ids > 0, self.compute_dtype)[..., tf.newaxis]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"tokens": self.tokens, "size": self.size}
