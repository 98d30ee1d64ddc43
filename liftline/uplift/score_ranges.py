"""How sure a score is: the uplift that was measured among held-out rows with like scores.

Nobody's own effect is ever observed, so one row's score has no interval. A group's effect has. A run cuts each arm's
held-out scores into up to ten ranges, and keeps the uplift that it measured in each with its model. The interval is of
the average in that range, within which the rows' own effects may differ widely.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from liftline import storage
from liftline.artifacts.serialization import from_json, to_json
from liftline.stats.uplift.curves import ScoreRange

SCORE_RANGES = "score_ranges.json"  # in a model's folder
COLUMNS = "similar_uplift_{}", "similar_low_{}", "similar_high_{}"  # by the arm's label


@dataclasses.dataclass(frozen=True)
class ScoreRanges:
    """A model's ranges of scores.

    Attributes:
        by_arm: Each treated arm's ranges, from the highest scores down.
    """

    by_arm: dict[str, list[ScoreRange]]

    def columns(self, scores: Any) -> dict[str, np.ndarray]:
        """Look up the measured uplift of held-out rows with like scores, and the ends of its 95% interval.

        Args:
            scores: A DataFrame or an Arrow table with the model's `uplift_<arm>` columns.

        Returns:
            The `score_range_columns`, with NaN where a range had too few rows or the score is blank.
        """
        columns: dict[str, np.ndarray] = {}
        for arm, ranges in self.by_arm.items():
            score = np.asarray(scores[f"uplift_{arm}"], np.float64)
            # By the nearest mean, since a range that spans a gap in the scores is unlike its few rows beyond the gap.
            means = np.array([part.mean_score for part in ranges])
            index = np.searchsorted(-(means[:-1] + means[1:]) / 2, -score)
            figures = [(part.uplift.value, part.uplift.low, part.uplift.high) for part in ranges]
            table = np.array([*figures, (np.nan,) * len(COLUMNS)], np.float32).T
            index[np.isnan(score)] = -1
            columns |= {name.format(arm): column[index] for name, column in zip(COLUMNS, table, strict=True)}
        return columns


def score_range_columns(labels: Sequence[str]) -> list[str]:
    """Return the names of the `ScoreRanges.columns`, given the arms' labels with the control first."""
    return [name.format(arm) for arm in labels[1:] for name in COLUMNS]


def write_score_ranges(model: str, ranges: ScoreRanges) -> None:
    """Store the ranges in the folder `model`."""
    storage.write(storage.join(model, SCORE_RANGES), to_json(ranges))


def read_score_ranges(model: str) -> ScoreRanges | None:
    """Return the ranges of the model in the folder `model`, or None if it has none, as one of format 1 has not."""
    path = storage.join(model, SCORE_RANGES)
    return from_json(ScoreRanges, storage.read(path), path) if storage.exists(path) else None
