"""The columns of a trial's log that the user did not name, which may show how the arms were really assigned."""

import contextlib
import dataclasses
import enum
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.schemas.features import Kind, Spelling
from liftline.stats.bins import bin_of, rank_edges
from liftline.transforms.columns import values
from liftline.transforms.columns.places import FILE
from liftline.transforms.columns.quantities import CAST_ERRORS
from liftline.transforms.formats.names import loose
from liftline.transforms.tables.piece import Piece
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.rejects import Rejects
from liftline.transforms.tables.table import Table

MOST_COLUMNS = 30  # besides dates, partitions and groups, all of which are read
MOST_FRACTIONS, LONGEST_TEXT = 3, 100  # columns; bytes a value
GLANCE_ROWS, SPANS = 2000, 8
SAMPLED = "liftline.other"

# The values alone cannot tell a week's number from a count, or a region from a status that came after treatment.
_SUFFIX = r"(_?(id|no|nr|num|number|index|key|code|name|start))?$"
PERIOD_NAME = re.compile(
    r"^((signup|start|entry|enrol+ment|assign\w*|launch|rollout|test|trial|experiment|survey|calendar|event|iso)_)?"
    rf"(date|day|week|month|quarter|year|period|wave|phase|stage|round|cohort|batch|dt|ds|datum|tag|woche|monat){_SUFFIX}"
)
MOMENT_NAME = re.compile(r"time|date|(^|_)(ts|at|dt|epoch)(_|$)")
GROUP_NAME = re.compile(
    r"(^|_)(store|shop|outlet|branch|site|location|city|town|village|county|district|region|state|province|country|"
    r"market|geo|dma|area|zone|territory|zip|postcode|school|class|classroom|clinic|hospital|office|team|company|"
    r"household|cluster|block|stratum|strata|platform|device|os|locale|language|segment|tier|filiale)" + _SUFFIX
)
HASH_NAME = re.compile(r"bucket|hash|shard|slot$|(^|_)mod(_|\d|$)")


class Role(enum.IntEnum):
    """What a column seems to be, from the surest to have come before the treatment."""

    DATE = 0
    PARTITION = 1
    GROUP = 2  # a place or a segment, by its name
    FILE = 3  # the file that a row is in
    LABEL = 4  # any other text
    COUNT = 5  # whole numbers, or yes and no
    FRACTION = 6


@dataclasses.dataclass(frozen=True)
class Column:
    """A sampled column as numbered levels, with -1 for a blank."""

    name: str
    role: Role
    labels: pa.Array  # by level
    levels: np.ndarray
    periods: tuple[np.ndarray, ...] = ()  # of a date: its levels in a few spans of time, in days, and in hours

    @classmethod
    def of(cls, name: str, labels: pa.Array, role: Role | None = None) -> "Column":
        """From text, with "" for a blank."""
        encoded = pc.if_else(pc.equal(labels, ""), None, labels).dictionary_encode()
        levels = encoded.indices.fill_null(-1).to_numpy()
        guessed = _role(name, encoded.dictionary[:GLANCE_ROWS])
        if guessed is not Role.DATE:
            return cls(name, guessed if role is None else role, encoded.dictionary, levels)
        return cls(name, guessed, encoded.dictionary, levels, tuple(_periods(encoded.dictionary, levels)))

    @property
    def is_hash(self) -> bool:
        """Whether its name says that it holds buckets of a hash, by which units are often assigned."""
        return bool(HASH_NAME.search(_words(self.name)))


def worth_reading(table: Table, named: Sequence[str]) -> list[str]:
    """The table's other columns that the checks look at, going by its first rows."""
    taken = set(map(loose, named))
    others = [name for name in table.header(*named) if loose(name) not in taken and not name.startswith("liftline.")]
    if not others:
        return []
    roles: dict[str, Role] = {}
    terms = dataclasses.replace(table.settled(named), rejects=table.terms.rejects and Rejects())
    starts = (
        next(Piece(file, 0, terms=terms).batches(named, others), None) for file in {table.files[0], table.files[-1]}
    )
    for batch in filter(None, starts):
        for name, column in _plain_columns(batch[:GLANCE_ROWS], named):
            labels = _labels(column)
            if labels.nbytes <= LONGEST_TEXT * len(labels):
                role = Column.of(name, labels, Role.PARTITION if _is_partition(name, batch[FILE]) else None).role
                roles[name] = min(role, roles.get(name, role))
    ranked = sorted(roles, key=lambda name: (roles[name], others.index(name)))
    rest = [name for name in ranked if Role.GROUP < roles[name] < Role.FRACTION][:MOST_COLUMNS]
    fractions = [name for name in ranked if roles[name] is Role.FRACTION][:MOST_FRACTIONS]
    return [*(name for name in ranked if roles[name] <= Role.GROUP), *rest, *fractions]


def to_sample(batch: pa.RecordBatch, named: Collection[str]) -> dict[str, pa.Array]:
    """A batch's other columns, as they are: only the rows that stay in the sample are worth converting.

    Files may differ in a column's type, so each type has a column of its own.
    """
    files = {FILE: batch[FILE]} if FILE in batch.schema.names else {}
    return files | {f"{SAMPLED}\n{column.type}\n{name}": column for name, column in _plain_columns(batch, named)}


def from_sample(rows: pa.Table) -> list[Column]:
    """The columns that `to_sample` gave, and the file as one more."""
    labels: dict[str, pa.Array] = {}
    for stored in sorted(name for name in rows.schema.names if name.startswith(SAMPLED)):
        name, own = stored.split("\n", 2)[2], _labels(rows[stored].combine_chunks())
        labels[name] = pc.if_else(pc.equal(own, ""), labels.get(name, ""), own)
    if FILE not in rows.schema.names:
        return [Column.of(name, own) for name, own in labels.items()]
    files = rows[FILE].combine_chunks()
    # Scores that have no id name their row's file in a column of their own.
    roles = {name: Role.PARTITION for name in labels if _is_partition(name, files)} | {"file": Role.FILE}
    labels.setdefault("file", values.plain(files))
    return [Column.of(name, own, roles.get(name)) for name, own in labels.items()]


def _plain_columns(batch: pa.RecordBatch, named: Collection[str]) -> Iterator[tuple[str, pa.Array]]:
    for name in sorted(set(batch.schema.names).difference(named)):
        kind = batch[name].type.value_type if pa.types.is_dictionary(batch[name].type) else batch[name].type
        usable = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or values.is_text(kind) or kind == pa.uuid()
        if usable and not pa.types.is_null(kind) and not name.startswith("liftline."):
            yield name, batch[name] if kind == batch[name].type else batch[name].dictionary_decode()


def _labels(column: pa.Array) -> pa.Array:
    if column.type in (pa.binary(), pa.large_binary()):  # such bytes need not be text
        return pa.array([(each or b"").decode(errors="backslashreplace") for each in column.to_pylist()], pa.string())
    return values.to_label(column)


def _is_partition(name: str, files: pa.DictionaryArray) -> bool:
    return any(f"/{loose(name)}=" in f"/{loose(file)}" for file in files.dictionary.to_pylist())


def _words(name: str) -> str:
    """In lower case, with `_` between words, also those of `storeId`."""
    return re.sub(r"[\W_]+", "_", loose(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _role(name: str, distinct: pa.Array) -> Role:
    """From a column's name and its distinct labels."""
    name = _words(name)
    kind = Preview([pa.record_batch({"labels": distinct})], [False]).feature("labels").kind if len(distinct) else None
    if kind is Kind.TIME or PERIOD_NAME.match(name):
        return Role.DATE
    if GROUP_NAME.search(name):
        return Role.GROUP
    if kind is not Kind.NUMBER:
        return Role.LABEL if len(distinct) > 2 else Role.COUNT

    def all_match(pattern: str) -> bool:
        return bool(pc.match_substring_regex(distinct, pattern).false_count == 0)

    if all_match(r"^(19|20)\d\d(0[1-9]|1[012])[0-3]\d$") or (MOMENT_NAME.search(name) and all_match(r"^\d{9}|e\+")):
        return Role.DATE
    return Role.COUNT if all_match(r"^[^.,]*$") else Role.FRACTION


def _periods(labels: pa.Array, levels: np.ndarray) -> Iterator[np.ndarray]:
    """Nothing if the labels have no order in time, as "spring" and "wave B" have none."""
    if (days := _days(labels)) is None:
        return
    days = np.append(days, np.nan)[levels]
    known = np.isfinite(days)
    spans = bin_of(days, rank_edges(days[known], SPANS))
    for period in (spans, np.floor(days), np.floor(days * 24)):
        yield np.where(known, np.unique(period, return_inverse=True)[1], -1)


def _days(labels: pa.Array) -> np.ndarray | None:
    """Times in days, from any origin. Either order of day and month will do, since it only groups the rows."""
    with contextlib.suppress(*CAST_ERRORS):
        numbers = labels.cast(pa.float64()).to_numpy()
        thousands = np.log10(max(np.median(numbers), 1) / 1e8) // 3  # Unix times may be in seconds, ms, µs or ns
        return np.asarray(numbers if thousands < 0 else numbers / 86_400 / 1000**thousands)
    readable = pc.if_else(values.unreadable(labels, values.to_days), None, labels)
    for day_first in (True, False):
        with contextlib.suppress(*CAST_ERRORS):
            days = values.to_days(readable, Spelling(day_first=day_first)).to_numpy(zero_copy_only=False)
            return days if np.isfinite(days).any() else None
    return None
