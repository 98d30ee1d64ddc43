"""Raw feature columns as tensors, through tfx-bsl. Training and scoring both come this way, so they cannot differ."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from liftline.ingest.features import Feature, Kind, model_inputs
from liftline.ingest.values import feature_values


def adapter_config(features: Sequence[Feature], passthrough: Sequence[pa.Field] = ()) -> TensorAdapterConfig:
    """Describe how batches of `input_columns` become tensors. The `passthrough` fields follow them, and do not."""
    fields, representations = [], {}
    for model_input in model_inputs(features):
        key, representation = model_input.key, schema_pb2.TensorRepresentation()
        if model_input.ragged:
            representation.ragged_tensor.feature_path.step.append(key)
        else:
            representation.dense_tensor.column_name = key
        fields.append(pa.field(key, pa.large_list(pa.large_binary() if model_input.text else pa.float32())))
        representations[key] = representation
    return TensorAdapterConfig(pa.schema([*fields, *passthrough]), representations)


def input_columns(batch: pa.RecordBatch, features: Sequence[Feature]) -> list[pa.Array]:
    """Return a list column for each of the `model_inputs`, since that is the only shape that tfx-bsl takes."""
    return to_input_columns([feature_values(batch, feature) for feature in features], features)


def to_input_columns(values: Sequence[pa.Array], features: Sequence[Feature]) -> list[pa.Array]:
    """Return the `input_columns`, given each feature's `feature_values`."""
    one_per_row = pa.array(np.arange(len(values[0]) + 1))
    columns = []
    for column, feature in zip(values, features, strict=True):
        offsets, flat = (column.offsets, column.values) if feature.is_list else (one_per_row, column)
        for part in flat.flatten() if feature.kind is Kind.WEIGHTED_CATEGORIES else [flat]:
            kind = pa.large_binary() if part.type == pa.string() else pa.float32()
            columns.append(pa.LargeListArray.from_arrays(offsets, part.cast(kind, safe=False)))
    return columns
