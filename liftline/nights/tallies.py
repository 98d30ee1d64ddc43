"""What the gates need to know of a finished job, beyond its record."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from liftline import disclosure, storage
from liftline.gates import FEWEST_ROWS
from liftline.job import Job
from liftline.nights import counts, fingerprints
from liftline.nights.ledger import Ids
from liftline.pipelines.engine import Unfinished
from liftline.stats.drift import Profile
from liftline.transforms.columns import values
from liftline.transforms.recs.fits import Fits
from liftline.transforms.sample import Sample
from liftline.transforms.tables.id_list import IdList
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.watch import SAMPLED_ROWS
from liftline.uplift.campaign import campaign_of


def written(job: Job, folders: dict[str, str]) -> dict[str, str]:
    """The types of the results' columns, once each folder is found to hold every row of its count in the record."""
    schema = {}
    for folder, count in folders.items():
        footers = [_footer(job.path(f"{folder}/{name}")) for name in storage.sizes(job.path(folder)) if "/" not in name]
        found, wanted = sum(each.num_rows for each in footers), job.record.rows[count]
        if found != wanted:
            raise Unfinished(
                f"The job has written {found:,} of {wanted:,} rows to {folder}/. Let it finish, or run it again."
            )
        for field in footers[0].schema.to_arrow_schema() if footers else ():
            schema[f"the column {field.name!r} of {folder}/"] = str(field.type)
    return schema


def content(table: Table, profile: Profile) -> str:
    """The sizes tell a large table in which few rows changed from a copy."""
    sketches = {name: dataclasses.replace(each, unseen=0) for name, each in profile.features.items()}
    return fingerprints.of([file.size for file in table.files], sketches)


def ids_of_scores(job: Job, options: Any) -> Ids | None:
    """Rows are sampled by their ids, so that repeats are drawn together."""
    if not (name := read_card(options.run).id if options.id is None else options.id):
        return None
    sample, rows, blank = None, 0, 0
    for batch in Table.at(job.path("scores")).batches([name]):
        keys = values.keys(batch, name).drop_null().to_numpy()
        drawn = Sample.of({name: keys}, keys, SAMPLED_ROWS)
        sample = sample + drawn if sample else drawn
        rows, blank = rows + len(batch), blank + len(batch) - len(keys)
    keys = sample.rows()[name].to_numpy() if sample else np.empty(0)
    distinct = len(np.unique(keys)) / max(len(keys), 1) * (1 - blank / rows)
    sampled = min(rows, SAMPLED_ROWS)
    return Ids(sampled, round(sampled * (1 - distinct)))


def suppressed(job: Job, options: Any) -> dict[str, int]:
    return {} if options.suppress is None else {counts.SUPPRESSED: job.record.rows["suppressed"]}


def amounts(table: Table, options: Any) -> dict[str, float]:
    """The median size in each column of money, from the first rows of the files. That is enough to tell its unit."""
    names = campaign_of(options, read_card(options.run), options.run).columns
    batches = Preview.of(table.expecting(numbers=names), names).batches if names else []
    sizes = {name: np.abs(np.concatenate([values.numbers(batch, name) for batch in batches])) for name in names}
    known = {name: each[each > 0] for name, each in sizes.items()}
    return {name: disclosure.rounded(np.median(each), 2) for name, each in known.items() if len(each) >= FEWEST_ROWS}


def catalogue(job: Job, options: Any) -> dict[str, int]:
    """Only items that the model knows can be listed."""
    found, fits = {}, Fits(options.run)
    if options.items is not None:
        known = fits.items
        table = job.exchange.adopt(Table.at(options.items), "items", [fits.card.item])
        ids = IdList.of(table, [fits.card.item, "item"], lambda _: True)
        keys = (values.keys(batch, ids.column).drop_null() for batch in ids.table.batches([ids.column]))
        numbers = np.unique(np.concatenate([np.empty(0, int), *map(known.numbers, keys)]))
        found[counts.CATALOGUE] = int((numbers >= 0).sum())
    if options.margins is not None:
        found[counts.MARGINS] = fits.card.items - job.record.rows["items_without_margin"]
    return found


def _footer(path: str) -> pq.FileMetaData:
    with storage.open_input(path) as file:
        return pq.read_metadata(file)
