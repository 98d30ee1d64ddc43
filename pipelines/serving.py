"""The Beam jobs that serve a stored recommender. Each function returns a builder for `Engine.run`."""

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.vocabulary import ID, DistinctKeys, Vocabulary, id_keys
from liftline.errors import UsageError
from liftline.ingest.preview import IdList
from liftline.recs.serving.lists import ListRequest
from liftline.runtime.engine import PipelineBuilder
from liftline.transforms.combiners import Summarise, sum_collections
from liftline.transforms.io import ReadIds, WriteParquet
from liftline.transforms.parallel import LargeElement
from liftline.transforms.serving import Recommend

USER_ROWS, ITEM_ROWS = "rows_of_users", "rows_of_items"


def write_lists(
    request: ListRequest, folder: str, users: IdList | None = None, items: IdList | None = None
) -> PipelineBuilder:
    """Return a pipeline that writes lists to Parquet files, and gives a dictionary of counts.

    The counts are those of `ListBatch`. With `items` they include the `unknown_items`, and with both tables the
    `USER_ROWS` and `ITEM_ROWS` that those have.

    Args:
        request: Which lists to make.
        folder: Where to write them.
        users: Whom to serve, if not every user whom the model knows.
        items: The items that may be listed, if not all.
    """

    def build(pipeline: beam.Pipeline) -> beam.PCollection:
        counts, item_ids = [], None
        if users:
            user_batches = pipeline | "Read users" >> ReadIds(users)
            user_ids = _distinct_ids(user_batches, users, "users")
        else:
            user_ids = (
                pipeline | beam.Create([request.model]) | beam.Map(_known_user_ids).with_output_types(LargeElement())
            )
        if items:
            item_batches = pipeline | "Read items" >> ReadIds(items)
            item_ids = _distinct_ids(item_batches, items, "items")
            counts.append(item_ids | beam.Map(_count_unknown_items, request.model))
        if users and items:
            counts.append(user_batches | "Rows of users" >> beam.Map(lambda batch: {USER_ROWS: len(batch)}))
            counts.append(item_batches | "Rows of items" >> beam.Map(lambda batch: {ITEM_ROWS: len(batch)}))

        lists = user_ids | Recommend(**vars(request), items=item_ids)
        _ = lists | "Rows" >> beam.Map(lambda batch: batch.rows) | WriteParquet(folder)
        return sum_collections(lists | "Counts" >> beam.Map(lambda batch: batch.counts), *counts)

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


def _known_user_ids(model: str) -> pa.Array:
    return Vocabulary.read(storage.join(model, click_files.USERS)).ids


def _count_unknown_items(item_ids: pa.Array, model: str) -> dict[str, int]:
    known = Vocabulary.read(storage.join(model, click_files.ITEMS))
    return {"unknown_items": int((known.indices(id_keys(item_ids)) < 0).sum())}
