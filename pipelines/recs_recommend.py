"""The job behind `recs recommend`."""

import apache_beam as beam
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError
from liftline.pipelines.engine import Build
from liftline.schemas import click_files
from liftline.transforms.columns import values
from liftline.transforms.recs.ids import ID, Distinct, Vocabulary
from liftline.transforms.recs.recommend import Listed, Recommend, Wanted
from liftline.transforms.sums import Summarise, total
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.write import WriteParquet

ROWS = "rows_of_{}"  # among the counts, if both "users" and "items" are given


def listing(wanted: Wanted, folder: str, users: IdList | None = None, items: IdList | None = None) -> Build:
    """Write lists to `folder`, and count them."""

    def build(job: beam.Pipeline) -> beam.PCollection:
        known = storage.join(wanted.model, click_files.USERS)
        read = {label: ids.read(job, label) for label, ids in (("users", users), ("items", items)) if ids}
        served = _ids(read["users"], "users", users) if users else job | beam.Create([known]) | beam.Map(_stored_ids)
        catalogue = _ids(read["items"], "items", items) if items else None
        listed = served | Recommend(**vars(wanted), items=catalogue)
        _ = listed | "Rows" >> beam.Map(lambda each: each.rows) | WriteParquet(folder)
        counts = [listed | beam.Map(_counts)]
        if catalogue is not None:
            counts.append(catalogue | beam.Map(_unknown_items, storage.join(wanted.model, click_files.ITEMS)))
        if users and items:
            counts += [batches | f"Rows of {label}" >> beam.Map(_rows, label) for label, batches in read.items()]
        return total(*counts)

    return build


def _ids(batches: beam.PCollection, label: str, ids: IdList) -> beam.PCollection:
    return (
        batches
        | f"Distinct {label}" >> Summarise(Distinct.ids, ids.column, ids.kind)
        | f"In order {label}" >> beam.Map(_in_order, ids)
    )


def _in_order(found: Distinct | None, ids: IdList) -> pa.Array:
    if found is None or not len(found.held):
        raise UsageError(f"There are no ids in {ids.table.files[0].name}.")
    return found.rows()[ID].combine_chunks()


def _stored_ids(path: str) -> pa.Array:
    return Vocabulary.read(path).ids


def _rows(batch: pa.RecordBatch, label: str) -> dict[str, int]:
    return {ROWS.format(label): len(batch)}


def _counts(listed: Listed) -> dict[str, int]:
    return listed.counts


def _unknown_items(items: pa.Array, path: str) -> dict[str, int]:
    return {"unknown_items": int((Vocabulary.read(path).numbers(values.to_keys(items)) < 0).sum())}
