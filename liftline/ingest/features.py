"""What a feature is: the description that the reader, the trainer and a stored model share."""

import dataclasses
import enum
import re
from collections.abc import Sequence

ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|uid|uuid|key))$|[a-z]I[dD]$")  # the name of a column of ids
MAX_EXACT_NUMBER = 1 << 24  # Models take single precision, in which larger whole numbers are merged with neighbours.


class Kind(enum.StrEnum):
    """What a column holds, which decides how a model takes it.

    Attributes:
        NUMBER: A number or a boolean.
        TIME: A date or a time, which a model takes as days since 1970.
        CATEGORY: A label.
        NUMBER_LIST: A list of numbers.
        CATEGORY_LIST: A list of labels.
        WEIGHTED_CATEGORIES: A sparse vector, as a map from a label to a number.
    """

    NUMBER = "number"
    TIME = "time"
    CATEGORY = "category"
    NUMBER_LIST = "number list"
    CATEGORY_LIST = "category list"
    WEIGHTED_CATEGORIES = "weighted categories"


@dataclasses.dataclass(frozen=True)
class ColumnFormat:
    """How a column writes its numbers or dates. The default is as programs write them.

    Attributes:
        decimal: The decimal mark, "." or ",", or "" if it is unknown.
        grouped: Whether the other mark is known to stand between thousands.
        unit: A currency or "%". For times that are stored as numbers, one of `parsing.TIME_UNITS`.
        day_first: Whether 01/02/2026 is the first of February, or None if that is unknown.
    """

    decimal: str = "."
    grouped: bool = False
    unit: str = ""
    day_first: bool | None = None


@dataclasses.dataclass(frozen=True)
class Feature:
    """A column that a model reads.

    Attributes:
        name: The column's name.
        kind: What it holds.
        width: The length of a number list whose rows are all equally long, such as an embedding, and otherwise 0.
        flag_missing: Whether the model gets a 0/1 input that says if the value was missing.
        spelling: The format in the training files, which applies to new files that leave it open.
        may_be_code: Whether it was taken for a number but seen only as digits. A leading zero then stops the run.
        flag_words: The words, such as no and yes, in which the input wrote its 0 and 1.
        is_converted: Whether the model's values differ from the stored ones, as the days of a duration do.
    """

    name: str
    kind: Kind
    width: int = 0
    flag_missing: bool = True
    spelling: ColumnFormat | None = None
    may_be_code: bool = False
    flag_words: tuple[str, ...] = ()
    is_converted: bool = False

    @property
    def is_list(self) -> bool:
        """Whether a row holds any number of values."""
        return self.kind in (Kind.NUMBER_LIST, Kind.CATEGORY_LIST, Kind.WEIGHTED_CATEGORIES)

    @property
    def is_categorical(self) -> bool:
        """Whether the values are labels, which need a vocabulary."""
        return self.kind in (Kind.CATEGORY, Kind.CATEGORY_LIST, Kind.WEIGHTED_CATEGORIES)


@dataclasses.dataclass(frozen=True)
class ModelInput:
    """One raw tensor that a model takes."""

    key: str  # safe inside a TensorFlow graph, whatever the column is called
    name: str  # as a caller passes it
    text: bool
    ragged: bool


def model_inputs(features: Sequence[Feature]) -> list[ModelInput]:
    """Return the raw tensors of the features: one for each, and a second for the weights of weighted categories."""
    inputs = []
    for number, feature in enumerate(features):
        inputs.append(ModelInput(f"x{number}", feature.name, feature.is_categorical, feature.is_list))
        if feature.kind is Kind.WEIGHTED_CATEGORIES:
            inputs.append(ModelInput(f"x{number}_weights", f"{feature.name}.weights", False, True))
    return inputs


def feature_number(key: str) -> int:
    """Return the position of the feature that a `ModelInput` with this key belongs to."""
    return int(key.removeprefix("x").removesuffix("_weights"))
