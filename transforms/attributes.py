"""The PTransform that encodes a table of attributes, with tf.Transform. This module loads TensorFlow."""

from collections.abc import Iterator

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.artifacts import attribute_files
from liftline.artifacts.parking import fetch, park
from liftline.recs.attribute_encoding import ROW, graph_inputs, to_content_features
from liftline.recs.attributes import AttributeRows, AttributeSource, DistinctAttributes
from liftline.transforms.combiners import Summarise
from liftline.transforms.preprocessing import analyze_and_transform


class PrepareAttributes(beam.PTransform):
    """Write the files of `liftline.artifacts.attribute_files`: from a table's record batches to its counts of rows.

    The table has a row for each id, and so is gathered on one worker, as a vocabulary is. The preprocessing is fitted
    to all its rows, since it sees no clicks.

    Args:
        source: The table.
        folder: Where to write.
        work: A folder that all workers can reach.
        temporary: One that TensorFlow can open on all workers. It is deleted afterwards.
    """

    def __init__(self, source: AttributeSource, folder: str, work: str, temporary: str) -> None:
        super().__init__()
        self._source, self._folder, self._work, self._temporary = source, folder, work, temporary

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        """Drop repeated rows, fit and apply the preprocessing, and write the result."""
        source = self._source
        parked = batches | Summarise(AttributeRows.from_batch, source) | beam.Map(_park_distinct, source, self._work)
        inputs = parked | beam.FlatMap(_graph_inputs, source)
        transformed, _ = analyze_and_transform(inputs, inputs, source.features, [ROW], self._temporary)
        arguments = beam.pvalue.AsSingleton(parked), source, self._folder, self._temporary
        return transformed | Summarise(_as_list) | "Park" >> beam.Map(park, self._work) | beam.Map(_write, *arguments)


def _park_distinct(rows: AttributeRows | None, source: AttributeSource, work: str) -> str:
    return park(DistinctAttributes.from_rows(rows, source), work)


def _graph_inputs(path: str, source: AttributeSource) -> Iterator[pa.RecordBatch]:
    return graph_inputs(fetch(path), source)


def _as_list(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    return [batch]


def _write(transformed: str, distinct: str, source: AttributeSource, folder: str, temporary: str) -> dict[str, int]:
    attributes: DistinctAttributes = fetch(distinct)
    features = to_content_features(fetch(transformed), source.features)
    attribute_files.write_attributes(folder, source.side, attributes.stored, features)
    storage.remove(temporary)
    return attributes.counts
