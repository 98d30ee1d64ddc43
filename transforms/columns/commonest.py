"""A column's commonest values, as far as a summary may show them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liftline import disclosure
from liftline.transforms.columns.texts import to_text

COMMONEST = 5


def commonest_values(column: pa.Array, units: np.ndarray) -> list[tuple[str, float]]:
    """The commonest values that enough distinct `units` hold, blanks aside, with their shares of the rows."""
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    codes = encoded.indices.to_numpy()
    counts, shown = np.bincount(codes), np.flatnonzero(disclosure.showable(codes, units))
    top = shown[np.argsort(-counts[shown], stable=True)[: COMMONEST + 1]]
    pairs = zip(to_text(encoded.dictionary.take(top)).to_pylist(), counts[top].tolist(), strict=True)
    return [(value, count / len(column)) for value, count in pairs if value][:COMMONEST]
