"""The columns by which a user finds her rows in an output."""

import dataclasses
from collections.abc import Collection, Sequence

import pyarrow as pa

from liftline.errors import UsageError
from liftline.transforms.columns import values
from liftline.transforms.columns.places import FILE, ROW
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table

POSITION = {"file": FILE, "row": ROW}


@dataclasses.dataclass(frozen=True)
class Identity:
    id: str | None  # without one, rows go by file and number
    copied: dict[str, pa.DataType]  # the id and any other columns

    @classmethod
    def of(cls, table: Table, id_column: str | None, keep: Sequence[str], taken: Collection[str]) -> "Identity":
        """`taken` are the names of the output's own columns."""
        names = list(dict.fromkeys([id_column, *keep] if id_column else keep))
        for name in names:
            if name in taken or (not id_column and name in POSITION):
                raise UsageError(f"The results have a column {name!r} of their own. Rename yours.")
        preview = Preview.of(table, names)
        return cls(id_column or None, {name: preview.stored_type(name) for name in names})

    @property
    def kept(self) -> dict[str, pa.DataType]:
        return {name: kind for name, kind in self.copied.items() if name != self.id}

    @property
    def names(self) -> list[str]:
        return [*([] if self.id else POSITION), *self.copied]

    def columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        position = {} if self.id else {name: batch[source] for name, source in POSITION.items()}
        return position | {name: values.unchanged(batch, name, kind) for name, kind in self.copied.items()}
