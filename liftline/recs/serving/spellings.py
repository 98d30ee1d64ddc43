"""Refuse ids that are a model's own but for leading zeros or letter case, which spreadsheets and JSON change.

Such an id is unknown to the model. An exclusion that has one would have no effect, and a user who has one would get the
fallback list, with items that she has clicked.
"""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline.artifacts.vocabulary import Vocabulary, id_pieces
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.stats.common.hashing import run_starts

# Where ids mix upper and lower case, as in base 62, this share of the new ones may resemble known ones by chance.
MAX_CHANCE_SHARE = 0.05
ADVICE = (
    "Ids that differ in leading zeros or letter case are different ids, so it would be taken for an unknown one. "
    "Write the ids as the log does, as text."
)


class Spellings:
    """Finds respelled ids. It finds none if the `known` ids themselves differ only in their zeros or their case."""

    def __init__(self, known: Vocabulary) -> None:
        self._known = known

    def prepare(self) -> None:
        """Do now the work on all known ids that the first unknown one would cause."""
        _ = self._normalized

    def refuse_respelled(self, batch: pa.RecordBatch, name: str, unknown_rows: np.ndarray | None = None) -> None:
        """Stop if the column `name` has respelled ids. Give the rows of its unknown ids if they are at hand."""
        if unknown_rows is None:
            unknown_rows = first_unknown(values.keys(batch, name), self._known)
        ids = values.to_plain(values.stored(batch, name).take(unknown_rows))
        if found := self._find_respelled(ids):
            place, own = found
            row = values.locate_row(batch, int(unknown_rows[place]))
            raise UsageError(f"{name!r} is {ids[place].as_py()!r} in {row}, and the model has {own!r}. {ADVICE}")

    def refuse_respelled_ids(self, unknown_ids: pa.Array) -> None:
        """Stop if any of these ids, which are not from a table, is respelled."""
        if found := self._find_respelled(unknown_ids := values.to_plain(unknown_ids)):
            place, own = found
            raise UsageError(f"An id is {unknown_ids[place].as_py()!r}, and the model has {own!r}. {ADVICE}")

    def _find_respelled(self, unknown_ids: pa.Array) -> tuple[int, object] | None:
        """Return the place of the first of these ids that is respelled, and the model's own. It is None if none is."""
        if not len(unknown_ids) or self._normalized is None:
            return None
        distinct = unknown_ids.unique()
        normalized = _normalize(distinct)
        matches = self._normalized.indices(values.to_keys(normalized))
        is_respelled = matches >= 0
        if 0 < is_respelled.mean() <= MAX_CHANCE_SHARE and self._mixes_cases:
            is_respelled &= np.asarray(pc.ascii_is_decimal(normalized))
        if not is_respelled.any():
            return None
        first = int(is_respelled.argmax())
        return pc.index(unknown_ids, distinct[first]).as_py(), self._known.ids[matches[first]].as_py()

    @functools.cached_property
    def _normalized(self) -> Vocabulary | None:
        """The known ids without leading zeros and in lower case, or None if two of them are then equal."""
        if pa.types.is_integer(self._known.id_type):
            return self._known
        normalized = Vocabulary(pa.chunked_array(map(_normalize, id_pieces(self._known.ids))))
        if normalized.keys.equals(self._known.keys):
            return self._known
        return normalized if len(normalized.keys.unique()) == len(normalized) else None

    @functools.cached_property
    def _mixes_cases(self) -> bool:
        """Whether the known ids have letters of both cases."""
        text = pa.chunked_array(map(values.to_label, id_pieces(self._known.ids)))
        return not (text.equals(pc.utf8_lower(text)) or text.equals(pc.utf8_upper(text)))


def first_unknown(keys: pa.Array, known: Vocabulary) -> np.ndarray:
    """Return the rows whose key is not `known`, but for those that repeat the row before, as most of a user's do."""
    starts = run_starts(keys.fill_null(0).to_numpy())
    firsts = keys.take(starts)
    return np.asarray(starts[(known.indices(firsts) < 0) & np.asarray(firsts.is_valid())])


def _normalize(ids: pa.Array) -> pa.Array:
    text = pc.utf8_lower(values.to_label(ids))
    trimmed = pc.ascii_ltrim(text, "0")
    return pc.if_else(pc.ascii_is_decimal(text), pc.utf8_lpad(trimmed, 1, "0"), text)
