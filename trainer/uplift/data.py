"""The input pipeline: stream prepared shards as shuffled batches in bounded memory, and turn those into tensors.

`liftline.artifacts.prepared` describes the shards. Each is cut into shuffle buckets, and one bucket of all shards is a
uniform sample of the rows. So reading the buckets in random order, and shuffling within them, shuffles the whole.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from liftline import storage
from liftline.artifacts import prepared
from liftline.artifacts.prepared import SHUFFLE_BUCKETS

MIN_CHUNK_BYTES = 1 << 20
MAX_CHUNK_BYTES = 32 << 20
MAX_SAMPLE_BYTES = 256 << 20
MAX_SAMPLE_ROWS = 500_000  # of the sample that a model is built and validated on
BLOCK_ROWS = 8192  # few enough for a network's activations to stay in the processor's cache

TensorBatch = dict[str, Any]  # dense and ragged tensors by column name, all with the rows as their first axis


class ShardReader:
    """Reads the shards in some folders in random order.

    Args:
        *folders: The folders of the splits to read.
        transform: A function that is applied to all rows as they are read.
    """

    def __init__(self, *folders: str, transform: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None) -> None:
        self._files = storage.batch_files(folders)
        self._buckets = np.arange(SHUFFLE_BUCKETS)
        self._transform = transform

    def for_replica(self, replica: int, replicas: int) -> "ShardReader":
        """Return a reader of one replica's rows. It has its own buckets of every file, so files may be few."""
        reader = copy.copy(self)
        reader._buckets = self._buckets[replica::replicas]
        return reader

    def sample(self, rng: np.random.Generator, rows: int = MAX_SAMPLE_ROWS) -> pa.RecordBatch:
        """Return a uniform sample of `rows` rows, or fewer if there are fewer or they pass `MAX_SAMPLE_BYTES`."""
        chunks, size, count = [], 0, 0
        for chunk in self.chunks(rng):
            chunks.append(chunk)
            size += chunk.nbytes
            count += len(chunk)
            if count >= rows or size >= MAX_SAMPLE_BYTES:
                break
        return pa.concat_batches(chunks)[:rows]

    def chunks(self, rng: np.random.Generator) -> Iterator[pa.RecordBatch]:
        """Yield every row once, in shuffled chunks.

        A chunk is made of whole buckets, and so is a sample of all files, unless a bucket passes `MAX_CHUNK_BYTES`.
        Chunks are otherwise small, because shuffling within the processor's cache is several times faster.
        """
        segments = [
            (file, first_batch)
            for file, batch_count in enumerate(self._files.counts)
            for first_batch in range(0, batch_count, SHUFFLE_BUCKETS)
        ]
        pending, size = [], 0
        for bucket in rng.permutation(self._buckets):
            shuffled_segments = (segments[index] for index in rng.permutation(len(segments)))
            positions = [(file, first_batch + bucket) for file, first_batch in shuffled_segments]
            for number, batch in enumerate(self._files.read(positions), 1):
                pending.append(batch)
                size += batch.get_total_buffer_size()
                ends_bucket = number == len(segments)
                if size >= (MIN_CHUNK_BYTES if ends_bucket else MAX_CHUNK_BYTES):
                    yield self._shuffle(pending, rng)
                    pending, size = [], 0
        if any(pending):
            yield self._shuffle(pending, rng)

    def batches(self, rng: np.random.Generator, rows: int) -> Iterator[pa.RecordBatch]:
        """Yield every row once, shuffled, in batches of `rows` rows. The last may be shorter."""
        pending, count = [], 0
        for chunk in self.chunks(rng):
            pending.append(chunk)
            count += len(chunk)
            while count >= rows:
                count -= rows
                cut = len(pending[-1]) - count
                yield pa.concat_batches([*pending[:-1], pending[-1][:cut]])
                pending = [pending[-1][cut:]]
        if count:
            yield pa.concat_batches(pending)

    def unshuffled(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Yield every row once, as the files hold them, in batches of about `rows` rows."""
        positions = [(file, batch) for file, count in enumerate(self._files.counts) for batch in range(count)]
        pending, count = [], 0
        for number, batch in enumerate(self._files.read(positions), 1):
            pending.append(batch)
            count += len(batch)
            if count >= rows or (count and number == len(positions)):
                joined = pa.concat_batches(pending)
                yield self._transform(joined) if self._transform else joined
                pending, count = [], 0

    def _shuffle(self, batches: list[pa.RecordBatch], rng: np.random.Generator) -> pa.RecordBatch:
        rows = pa.concat_batches(batches)
        if self._transform:
            rows = self._transform(rows)
        return rows.take(rng.permutation(len(rows)))


def to_tensors(batch: pa.RecordBatch) -> TensorBatch:
    """Convert each column to a tensor: a matrix for lists of a fixed size, and a ragged tensor for other lists."""
    return {name: _to_tensor(batch[name]) for name in batch.schema.names}


def tensor_blocks(batch: pa.RecordBatch) -> Iterator[TensorBatch]:
    """Yield the rows as tensors, `BLOCK_ROWS` at a time."""
    return (to_tensors(batch[start : start + BLOCK_ROWS]) for start in range(0, len(batch), BLOCK_ROWS))


def spec_of_any_length(tensor: Any) -> tf.TypeSpec:
    """Return the type of a column's tensor, for any number of rows."""
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec([None, None], tensor.dtype)
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)


def row_count(rows: TensorBatch) -> tf.Tensor:
    """Return the number of rows, as a scalar tensor."""
    return tf.shape(rows.get(prepared.DENSE, rows.get(prepared.CODES)))[0]


def slice_rows(rows: TensorBatch, start: Any, count: Any) -> TensorBatch:
    """Return `count` rows of every column, from row `start` on."""

    def cut(tensor: Any) -> Any:
        if isinstance(tensor, tf.RaggedTensor):
            return tensor[start : start + count]
        inner_shape = tensor.shape[1:].as_list()
        # XLA needs the size apart from the start.
        return tf.slice(tensor, [start] + [0] * len(inner_shape), [count, *inner_shape])

    return {name: cut(tensor) for name, tensor in rows.items()}


def token_bags(rows: TensorBatch) -> list[tuple[tf.RaggedTensor, tf.RaggedTensor | None]]:
    """Return the tokens of each feature that is a list or a map of categories, and their weights if it has any."""
    names = [name for name in sorted(rows) if name.removeprefix(prepared.BAG.format("")).isdigit()]
    return [(rows[name], rows.get(f"{name}_weights")) for name in names]


def embed_categories(embed: Callable[..., tf.Tensor], rows: TensorBatch) -> list[tf.Tensor]:
    """Apply an `EmbedTokens` layer to the single categories together, and then to each bag."""
    single = [embed(rows[prepared.CODES])] if prepared.CODES in rows else []
    return single + [embed(tokens, weights) for tokens, weights in token_bags(rows)]


def design_weights(rows: TensorBatch, arm_shares: np.ndarray) -> tf.Tensor:
    """Return stabilised inverse propensity weights: `weight * share of the row's arm / propensity`.

    They have a mean of 1. Under them every unit has the same probability of each arm, whatever its stratum.
    """
    share = tf.gather(arm_shares, tf.cast(rows[prepared.ARM], tf.int32))
    return rows[prepared.WEIGHT] * share / rows[prepared.PROPENSITY]


def out_of_fold_weights(folds: Any, members: int) -> tf.Tensor:
    """Return weights by [member, row, 1] that select the member of an ensemble that leaves each row out.

    No member has trained on a row with `NO_FOLD`, so its weights take the mean of all members.
    """
    folds = tf.cast(folds, tf.int32)
    leaves_out = tf.one_hot(folds % members, members, axis=0)
    return tf.where(folds == prepared.NO_FOLD, 1 / members, leaves_out)[..., tf.newaxis]


def mix_members(by_member: Any, member_weights: tf.Tensor | None) -> tf.Tensor:
    """Return the mean of values by [member, row, ...], or their sum under `out_of_fold_weights`."""
    return tf.reduce_mean(by_member, 0) if member_weights is None else tf.reduce_sum(by_member * member_weights, 0)


def stratum_arms(rows: pa.RecordBatch, arms: int) -> np.ndarray:
    """Return whether each row's stratum has each arm, by [row, arm]."""
    if prepared.ARMS_OF_STRATUM not in rows.schema.names:
        return np.ones((len(rows), arms), bool)
    return np.asarray((rows[prepared.ARMS_OF_STRATUM].to_numpy()[:, np.newaxis] >> np.arange(arms)) & 1 > 0)


def _to_tensor(column: pa.Array) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        return tf.constant(column.flatten().to_numpy().reshape(-1, column.type.list_size))
    if pa.types.is_large_list(column.type):
        splits = column.offsets.to_numpy()
        return tf.RaggedTensor.from_row_splits(column.flatten().to_numpy(), splits - splits[0], validate=False)
    return tf.constant(column.to_numpy())
