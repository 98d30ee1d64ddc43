"""A user's files as one table.

A command finds a table, looks at its first rows, declares the types of the columns that it needs, and reads it:

    table = Table.from_path("trial/*.csv", options)
    age = Preview.from_table(table, ["age"]).feature("age")
    table = table.with_types([age], numbers=["spend"])
    batches = job | ReadTable(table, ["id", "age", "spend"])

A table is immutable and holds no rows. If a command passes over it more than once, `pipelines.ingest` first gives it
a typed copy, from which it is then read in just the same way.
"""

import dataclasses
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from liftline import storage
from liftline.config.read_options import ReadOptions
from liftline.errors import UsageError, quote_names
from liftline.ingest import inference, values
from liftline.ingest.features import ColumnFormat, Feature, Kind
from liftline.ingest.formats import data_bytes, find_files
from liftline.ingest.formats.base import FileSpan
from liftline.ingest.formats.names import normalize_column_name, partition_values, varying_partition_columns
from liftline.ingest.inference import FirstRows
from liftline.ingest.rejects import RejectLog
from liftline.ingest.schema import DeclaredColumn
from liftline.ingest.splits import FileSplit, ReadPlan
from liftline.ingest.typed_copy import TypedCopy

PREVIEW_FILES = 8
PREVIEW_ROWS = 50_000


@dataclasses.dataclass(frozen=True)
class Table:
    """Files that hold the rows of one table, and the plan by which they are read."""

    files: tuple[storage.File, ...]
    plan: ReadPlan = dataclasses.field(default_factory=ReadPlan, hash=False)
    typed_copy: TypedCopy | None = dataclasses.field(default=None, compare=False)
    # What was inferred of these files under this plan. `dataclasses.replace` leaves it behind.
    _formats: dict[str, ColumnFormat] = dataclasses.field(default_factory=dict, init=False, compare=False, repr=False)
    _synonyms: dict[str, Mapping[str, str]] = dataclasses.field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @classmethod
    def from_path(cls, data: str, options: ReadOptions | None = None) -> "Table":
        """Return the table in a file, folder or glob, or a Delta or Iceberg table."""
        return cls(tuple(find_files(data)), ReadPlan(options or ReadOptions()))

    def with_plan(self, **changes: Any) -> "Table":
        """Return the table with other values for some fields of its `ReadPlan`, and without any typed copy."""
        return Table(self.files, dataclasses.replace(self.plan, **changes))

    def with_options(self, options: ReadOptions, named: Iterable[str], rejects_folder: str) -> "Table":
        """Return the table as a command reads it.

        Args:
            options: What the user said of the files.
            named: The columns that the command's options name.
            rejects_folder: Where workers note malformed rows, if the options allow any.
        """
        rejects = RejectLog(rejects_folder) if options.max_rejects else None
        return self.with_plan(options=options, named=self.plan.naming(named).named, rejects=rejects)

    def without_rejects(self) -> "Table":
        """Return the table for a use in which any malformed row stops the run, whatever the options allow."""
        return self.with_plan(rejects=None, needs_every_row=True)

    def with_types(
        self,
        features: Iterable[Feature] = (),
        numbers: Iterable[str | None] = (),
        *,
        times: Iterable[Feature | None] = (),
        lenient: Iterable[Feature | None] = (),
        labels: Mapping[str | None, Sequence[str]] | None = None,
        fix: str = "",
    ) -> "Table":
        """Return the table with more columns declared, which then arrive as numbers or as timestamps.

        A row in which such a column holds anything else is malformed. A column's first declaration holds, and None in
        place of a column is skipped.

        Args:
            features: A model's features. Only numbers and times are converted.
            numbers: Other columns of numbers.
            times: A log's columns of times, from `Preview.time`.
            lenient: Columns of times in which a bad value is only a blank.
            labels: Columns of labels, in which true, 1 and yes are given one spelling: that of the labels given here.
            fix: Continues the advice for a bad value among the `numbers`, as in ", or name the labels".
        """
        features = list(features)
        columns = [
            *(
                DeclaredColumn(feature, values.EXPECTED_OF_FEATURES[feature.kind], values.AS_CATEGORY)
                for feature in features
                if feature.kind in (Kind.NUMBER, Kind.TIME)
            ),
            *(DeclaredColumn(Feature(name, Kind.NUMBER), "numbers", fix) for name in numbers if name),
            *(DeclaredColumn(time, values.EXPECTED_OF_TIMES[time.kind]) for time in times if time),
            *(DeclaredColumn(time, values.EXPECTED_OF_TIMES[time.kind], lenient=True) for time in lenient if time),
        ]
        declared = dict(self.plan.schema.declared)
        for column in columns:
            declared.setdefault(column.feature.name, column)
        new_labels = {name: label for name, label in (labels or {}).items() if name}
        schema = dataclasses.replace(
            self.plan.schema, declared=declared, labels={**new_labels, **self.plan.schema.labels}
        )
        named = self.plan.naming([*(feature.name for feature in features), *declared]).named
        return self._inheriting(self.with_plan(named=named, schema=schema))

    def with_copy(self, copy: TypedCopy) -> "Table":
        """Return the table that reads this copy of its files."""
        return self._inheriting(Table(self.files, self.plan, copy))

    @property
    def bytes(self) -> int:
        """The size of the files."""
        return sum(map(data_bytes, self.files))

    @property
    def is_typed(self) -> bool:
        """Whether every file declares its columns' types, so that a copy would save no parsing."""
        return all(split.format.TYPED for split in self._splits(self.plan))

    @property
    def no_rows(self) -> UsageError:
        """The error to raise if the table is empty."""
        return UsageError(f"There are no rows in {quote_names(file.name for file in self.files)}.")

    def header(self, *named: str) -> list[str]:
        """Return the columns' names in the first file that has any. Those `named` help to find them below a title."""
        for split in self._splits(self.plan.naming(named)):
            if names := split.header().names:
                own = set(map(normalize_column_name, names))
                in_paths = varying_partition_columns(self.files)
                return [*names, *(name for name in in_paths if normalize_column_name(name) not in own)]
        raise self.no_rows

    def column(self, *names: str) -> str:
        """Return the first of `names` that the table has, or else the first, so that reading says what is wrong."""
        header = set(map(normalize_column_name, [*self.header(*names), *partition_values(self.files[0])]))
        return next((name for name in names if normalize_column_name(name) in header), names[0])

    def expand(self, patterns: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
        """Return the columns that names and wildcards such as `f*` stand for. Wildcards skip `reserved` columns."""
        patterns, skipped = list(patterns), set(map(normalize_column_name, reserved))
        header = self.header(*(pattern for pattern in patterns if not storage.is_pattern(pattern)))
        normalized = {name: normalize_column_name(name) for name in header}
        columns: dict[str, str] = {}
        for pattern in patterns:
            matches = [pattern]
            if storage.is_pattern(pattern) and (shape := normalize_column_name(pattern)) not in normalized.values():
                matches = [
                    name for name, key in normalized.items() if key not in skipped and fnmatch.fnmatchcase(key, shape)
                ]
                if not matches:
                    raise UsageError(f"No column matches {pattern!r}. The columns are {quote_names(header)}.")
            columns |= {name if name in normalized else normalize_column_name(name): name for name in matches}
        return list(columns.values())

    def resolve_plan(self, columns: Sequence[str]) -> ReadPlan:
        """Return the plan for reading the `columns`, with all that workers must agree on. It may read first rows."""
        schema = self.plan.schema
        declared = [name for name in columns if name in schema.declared]
        lacks_formats = not self._formats.keys() >= set(declared) and not self.is_typed
        if lacks_formats or not self._synonyms.keys() >= schema.labels.keys() & set(columns):
            self.first_rows([name for name in columns if name in schema.declared or name in schema.labels], columns)
        return self._inferred_plan(declared, columns)

    def splits(self, columns: Sequence[str], optional: Sequence[str] = ()) -> list[FileSplit]:
        """Return a split for each whole file. It reads the typed copy, if there is one that has all these columns."""
        parts = self.typed_copy.parts if self.typed_copy and self.typed_copy.covers(columns, optional) else {}
        splits = self._splits(self.resolve_plan(columns))
        return [dataclasses.replace(split, copy=parts.get(split.file)) for split in splits]

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield all rows, read in this process: for small tables."""
        for split in self.splits(columns):
            yield from split.batches(columns)

    def first_batches(self, columns: Sequence[str], optional: Sequence[str] = ()) -> list[pa.RecordBatch]:
        """Return the first batch of the first file and of the last, as they are stored."""
        splits = self._splits(_for_first_look(self.plan.naming(columns)))
        batches = (_first_batch(split, columns, optional) for split in [*splits[:1], *splits[1:][-1:]])
        return [batch for batch in batches if batch is not None]

    def first_rows(self, columns: Sequence[str], named: Sequence[str] = ()) -> list[FirstRows]:
        """Return the start of a few files, spread evenly, and of one file of each format, and infer their formats.

        Args:
            columns: Those to read.
            named: Others that help to find the header.
        """
        splits = self._splits(_for_first_look(self.plan.naming([*columns, *named])))
        by_format = {split.format: split.file_number for split in splits}
        chosen = dict.fromkeys([*range(0, len(splits), -(-len(splits) // PREVIEW_FILES)), *by_format.values()])
        starts: list[FirstRows] = []
        for number in dict.fromkeys([*chosen, *range(len(splits))]):
            if starts and number not in chosen:
                break
            if (batch := _first_batch(splits[number], columns)) is not None:
                starts.append(FirstRows(splits[number], batch[:PREVIEW_ROWS]))
        if new := [name for name in columns if name not in self._formats]:
            for name in new if len(starts) > 1 else ():
                inference.refuse_mixed_uuid_forms(name, starts)
            self._formats.update(inference.infer_formats(new, starts, splits, self.plan.options))
        for name, preferred in self.plan.schema.labels.items():
            if name in columns and name not in self._synonyms:
                self._synonyms[name] = inference.infer_synonyms([batch[name] for _, batch in starts], preferred)
        plan = _for_first_look(self._inferred_plan(columns, [*columns, *named]))
        return [FirstRows(dataclasses.replace(split, plan=plan), batch) for split, batch in starts]

    def _inferred_plan(self, formatted: Sequence[str], named: Sequence[str]) -> ReadPlan:
        default = inference.default_format(self.plan.options)
        formats = {name: self._formats.get(name, default) for name in formatted}
        schema = dataclasses.replace(self.plan.schema, formats=formats, synonyms=dict(self._synonyms))
        return dataclasses.replace(self.plan.naming(named), schema=schema)

    def _inheriting(self, table: "Table") -> "Table":
        """Return another table of the same files and options, with what was inferred of this one."""
        table._formats.update(self._formats)
        table._synonyms.update(self._synonyms)
        return table

    def _splits(self, plan: ReadPlan) -> list[FileSplit]:
        return [FileSplit(file, number, plan=plan) for number, file in enumerate(self.files)]


def _for_first_look(plan: ReadPlan) -> ReadPlan:
    """Return the plan without a record of rejects, which the full pass will make."""
    return dataclasses.replace(plan, rejects=plan.rejects and RejectLog())


def _first_batch(split: FileSplit, columns: Sequence[str], optional: Sequence[str] = ()) -> pa.RecordBatch | None:
    split = dataclasses.replace(split, span=FileSpan(is_preview=True))
    return next((batch for batch, _ in split.read_stored(columns, optional) if len(batch)), None)
