"""`recs recommend`: write top-K lists from a run's published model.

`--users` and `--items` are two separate sets, and every user may get any of the items. People often pass a table of
each user's own candidates for them, and not for `--candidates`. Those would be pooled in silence, so the command looks
for that and stops.
"""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import progress, storage
from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.serialization import to_npz
from liftline.artifacts.vocabulary import Vocabulary
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.formats.names import ColumnMatcher, normalize_column_name
from liftline.ingest.preview import IdList
from liftline.ingest.table import Table
from liftline.pipelines import serving
from liftline.recs.commands.list_inputs import (
    describe_shortfalls,
    open_id_list,
    open_pair_files,
    parse_caps,
    refuse_respelled_ids,
)
from liftline.recs.ids import read_item_values
from liftline.recs.recommender import ModelFolder
from liftline.recs.serving.lists import ListRequest
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.ranker import MAX_MARGIN
from liftline.recs.serving.settings import RecommendSettings
from liftline.report.formatting import describe_counts
from liftline.runtime.engine import Engine
from liftline.runtime.job import Job, start_job
from liftline.runtime.result import Result

OUTPUTS = ("lists",)

USER_COLUMN = re.compile(r"(user|customer|cust|member|visitor|shopper|client|subscriber|household)_?(id|key|no)?|uid")
MAX_SEARCHED_COLUMNS, MAX_SEARCHED_ROWS = 30, 1000  # of --items, for a column of users
POOLING_ADVICE = (
    "Every user may get any item of --items, so users would get each other's candidates. To keep each user to her own, "
    "give the table of users and items as --candidates. If they are meant to be shared, give --items each item once "
    "and no column of users."
)


def recommend(options: RecommendSettings) -> Result:
    """Write each user's top-K list from a run's published model."""
    with start_job("recs recommend", options.out, options, OUTPUTS) as job:
        recommend_stages(job, options)
    return Result(options.out)


def recommend_stages(job: Job, options: RecommendSettings) -> None:
    """Run the stages of `recs recommend` in a job that is already open, such as a night's."""
    model = PublishedModel(job.open_model(options.run))
    check_options(options, model.card)
    caps = parse_caps(options.cap, model)

    users = open_id_list(job, options.users, "users", [model.card.user, "user"], model.users)
    if items := open_id_list(job, options.items, "items", [model.card.item, "item"], model.items):
        _refuse_user_column(items, users, model)
    pair_files = open_pair_files(job, model.card, has_queries=users is not None)
    margins = None
    if options.margins is not None:
        table = job.tables.open(options.margins, "margins", columns=["item", "margin"])
        margins = job.scratch("margins.npz")
        job.record.rows["items_without_margin"] = _store_margins(table, model, margins)

    request = ListRequest(
        model.folder, options.k, options.include_seen, margins, options.any_item, caps, options.explain
    )
    job.record.rows |= _write_lists(job.engine, request, job.path("lists"), users, items, pair_files)
    job.record.verdict = _verdict(job.record.rows, model.card, options)


def check_options(options: RecommendSettings, card: RecsModelCard) -> None:
    """Stop if an option does not suit the model."""
    parse_caps(options.cap)
    if options.any_item and not card.incremental:
        raise UsageError("Lists with --any-item need a run of `liftline recs incremental` on logged candidates.")


def _store_margins(table: Table, model: ModelFolder, path: str) -> int:
    """Write each item's margin to `path` for the workers, with NaN where there is none. Return how many have none."""
    refuse_respelled_ids(table, table.column(model.card.item, "item"), model.items)
    margins = read_item_values(
        table, model.card.item, "margin", model.items, lambda margin: abs(margin) < MAX_MARGIN, "blank or infinite"
    )
    if (missing := np.isnan(margins)).all():
        raise UsageError(f"--margins has none of the model's items, whose ids are like {model.items.ids[0].as_py()!r}.")
    storage.write(path, to_npz(margin=margins))
    return int(missing.sum())


def _write_lists(
    engine: Engine,
    request: ListRequest,
    folder: str,
    users: IdList | None,
    items: IdList | None,
    pair_files: serving.PairFiles | None,
) -> dict[str, int]:
    """Write the lists to `folder`, and return their counts."""
    with progress.stage("recommend"):
        counts: dict[str, int] = engine.run(serving.write_lists(request, folder, users, items, pair_files))
    if users and items:
        user_rows, item_rows = counts.pop(serving.USER_ROWS), counts.pop(serving.ITEM_ROWS)
        if len(users.table.header(users.column)) == 1:  # a wider table may be a log, whose users repeat anyway
            _refuse_aligned_tables(user_rows, item_rows, counts["users_served"])
    return counts


def _verdict(counts: Mapping[str, int], card: RecsModelCard, options: RecommendSettings) -> str:
    """Return what was served, what fell short, and how it was ranked if not by relevance."""
    notes = {
        "history_users": "New users, who were placed by their history",
        "fallback_users": "Unknown users, who got the fallback list",
    }
    sentences = [f"Users served: {counts['users_served']:,}.", *describe_counts(notes, counts)]
    sentences += describe_shortfalls(counts, options.k)
    if card.incremental:
        sentences.append(f"The lists are ranked by uplift{'' if options.margins is None else ' times margin'}.")
    elif options.margins is not None:
        sentences.append("The lists are ranked by the chance of a click times margin.")
    if missing := counts.get("items_without_margin"):
        sentences.append(f"Items without a margin, which were left out: {missing:,}.")
    if card.candidates and (options.any_item or options.candidates is not None or not options.include_seen):
        sentences.append("The run's report judged other lists: of logged candidates, bought ones included.")
    return " ".join(sentences)


def _refuse_user_column(items: IdList, users: IdList | None, model: ModelFolder) -> None:
    """Stop if the table of items has a column of users."""
    user_names = {normalize_column_name(model.card.user), normalize_column_name(users.column) if users else "user"}
    header = items.table.header(items.column)
    others = [name for name in header if normalize_column_name(name) != normalize_column_name(items.column)]
    suspects = [name for name in others if normalize_column_name(name) in user_names]
    if others and not suspects:
        unambiguous = [name for name in others[:MAX_SEARCHED_COLUMNS] if len(ColumnMatcher(header).matches(name)) == 1]
        suspects = _columns_like_users(items, unambiguous, model.users)
    if suspects:
        raise UsageError(
            f"--items has a column of users, {suspects[0]!r}, so it seems to pair them with items. {POOLING_ADVICE}"
        )


def _columns_like_users(items: IdList, columns: list[str], users: Vocabulary) -> list[str]:
    """Return those of the columns whose name or first values suggest users, if items repeat beside them."""
    first_file = dataclasses.replace(items.table, files=items.table.files[:1])
    batch = next(first_file.batches([items.column, *columns]), None)
    # A catalogue lists each item once, whoever its seller or client is.
    if not batch or len(batch[items.column].unique()) == len(batch):
        return []
    return [
        name
        for name in columns
        if USER_COLUMN.fullmatch(normalize_column_name(name)) or holds_users(batch[name][:MAX_SEARCHED_ROWS], users)
    ]


def holds_users(column: pa.Array, users: Vocabulary) -> bool:
    """Return whether most values are known users. Whole numbers prove nothing: a store's number may equal a user's."""
    if not values.is_convertible(column, values.to_keys):
        return False
    labels = values.to_text(column).unique()
    is_user = pc.and_not(users.indices(values.to_keys(labels)) >= 0, pc.ascii_is_decimal(labels))
    return bool(is_user.true_count > len(labels) / 2)


def _refuse_aligned_tables(user_rows: int, item_rows: int, distinct_users: int) -> None:
    """Stop if the two tables look like the two columns of one: equally long, with several rows for each user."""
    if 1 < distinct_users <= user_rows / 2 and user_rows == item_rows:
        raise UsageError(
            f"--users and --items have {user_rows:,} rows each, and users repeat, so the rows seem to be pairs. "
            f"{POOLING_ADVICE}"
        )
