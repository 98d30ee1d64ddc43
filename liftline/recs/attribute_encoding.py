"""The batches in which a table of attributes goes into the preprocessing graph, and the features that come of them.

    DistinctAttributes -> graph_inputs -> (tf.Transform: preprocess) -> to_content_features

This module loads TensorFlow.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from liftline.artifacts import prepared
from liftline.ingest.features import Feature, Kind
from liftline.preprocessing import dense_width
from liftline.recs.attributes import AttributeSource, DistinctAttributes, to_words
from liftline.stats.ranking import content
from liftline.stats.ranking.content import ContentFeatures
from liftline.tensors import adapter_config, to_input_columns

ROW = pa.field("row", pa.large_list(pa.int64()))  # passes by the graph, since its batches come out in any order
BATCH_BYTES = 8 << 20


def graph_inputs(attributes: DistinctAttributes, source: AttributeSource) -> Iterator[pa.RecordBatch]:
    """Yield the rows as tf.Transform takes them: the source's features, and then the `ROW`."""
    typed, features, names = attributes.typed, source.features, [column.name for column in source.columns]
    size, schema = max(BATCH_BYTES * len(typed) // typed.nbytes, 1), adapter_config(features, [ROW]).arrow_schema
    for start in range(0, len(typed), size):
        columns = [pa.concat_arrays(column.chunks) for column in typed.slice(start, size).columns]
        columns += [to_words(columns[names.index(name)]) for name in source.texts]
        offsets = np.arange(len(columns[0]) + 1)
        rows = pa.LargeListArray.from_arrays(offsets, start + offsets[:-1])
        yield pa.record_batch([*to_input_columns(columns, features), rows], schema=schema)


def to_content_features(transformed: Sequence[pa.RecordBatch], features: Sequence[Feature]) -> ContentFeatures:
    """Return the features of all rows, from the graph's z-scores, missing flags and tokens."""
    rows = pa.Table.from_batches(transformed).sort_by(ROW.name)
    return ContentFeatures.from_attributes([*_encode_numbers(rows, features), *_encode_labels(rows, features)])


def _encode_numbers(rows: pa.Table, features: Sequence[Feature]) -> Iterator[csr_array]:
    """Yield the encoding of each number and vector. The length of a list of labels is passed over."""
    if numeric := [feature for feature in features if dense_width(feature)]:
        ends = np.cumsum([dense_width(feature) for feature in numeric])
        *z_scores, flags = np.split(_to_matrix(rows[prepared.DENSE]), ends, axis=1)
        for feature, columns, is_missing in zip(numeric, z_scores, flags.T > 0, strict=True):
            if feature.width > 1:
                yield content.encode_vector(columns)
            elif not feature.is_categorical:
                yield from (content.encode_number(column, is_missing) for column in columns.T)


def _encode_labels(rows: pa.Table, features: Sequence[Feature]) -> Iterator[csr_array]:
    """Yield the encoding of each category, list of labels and map."""
    if any(feature.kind is Kind.CATEGORY for feature in features):
        for tokens in _to_matrix(rows[prepared.CODES]).T:
            yield _encode_known_tokens(np.arange(len(rows)), tokens, None, len(rows))
    for number, feature in enumerate(features):
        if feature.is_list and feature.is_categorical:
            bags, weights = rows[prepared.BAG.format(number)], None
            if feature.kind is Kind.WEIGHTED_CATEGORIES:
                weights = pc.list_flatten(rows[prepared.BAG_WEIGHTS.format(number)]).to_numpy()
            owners = np.arange(len(rows)).repeat(pc.list_value_length(bags).fill_null(0).to_numpy())
            yield _encode_known_tokens(owners, pc.list_flatten(bags).to_numpy(), weights, len(rows))


def _encode_known_tokens(owners: np.ndarray, tokens: np.ndarray, weights: np.ndarray | None, n_rows: int) -> csr_array:
    """Encode tokens, less that of the labels that were too rare for the vocabulary, which have nothing in common."""
    known = tokens != prepared.UNSEEN_TOKEN
    return content.encode_tokens(owners[known], tokens[known], None if weights is None else weights[known], n_rows)


def _to_matrix(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.list_flatten(column).to_numpy().reshape(len(column), -1))
