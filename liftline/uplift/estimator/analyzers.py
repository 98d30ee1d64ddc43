"""Fit the preprocessing to rows in memory.

`uplift run` has tf.Transform's analyzers compute the scaling and the vocabulary in a Beam job, whose fixed cost is
greater than that of training on a small trial. These give the same results eagerly, to the same `preprocess`.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter

from liftline.artifacts import prepared
from liftline.ingest.features import Feature
from liftline.uplift import preprocessing
from liftline.uplift.tensors import adapter_config


class EagerAnalyzers:
    """`Analyzers` that are fitted to the first tensors that they are given, and are constants from then on."""

    def __init__(self) -> None:
        self._moments: tuple[np.ndarray, np.ndarray] | None = None
        self._vocabulary: tuple[np.ndarray, np.ndarray] | None = None  # the sorted keys, and their ranks
        self.vocabulary_size = 0

    def moments(self, columns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean and the variance of each column of the first tensor, without its NaNs."""
        if self._moments is None:
            known = np.ma.masked_invalid(columns.numpy())
            self._moments = known.mean(axis=0).filled(0), known.var(axis=0).filled(0)
        return tf.constant(self._moments[0]), tf.constant(self._moments[1])

    def ranks(self, keys: tf.Tensor) -> tf.Tensor:
        """Return each key's rank by its frequency in the first tensor, or -1 if it has none."""
        if self._vocabulary is None:
            distinct, counts = np.unique(keys.numpy(), return_counts=True)
            # tf.Transform breaks ties by the keys' text, in descending order.
            commonest = distinct[np.lexsort((distinct.astype(bytes), counts))[::-1][: preprocessing.MAX_TOKENS]]
            order, self.vocabulary_size = np.argsort(commonest), len(commonest)
            # A last entry gives the keys beyond all others a place too.
            self._vocabulary = np.append(commonest[order], np.iinfo(np.int64).max), np.append(order, -1)
        known, ranks = map(tf.constant, self._vocabulary)
        place = tf.searchsorted(known, keys)
        return tf.where(tf.gather(known, place) == keys, tf.gather(ranks, place), tf.constant(-1, tf.int64))


class EagerTransform(tf.Module):
    """The fitted preprocessing, in the place of the graph that tf.Transform writes.

    Args:
        sample: The training rows to fit it to, from `analysis_inputs`.
        features: The features in those rows.
        passthrough: The fields that follow the features.

    Attributes:
        transform_fn: Turns raw tensors into prepared rows, eagerly or inside a graph.
        vocabulary_size: The number of categories that have a token.
    """

    def __init__(self, sample: pa.RecordBatch, features: Sequence[Feature], passthrough: Sequence[pa.Field]) -> None:
        super().__init__()
        analyzers = EagerAnalyzers()
        self.transform_fn = functools.partial(preprocessing.preprocess, features=features, analyzers=analyzers)
        self._adapter = TensorAdapter(adapter_config(features, passthrough))
        self._passthrough = pa.schema(passthrough)
        self.transform_fn(self._adapter.ToBatchTensors(sample))
        self.vocabulary_size = analyzers.vocabulary_size

    def shard_rows(self, inputs: pa.RecordBatch) -> pa.RecordBatch:
        """Return a batch from `transform_inputs` as the shards hold it."""
        tensors = self.transform_fn(self._adapter.ToBatchTensors(inputs))
        columns = {name: _to_lists(tensor) for name, tensor in tensors.items() if name != prepared.UNSEEN}
        columns |= {name: inputs[name] for name in self._passthrough.names}
        return preprocessing.to_shard_rows((pa.record_batch(columns), None), self._passthrough)


def _to_lists(tensor: tf.Tensor | tf.RaggedTensor) -> pa.LargeListArray:
    """Return a matrix or a ragged tensor with a list for each row, which is how tf.Transform gives its outputs."""
    if isinstance(tensor, tf.RaggedTensor):
        return pa.LargeListArray.from_arrays(tensor.row_splits.numpy(), tensor.flat_values.numpy())
    rows, width = tensor.shape
    return pa.LargeListArray.from_arrays(np.arange(rows + 1) * width, tensor.numpy().ravel())
