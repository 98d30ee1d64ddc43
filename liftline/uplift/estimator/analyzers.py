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

from liftline import preprocessing
from liftline.artifacts import prepared
from liftline.ingest.features import Feature
from liftline.tensors import adapter_config


class EagerAnalyzers:
    """`Analyzers` that are fitted to the first tensors that they are given, and are constants from then on."""

    def __init__(self) -> None:
        self._moments: tuple[np.ndarray, np.ndarray] | None = None
        self._vocabulary: tuple[np.ndarray, np.ndarray] | None = None

    def moments(self, columns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean and the variance of each column of the first tensor, without its NaNs."""
        if self._moments is None:
            known = np.ma.masked_invalid(columns.numpy())
            self._moments = known.mean(axis=0).filled(0), known.var(axis=0).filled(0)
        return tf.constant(self._moments[0]), tf.constant(self._moments[1])

    def vocabulary(self, keys: tf.Tensor) -> Sequence[tf.Tensor]:
        """Return the vocabulary of the first tensor."""
        if self._vocabulary is None:
            self._vocabulary = preprocessing.KeyCounts.from_keys(keys.numpy()).vocabulary()
        return [tf.constant(array) for array in self._vocabulary]


class EagerTransform(tf.Module):
    """The fitted preprocessing, in the place of the graph that tf.Transform writes.

    Args:
        sample: The training rows to fit it to, from `analysis_inputs`.
        features: The features in those rows.
        passthrough: The fields that follow the features.

    Attributes:
        transform_fn: Turns raw tensors into prepared rows, eagerly or inside a graph.
    """

    def __init__(self, sample: pa.RecordBatch, features: Sequence[Feature], passthrough: Sequence[pa.Field]) -> None:
        super().__init__()
        analyzers = EagerAnalyzers()
        self.transform_fn = functools.partial(preprocessing.preprocess, features=features, analyzers=analyzers)
        self._adapter = TensorAdapter(adapter_config(features, passthrough))
        self._passthrough = pa.schema(passthrough)
        self.transform_fn(self._adapter.ToBatchTensors(sample))

    def shard_rows(self, inputs: pa.RecordBatch) -> pa.RecordBatch:
        """Return a batch from `transform_inputs` as the shards hold it."""
        tensors = self.transform_fn(self._adapter.ToBatchTensors(inputs))
        columns = {name: _to_lists(tensor) for name, tensor in tensors.items() if name != prepared.UNSEEN}
        columns |= {name: inputs[name] for name in self._passthrough.names}
        return preprocessing.to_plain_columns((pa.record_batch(columns), None), self._passthrough)


def _to_lists(tensor: tf.Tensor | tf.RaggedTensor) -> pa.LargeListArray:
    """Return a matrix or a ragged tensor with a list for each row, which is how tf.Transform gives its outputs."""
    if isinstance(tensor, tf.RaggedTensor):
        return pa.LargeListArray.from_arrays(tensor.row_splits.numpy(), tensor.flat_values.numpy())
    rows, width = tensor.shape
    return pa.LargeListArray.from_arrays(np.arange(rows + 1) * width, tensor.numpy().ravel())
