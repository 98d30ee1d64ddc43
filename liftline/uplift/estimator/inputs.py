"""From what a caller passes, in pandas, Polars, Arrow or NumPy, to the Arrow batches that the stages take.

Rows are matched by position, as in scikit-learn. Where pandas' indexes say that this would pair the wrong rows, it is
an error. The batches number their rows as a file would, so a row has the fold that `uplift run` would give it.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from liftline.artifacts.trial import Trial
from liftline.errors import UsageError, quote_names
from liftline.ingest import casts, frames, values
from liftline.ingest.features import Feature
from liftline.ingest.formats.names import ColumnMatcher, normalize_column_name, normalize_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import PREVIEW_ROWS
from liftline.uplift.batches import refuse_many_labels
from liftline.uplift.commands.trial_inputs import refuse_id

BATCH_BYTES = 8 << 20
GLANCE_ROWS = 100
MAX_SPARSE_COLUMNS = 2048
CONTROL_LABELS = {"0", "false", "no", "control"}
OUTCOME, TREATMENT = "y", "treatment"
# By the name of an optional argument of `fit`, its field of `Trial`.
DESIGN = {"sample_weight": "weight", "cluster": "cluster", "strata": "strata", "propensity": "propensity"}
METADATA = (TREATMENT, *DESIGN)  # what scikit-learn can route to `fit` and `score`
MISSING_TREATMENT = (
    "The treatment is missing. Pass it as `treatment`, or give y two columns: the outcome and then the treatment. "
    "scikit-learn hands `treatment` on to a scorer only after `sklearn.set_config(enable_metadata_routing=True)`, "
    "while two columns in y always work."
)


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    """The argument X.

    Attributes:
        table: Its columns. Those of an array are called x0, x1 and so on.
        index: Its index, if it is a pandas DataFrame.
        is_named: Whether the caller named all its columns with text.
        is_typed: Whether its text was meant as text. In a NumPy array of text, numbers are text too.
        is_by_position: Whether its columns were matched with a model's features by position.
    """

    table: pa.Table
    index: pd.Index | None
    is_named: bool
    is_typed: bool
    is_by_position: bool

    @classmethod
    def from_argument(cls, X: Any, needed: Sequence[str] | None = None) -> Self:
        """Convert X, or only the columns that a model has `needed`, under the model's names for them.

        Columns go by name. They go by position only where X or the model has no names to go by.
        """
        index, is_named, is_typed = None, True, True
        if isinstance(X, pd.DataFrame):
            index, is_named = X.index, all(isinstance(name, str) for name in X.columns)
            names, columns = [str(name) for name in X.columns], [column for _, column in X.items()]
        elif _is_table(X):
            table = _to_arrow(X, "X")
            names, columns = table.column_names, table.columns
        else:
            array = _to_matrix(X)
            is_named, is_typed = False, array.dtype.kind not in "US"
            names, columns = [f"x{number}" for number in range(array.shape[1])], list(array.T)

        if needed is None:
            _refuse_alike(names)
        matcher, by_name = ColumnMatcher(names), dict(zip(names, columns, strict=True))
        is_by_position = needed is not None and (
            (index is None and not is_named)
            or (
                (has_positional_names(needed) or (has_positional_names(names) and not is_named))
                and not any(map(matcher.matches, needed))
            )
        )
        if needed is not None and is_by_position:
            if len(names) != len(needed):
                raise UsageError(
                    f"X has {len(names)} columns, but the model takes {len(needed)}: {quote_names(needed)}."
                )
            by_name = dict(zip(needed, columns, strict=True))
        elif needed is not None:
            by_name = {name: by_name[matcher.resolve(name, "X")] for name in needed}
        table = pa.table({name: _to_column(column, f"The column {name!r} of X") for name, column in by_name.items()})
        return cls(table, index, is_named, is_typed, is_by_position)

    @classmethod
    def from_scores(cls, uplift: Any) -> Self:
        """Convert predictions, which may be one column as well as a table."""
        if _is_table(uplift) or np.ndim(uplift) == 2:
            return cls.from_argument(uplift)
        index = uplift.index if isinstance(uplift, pd.Series) else None
        return cls(pa.table({"uplift": _to_column(uplift, "uplift")}), index, True, True, False)

    def infer_features(self, categorical: Sequence[str | int]) -> list[Feature]:
        """Return each column as a feature. `categorical` has the names or the positions of those that hold labels."""
        names = self.table.column_names
        if not names or not len(self.table):
            raise UsageError(f"X has {len(self.table)} rows and {len(names)} columns. A fit needs some of both.")
        if reserved := [name for name in names if name.startswith("liftline.")]:
            raise UsageError(f"Liftline keeps names such as {quote_names(reserved)} for itself. Rename the columns.")
        labelled = {_categorical_name(entry, names) for entry in categorical}
        preview = Preview(to_batches(self.table[:PREVIEW_ROWS], whole=True), [self.is_typed])
        features = [preview.feature(name, name in labelled) for name in names]
        for feature in features:
            if feature.name not in labelled:
                refuse_id(preview, feature)
        return features


@dataclasses.dataclass(frozen=True)
class TrialColumns:
    """The arguments that have a value for each row: the outcome, the treatment, and any of the `DESIGN`.

    Attributes:
        columns: Their values, by the name of the argument.
        names: The names that the caller's own columns had, where they had any.
    """

    columns: dict[str, pa.Array]
    names: dict[str, str]

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], rows: int, index: pd.Index | None, of: str = "X") -> Self:
        """Convert the arguments that are not None. They must have the `rows` and the `index` of the argument `of`."""
        given = {name: argument for name, argument in arguments.items() if argument is not None}
        if OUTCOME not in given:
            raise UsageError("y is missing. Pass each row's outcome.")
        bundled = _unbundle(given.pop(OUTCOME))
        if twice := sorted(bundled.keys() & given.keys()):
            raise UsageError(f"y has several columns, so it holds {quote_names(twice)} already. Pass each only once.")
        given = bundled | given
        if TREATMENT not in given:
            raise UsageError(MISSING_TREATMENT)

        columns, names, indexed = {}, {}, of
        for name, argument in given.items():
            columns[name] = _to_column(argument, name)
            if len(columns[name]) != rows:
                raise UsageError(f"{name} has {len(columns[name]):,} rows, but {of} has {rows:,}. Give one for each.")
            if isinstance(argument, pd.Series | pd.DataFrame):
                if index is None:
                    index, indexed = argument.index, name
                elif not index.equals(argument.index):
                    raise UsageError(
                        f"The indexes of {name} and {indexed} differ, so their rows may not belong together. Align "
                        f"them with `.loc[{indexed}.index]` or, if they are in the same order, use `.to_numpy()`."
                    )
            if name != "strata" and (blank := columns[name].is_null(nan_is_null=True).true_count):
                raise UsageError(f"{name} is missing in {blank:,} of {rows:,} rows. Fill those in, or remove them.")
            if isinstance(own := getattr(argument, "name", None), str) and own.strip():
                names[name] = own
        return cls(columns, names)

    @property
    def has_design(self) -> bool:
        """Whether the rows' propensities are declared, by strata or as they were logged."""
        return bool(self.columns.keys() & {"strata", "propensity"})

    def declare(self, control: Any, table: pa.Table, **design: Any) -> tuple[Trial, pa.Table]:
        """Return the trial that these columns make, and a `table` with them added under names that it does not use.

        Args:
            control: The control arm's label, or None to infer it.
            table: The rows' features or scores.
            **design: Other fields of the `Trial`.
        """
        if sum(map(bool, ("strata" in self.columns, "propensity" in self.columns, design.get("observational")))) > 1:
            raise UsageError("Declare one design: `strata`, `propensity` or `observational=True`.")
        if design.get("estimand", "all") != "all" and self.has_design:
            raise UsageError("`estimand` is for `observational=True`. With `strata` or `propensity`, leave it out.")
        names = {}
        for argument, column in self.columns.items():
            name, taken = self.names.get(argument, argument), set(map(normalize_column_name, table.column_names))
            while normalize_column_name(name) in taken or name.startswith("liftline."):
                name = f"{argument}.{name}"
            names[argument], table = name, table.append_column(name, column)
        control, arms = self._labels(control)
        roles: dict[str, Any] = {field: names[argument] for argument, field in DESIGN.items() if argument in names}
        return Trial(names[TREATMENT], control, names[OUTCOME], arms=arms, **roles, **design), table

    def refuse_among(self, features: pa.Table) -> None:
        """Raise if the outcome or the treatment was left among the features."""
        for argument in (OUTCOME, TREATMENT):
            own = _to_labels(self.columns[argument], argument)
            for name in features.column_names if len(own.unique()) > 1 else ():
                if _has_labels(features[name][:GLANCE_ROWS], own[:GLANCE_ROWS]) and _has_labels(features[name], own):
                    raise UsageError(f"The column {name!r} of X is the same as {argument}. Leave it out of X.")

    def _labels(self, control: Any) -> tuple[str, tuple[str, ...]]:
        """Return the control's label and, if the labels are numbers, the treated arms in numerical order."""
        distinct = casts.to_plain(self.columns[TREATMENT].unique())
        refuse_many_labels(len(distinct), "--treatment", self.names.get(TREATMENT, TREATMENT))
        is_numeric = casts.is_number(distinct.type)
        labels = _to_labels(distinct.sort(), TREATMENT).to_pylist()
        if control is None:
            likely = [label for label in labels if normalize_name(label) in CONTROL_LABELS]
            if len(likely) != 1 or (is_numeric and pc.min(distinct).as_py() < 0):
                raise UsageError(
                    f"The arms are {quote_names(labels)}. Say which is the control with the parameter `control`."
                )
            (label,) = likely
        else:
            if pa.types.is_boolean(distinct.type) and control in (0, 1):
                control = bool(control)
            elif is_numeric and isinstance(control, bool | np.bool_):
                control = int(control)
            label = _to_labels(_to_column([control], "control"), "control")[0].as_py()
        return label, tuple(arm for arm in labels if arm != label) if is_numeric else ()


def to_batches(table: pa.Table, whole: bool = False) -> list[pa.RecordBatch]:
    """Return a table as `ReadTable` would give it from one file: in one batch if `whole`, and always in some."""
    rows = len(table)
    positions = {
        values.FILE: pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), ["the input"]),
        values.FILE_NUMBER: pa.array(np.zeros(rows, np.int32)),
        values.ROW: pa.array(np.arange(rows)),
    }
    columns = {name: column.combine_chunks() for name, column in zip(table.column_names, table.columns, strict=True)}
    batch = pa.record_batch(columns | positions)
    size = max(rows if whole else BATCH_BYTES * rows // max(batch.nbytes, 1), 1)
    return [batch[start : start + size] for start in range(0, max(rows, 1), size)]


def has_positional_names(names: Sequence[str]) -> bool:
    """Return whether these are the names that the columns of an array get, or those of a DataFrame made of one."""
    return any(list(names) == [f"{prefix}{number}" for number in range(len(names))] for prefix in ("x", ""))


def _refuse_alike(names: Sequence[str]) -> None:
    counts = collections.Counter(map(normalize_column_name, names))
    if alike := [name for name in names if counts[normalize_column_name(name)] > 1]:
        raise UsageError(f"X has columns with the same name, or nearly: {quote_names(alike)}. Rename them.")


def _is_table(argument: Any) -> bool:
    """Return whether this is a table of Polars or Arrow. Asking a lazy one for its columns would be slow."""
    return hasattr(type(argument), "columns")


def _categorical_name(entry: str | int, names: Sequence[str]) -> str:
    if isinstance(entry, str):
        return ColumnMatcher(names).resolve(entry, "X", " Correct `categorical`.")
    if isinstance(entry, bool | np.bool_) or not isinstance(entry, int | np.integer) or not 0 <= entry < len(names):
        raise UsageError(f"`categorical` cannot take {entry!r}. Give names, or positions from 0 to {len(names) - 1}.")
    return names[entry]


def _unbundle(y: Any) -> dict[str, Any]:
    """Return what y holds, by argument: the outcome, then any treatment, then any of the `DESIGN` by name."""
    if isinstance(y, pd.DataFrame):
        names, columns = list(y.columns), [column for _, column in y.items()]
    elif _is_table(y):
        table = _to_arrow(y, OUTCOME)
        names, columns = table.column_names, table.columns
    elif isinstance(y, np.ndarray | list | tuple) and (array := _to_numpy(y, OUTCOME)).ndim == 2:
        names, columns = list(range(array.shape[1])), list(array.T)
    else:
        return {OUTCOME: y}
    is_misplaced = any(name in DESIGN for name in names[:2]) or names[:1] == [TREATMENT] or names[1:2] == [OUTCOME]
    if is_misplaced or not names or any(name not in DESIGN for name in names[2:]):
        raise UsageError(
            f"y has the columns {quote_names(names)}. Its first must be the outcome and its second the treatment. "
            f"Any others must be named as the arguments that they stand for: {quote_names(DESIGN)}."
        )
    return dict(zip([OUTCOME, TREATMENT, *names[2:]], columns, strict=False))


def _to_matrix(X: Any) -> np.ndarray:
    if scipy.sparse.issparse(X):
        if X.shape[-1] > MAX_SPARSE_COLUMNS:
            raise UsageError(
                f"X is a sparse matrix of {X.shape[-1]:,} columns, and the model takes {MAX_SPARSE_COLUMNS:,} at most. "
                "Give it categories as they are, without one-hot encoding, or as a column of lists."
            )
        X = X.toarray()
    array = _to_numpy(X, "X")
    if array.ndim != 2:
        raise UsageError(
            f"X must be a DataFrame, or an array by row and column, but it is a {type(X).__name__} of the shape "
            f"{array.shape}. For one feature, use `X.to_frame()` or `X.reshape(-1, 1)`."
        )
    return array


def _to_numpy(argument: Any, name: str) -> np.ndarray:
    """Return an array. Masked values become None, and lists that mix text with numbers keep both."""
    if np.ma.isMaskedArray(argument):
        return np.where(np.ma.getmaskarray(argument), np.array(None), argument.data)
    try:
        return np.asarray(argument, object if isinstance(argument, list | tuple) else None)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot be read as an array: {error}") from error


def _to_column(argument: Any, name: str) -> pa.Array:
    """Return a Series, an array or a list, or a table of one column, as an Arrow array."""
    if isinstance(argument, pd.DataFrame) and argument.shape[1] == 1:
        argument = argument.iloc[:, 0]
    if isinstance(argument, pd.Series):
        argument = frames.name_bins(argument)
        argument = argument.sparse.to_dense() if isinstance(argument.dtype, pd.SparseDtype) else argument
    elif hasattr(argument, "to_frame") and hasattr(argument, "to_arrow"):
        argument = _to_arrow(argument.to_frame(), name).column(0)
    elif not isinstance(argument, pa.Array | pa.ChunkedArray):
        argument = _to_numpy(argument, name)
        if argument.shape[1:] not in ((), (1,)) or not argument.ndim:
            raise UsageError(f"{name} must have one value for each row, but it has the shape {argument.shape}.")
        argument = argument.ravel()
    try:
        column = argument if isinstance(argument, pa.Array | pa.ChunkedArray) else pa.array(argument, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{name} must hold values of one type, such as numbers or text: {error}") from error
    column = column.cast(_without_views(column.type))
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Return the type with plain text in the place of Polars' string views, from which Arrow cannot take rows."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _without_views(kind.value_type), kind.ordered)
    if casts.is_list(kind) and (items := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(items)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _to_arrow(frame: Any, name: str) -> pa.Table:
    try:
        return frames.to_arrow(frame)
    except UsageError as error:
        raise UsageError(f"{name} cannot be read as a table: {error.__cause__}") from error


def _has_labels(column: pa.ChunkedArray, labels: pa.Array) -> bool:
    try:
        return bool(casts.to_label(column.combine_chunks()).equals(labels))
    except casts.CAST_ERRORS:  # such as lists
        return False


def _to_labels(column: pa.Array, name: str) -> pa.Array:
    try:
        return casts.to_label(column)
    except casts.CAST_ERRORS as error:
        raise UsageError(f"{name} must hold numbers or text, not {column.type}.") from error
