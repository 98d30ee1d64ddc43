"""The Beam jobs that serve a stored recommender. Each function returns a builder for `Engine.run`."""

import dataclasses
import json
from collections.abc import Mapping

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.vocabulary import ID, DistinctKeys, Vocabulary, id_keys
from liftline.errors import UsageError
from liftline.ingest.preview import IdList
from liftline.ingest.table import Table
from liftline.recs.serving import export
from liftline.recs.serving.lists import ListRequest
from liftline.recs.serving.pairs import Role
from liftline.runtime.engine import PipelineBuilder
from liftline.transforms.combiners import Summarise, sum_collections
from liftline.transforms.io import ReadIds, ReadTable, WriteParquet
from liftline.transforms.parallel import LargeElement
from liftline.transforms.serving import ExportVectors, Join, ServeLists

USER_ROWS, ITEM_ROWS = "rows_of_users", "rows_of_items"


@dataclasses.dataclass(frozen=True)
class PairFiles:
    """The files of candidates, exclusions and history.

    Attributes:
        tables: Each table that was given, with the columns to read.
        work: A folder for their rows while they are regrouped.
        id_type: The type of the queries' ids, if one of the tables says whom to serve.
    """

    tables: Mapping[Role, tuple[Table, list[str]]]
    work: str
    id_type: pa.DataType | None


def write_lists(
    request: ListRequest,
    folder: str,
    queries: IdList | None = None,
    items: IdList | None = None,
    pair_files: PairFiles | None = None,
    of_items: bool = False,
) -> PipelineBuilder:
    """Return a pipeline that writes lists to Parquet files, and gives a dictionary of counts.

    The counts are those of `ListBatch`. With `items` they include the `unknown_items`, and with `queries` too the
    `USER_ROWS` and `ITEM_ROWS` that those two have.

    Args:
        request: Which lists to make.
        folder: Where to write them.
        queries: Whom to serve, if that is not left to `ServeLists`.
        items: The items that may be listed, if not all.
        pair_files: Each query's own candidates, exclusions and history.
        of_items: Whether the queries are items whose similar items are wanted, and not users.
    """

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        counts, query_ids, item_ids, join = [], pipeline, None, None
        if queries:
            query_batches = pipeline | "Read users" >> ReadIds(queries)
            query_ids = _distinct_ids(query_batches, queries, "users")
        if items:
            item_batches = pipeline | "Read items" >> ReadIds(items)
            item_ids = _distinct_ids(item_batches, items, "items")
            counts.append(item_ids | beam.Map(_count_unknown_items, request.model))
        if queries and items:
            counts.append(query_batches | "Rows of users" >> beam.Map(lambda batch: {USER_ROWS: len(batch)}))
            counts.append(item_batches | "Rows of items" >> beam.Map(lambda batch: {ITEM_ROWS: len(batch)}))
        if pair_files:
            files = pair_files.tables
            tables = {role: pipeline | f"Read {role.option}" >> ReadTable(*files[role]) for role in files}
            join = Join(tables, pair_files.work, sum(table.bytes for table, _ in files.values()), pair_files.id_type)

        label = "Similar" if of_items else "Recommend"
        lists, list_counts = query_ids | label >> ServeLists(request, item_ids, join, of_items)
        _ = lists | "Rows" >> beam.Map(lambda batch: batch.rows) | WriteParquet(folder)
        return sum_collections(list_counts, *counts) if counts else list_counts

    return build


def write_vectors(model: str, dimensions: int, k: int, folder: str, work: str) -> PipelineBuilder:
    """Return a pipeline that writes the outputs of `recs export` in `folder`, and gives a dictionary of counts."""

    def write_fallback(vector: list[float]) -> dict[str, int]:
        storage.replace(storage.join(folder, export.FALLBACK_VECTOR), json.dumps(vector).encode())
        return {"dimensions": len(vector)}

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        items, users, fallback = pipeline | ExportVectors(model, dimensions, k, work)
        _ = items | "Write items" >> WriteParquet(storage.join(folder, export.ITEM_VECTORS))
        _ = users | "Rows" >> beam.Keys() | "Write users" >> WriteParquet(storage.join(folder, export.USER_VECTORS))
        item_counts = items | "Count items" >> beam.Map(lambda rows: {export.ITEM_VECTORS: len(rows)})
        return sum_collections(users | "Counts" >> beam.Values(), item_counts, fallback | beam.Map(write_fallback))

    return build


def _distinct_ids(batches: beam.PCollection, id_list: IdList, label: str) -> beam.PCollection:
    """Return a collection of one array: the distinct ids, in the order of their keys."""
    return (
        batches
        | f"Distinct {label}" >> Summarise(DistinctKeys.from_ids, id_list.column, id_list.id_type)
        | f"In order {label}" >> beam.Map(_to_id_array, id_list).with_output_types(LargeElement())
    )


def _to_id_array(distinct: DistinctKeys | None, id_list: IdList) -> pa.Array:
    if distinct is None or not len(rows := distinct.rows()):
        raise UsageError(f"There are no ids in {id_list.table.files[0].name}.")
    return rows[ID].combine_chunks()


def _count_unknown_items(item_ids: pa.Array, model: str) -> dict[str, int]:
    known = Vocabulary.read(storage.join(model, click_files.ITEMS))
    return {"unknown_items": int((known.indices(id_keys(item_ids)) < 0).sum())}
