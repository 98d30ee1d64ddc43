"""What `recs recommend` and `recs similar` share: their lists of ids, their tables of pairs, and their caps."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from liftline.artifacts.click_files import RecsModelCard
from liftline.artifacts.vocabulary import Vocabulary
from liftline.config.options import Data
from liftline.config.settings import MAX_INT32
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.preview import IdList, Preview
from liftline.ingest.table import Table
from liftline.pipelines.serving import PairFiles
from liftline.recs.non_clicks import advise_labels
from liftline.recs.serving import pairs
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.pairs import Role
from liftline.recs.serving.spellings import Spellings
from liftline.report.formatting import describe_counts
from liftline.runtime.job import Job


def open_id_list(job: Job, data: Data, option: str, names: list[str], known: Vocabulary) -> IdList | None:
    """Open a list of ids, if given. A lone column's first line is an id, not a header, if it has a digit or is known.

    Args:
        job: The command's job.
        data: The option's value.
        option: Its name.
        names: What the column of ids may be called, the likeliest first.
        known: The model's ids of that kind.
    """

    def is_id(text: str) -> bool:
        return any(map(str.isdigit, text)) or known.indices(values.to_keys(pa.array([text])))[0] >= 0

    if data is None:
        return None
    ids = IdList.from_table(job.tables.open(data, option, columns=names[:1]), names, is_id)
    refuse_respelled_ids(ids.table, ids.column, known)
    return ids


def refuse_respelled_ids(table: Table, column: str, known: Vocabulary) -> None:
    """Stop if a table's first rows have `known` ids that lost their leading zeros or their letter case."""
    spellings = Spellings(known)
    for batch in table.first_batches([column]):
        spellings.refuse_respelled(batch, column)


def open_pair_files(job: Job, card: RecsModelCard, has_queries: bool, of_items: bool = False) -> PairFiles | None:
    """Open those of the candidates, the exclusions and the history that the job's options give, if any.

    Args:
        job: The command's job.
        card: The model's card.
        has_queries: Whether a list says whom to serve. Otherwise one of these tables may.
        of_items: Whether the tables pair items with similar ones, and not users with items.
    """
    tables, names = {}, pairs.column_names(card, of_items)
    for role in (Role.CANDIDATES, Role.EXCLUDE, Role.HISTORY):
        if (data := getattr(job.settings, role.option, None)) is None:
            continue
        table = job.tables.open(data, role.option, columns=[own[0] for own in names])
        if role is Role.EXCLUDE:  # to set a malformed row aside would be to break a rule
            table = table.without_rejects()
        columns = [table.column(*own) for own in names]
        tables[role] = _with_click_columns(table, columns, card) if role is Role.HISTORY else (table, columns)
    id_type = None
    if not has_queries and (naming := pairs.role_that_names_queries(tables)):
        table, (query, *_) = tables[naming]
        id_type = Preview.from_table(table, [query]).stored_type(query)
    return PairFiles(tables, job.scratch("pairs"), id_type) if tables else None


def _with_click_columns(table: Table, columns: list[str], card: RecsModelCard) -> tuple[Table, list[str]]:
    """Return a history and its columns, with those of the log's that it has too, declared as they were there."""
    header = set(map(normalize_column_name, table.header(*columns)))
    others = [name for name in pairs.history_columns(card) if normalize_column_name(name) in header]
    if card.clicked and not card.clicked.labels and card.clicked.column in others:
        table = table.with_types(numbers=[card.clicked.column], fix=advise_labels(card.clicked))
    time = card.time if card.time and card.time.name in others else None
    return table.with_types(numbers=[card.weight if card.weight in others else None], times=[time]), columns + others


def parse_caps(entries: Sequence[str], model: PublishedModel | None = None) -> tuple[tuple[str, int], ...]:
    """Parse the value of --cap, whose entries are `COL=N`. Stop if any `model` cannot cap those columns."""
    caps: dict[str, tuple[str, int]] = {}
    for entry in entries:
        column, _, most = (part.strip() for part in entry.rpartition("="))
        if not (column and most.isdecimal() and int(most)):
            raise UsageError(f"--cap cannot take {entry!r}. Give a column and a whole number above 0, as in brand=2.")
        if normalize_column_name(column) in caps:
            raise UsageError(f"--cap names {column!r} twice. Give it one number.")
        caps[normalize_column_name(column)] = column, min(int(most), MAX_INT32)
    if model:
        model.caps(caps.values())
    return tuple(caps.values())


def describe_shortfalls(counts: Mapping[str, int], k: int, of_items: bool = False) -> list[str]:
    """Return sentences on the lists that fell short, and on the rows of the inputs that had no effect."""
    has_candidates = "candidates_rows" in counts
    notes = {
        "short_lists": f"Lists with fewer than {k:,} items",
        "empty_lists": f"Empty lists, for want of {'a candidate' if has_candidates else 'an item'} that may be listed",
        "capped_lists": "Lists cut short because any further item would break a cap",
        "unknown_items": "Items of --items that the model does not know, and left out",
    }
    return [*describe_counts(notes, counts), *pairs.describe_tables(counts, of_items)]
