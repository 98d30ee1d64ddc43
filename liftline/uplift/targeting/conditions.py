"""The conditions that rules are made of: a feature's bins, the splits between them, and their SQL and their words.

A rule allows a set of each feature's bins. Every possible value, also a blank or a new one, is in exactly one bin, so
the conditions of a tree's leaves exclude each other and leave no row out. Thresholds and labels keep to the
disclosure rule.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from liftline.ingest import casts, parsing, values
from liftline.ingest.features import MAX_EXACT_NUMBER, Feature, Kind
from liftline.stats.common import disclosure
from liftline.stats.uplift.policy_tree import BinnedFeature
from liftline.uplift.levels import safe_cuts, to_numbers, write_day

MIN_BINS, MAX_BINS = 16, 64  # of a number. Between these, there are more with more rows
MAX_LEVELS = 30  # of a category. Rarer ones go with the blanks
MAX_SUBSET_LEVELS = 6  # up to which every subset is tried, and whole numbers may be codes
PERCENTILES = np.arange(1, 100) / 100


class Condition(NamedTuple):
    """A condition on a row, in standard SQL and in words."""

    sql: str
    words: str


def sql_name(name: str) -> str:
    """Return a column's name as a quoted identifier."""
    return '"' + name.replace('"', '""') + '"'


def sql_text(text: str) -> str:
    """Return a string literal."""
    return "'" + text.replace("'", "''") + "'"


def all_of(conditions: Sequence[Condition]) -> Condition:
    """Return the condition that all of these hold."""
    if not conditions:
        return Condition("1 = 1", "")
    separator = ", and " if any(" or " in words or " and " in words for _, words in conditions) else " and "
    return Condition(" AND ".join(sql for sql, _ in conditions), separator.join(words for _, words in conditions))


@dataclasses.dataclass(frozen=True)
class Ranges(BinnedFeature):
    """A number or a time, cut at thresholds. The last bin holds the blanks.

    Attributes:
        name: The column's.
        thresholds: As they are written. A number on a threshold is below it, and a time above.
        is_time: Whether they are dates.
        only_values: If the rows have just two values, those as they are written.
    """

    name: str
    thresholds: list[str]
    is_time: bool
    only_values: Sequence[str]

    def condition(self, allowed: np.ndarray) -> Condition:
        """Return the condition for a run of adjacent bins, with or without the blanks."""
        column, inside = sql_name(self.name), np.flatnonzero(allowed[:-1])
        if not len(inside):
            return Condition(f"{column} IS NULL", f"{self.name} is blank")
        above, below = ((">=", "from"), ("<", "before")) if self.is_time else ((">", "over"), ("<=", "at most"))
        ends = [(*above, self.thresholds[inside[0] - 1])] if inside[0] else []
        ends += [(*below, self.thresholds[inside[-1]])] if inside[-1] < len(self.thresholds) else []
        if not ends:
            return Condition(f"{column} IS NOT NULL", f"{self.name} is not blank")
        sql = " AND ".join(f"{column} {sign} {sql_text(at) if self.is_time else at}" for sign, _, at in ends)
        words = (
            self.only_values[inside[0]] if self.only_values else " and ".join(f"{word} {at}" for _, word, at in ends)
        )
        if allowed[-1]:
            sql = f"({sql} OR {column} IS NULL)"
            words += " or blank" if (self.bins == len(allowed) - 1).any() else ""
        return Condition(sql, f"{self.name} is {words}")


@dataclasses.dataclass(frozen=True)
class Levels(BinnedFeature):
    """A category. The last bin holds the blanks and all rare or new labels, so no condition needs to name those.

    Attributes:
        name: The column's.
        expression: The SQL that is compared with the literals.
        labels: Of the other bins.
        literals: For each of them, the SQL of its spellings.
    """

    name: str
    expression: str
    labels: list[str]
    literals: list[str]

    def condition(self, allowed: np.ndarray) -> Condition:
        """Return the condition for a set of bins."""
        named = np.flatnonzero(allowed != allowed[-1])
        literals = ", ".join(self.literals[level] for level in named)
        *others, last = (self._quoted(self.labels[level]) for level in named)
        words = f"{', '.join(others)} or {last}" if others else last
        if not allowed[-1]:
            return Condition(f"{self.expression} IN ({literals})", f"{self.name} is {words}")
        sql = f"({self.expression} NOT IN ({literals}) OR {sql_name(self.name)} IS NULL)"
        return Condition(sql, f"{self.name} is not {words}")

    @staticmethod
    def _quoted(label: str) -> str:
        return label if re.fullmatch(r"[\w.-]+", label) else f'"{label}"'


def is_usable(feature: Feature) -> bool:
    """Return whether SQL can test a feature: it is no list, and is stored as the model takes it."""
    is_numeric_time = feature.spelling and feature.spelling.unit in parsing.TIME_UNITS
    return not (feature.is_list or feature.is_converted or is_numeric_time)


def bin_feature(feature: Feature, column: pa.Array, units: np.ndarray, reward: np.ndarray) -> Iterator[Ranges | Levels]:
    """Yield the ways to read a held-out column. A few whole numbers may be amounts or codes, so they give two.

    Args:
        feature: What the column holds.
        column: Its values.
        units: The rows' keys.
        reward: By [row, arm], and 0 for a row that may not choose the rules. It orders the labels of a large category.
    """
    name = feature.name
    if feature.kind is Kind.CATEGORY:
        cells = values.to_label(column).dictionary_encode()
        codes, texts = cells.indices.to_numpy(), cells.dictionary.to_pylist()
        counts = np.bincount(codes) * disclosure.may_show_codes(codes, units)
        shown = [code for code in np.flatnonzero(counts) if texts[code] and "\0" not in texts[code]]
        shown = sorted(sorted(shown, key=lambda code: (-counts[code], texts[code]))[:MAX_LEVELS], key=texts.__getitem__)
        bins, labels = np.full(len(texts), len(shown)), [texts[code] for code in shown]
        bins[shown] = np.arange(len(shown))
        words = casts.FLAGS[:2]
        if labels and {label.lower() for label in labels} <= set(words):  # a database may hold these as 0 and 1
            flags = np.array([words.index(text.lower()) if text.lower() in words else 2 for text in texts])
            yield _flag(name, flags[codes], words, reward)
            return
        # Labels were read without the spaces around them. Codes may be stored as numbers, which cannot be trimmed.
        are_numbers = all(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", label) for label in labels)
        expression = sql_name(name) if are_numbers else f"TRIM({sql_name(name)})"
        yield _levels(name, bins[codes], expression, labels, _literals(labels), reward)
        return

    if feature.kind is Kind.TIME:
        days = to_numbers(feature, values.to_days(values.parse_feature(column, feature)))
        cuts = _thinned(safe_cuts(feature, days, units, PERCENTILES.tolist()), len(days))[1:]
        yield _ranges(name, days, cuts, is_time=True)
        return

    numbers = values.to_number(column).to_numpy(zero_copy_only=False)
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if feature.flag_words and np.isin(distinct, (0, 1)).all():
        yield _flag(name, np.nan_to_num(numbers, nan=2).astype(np.intp), feature.flag_words, reward)
        return
    grid = np.unique(list(disclosure.safe_quantiles(numbers, units, PERCENTILES.tolist()).values()))
    roundest = (_roundest(low, high, distinct) for low, high in itertools.pairwise(_thinned(grid, len(numbers))))
    cuts = np.unique([_past_merged(cut, distinct) for cut in roundest])
    is_binary = len(distinct) == 2 and np.array_equal(grid, distinct) and _are_exact(distinct)
    yield _ranges(name, numbers, cuts, only_values=_written(distinct) if is_binary else ())
    codes = grid[np.isin(grid, distinct)]
    are_codes = _are_exact(distinct) and not (distinct % 1).any()
    if are_codes and 2 < len(codes) <= len(distinct) <= MAX_SUBSET_LEVELS:
        bins, labels = np.where(np.isin(numbers, codes), np.searchsorted(codes, numbers), len(codes)), _written(codes)
        # As two thresholds could, at the most. So of equal splits, the threshold wins.
        levels = _levels(name, bins, sql_name(name), labels, labels, reward)
        yield dataclasses.replace(levels, complexity=levels.complexity * 1.01)


def _literals(labels: Sequence[str]) -> list[str]:
    """Return the SQL of each label's spellings. "2.0" was read as 2, but a column of integers would refuse it."""
    whole = {label for label in labels if re.fullmatch(r"-?\d+", label)}
    twice = whole if len(whole) < len(labels) else set()
    return [f"'{label}', '{label}.0'" if label in twice else sql_text(label) for label in labels]


def _are_exact(numbers: np.ndarray) -> bool:
    """Return whether single precision has kept the last digit of any whole numbers among these."""
    return bool((np.abs(numbers) < MAX_EXACT_NUMBER).all())


def _written(numbers: Sequence[float] | np.ndarray) -> list[str]:
    return [np.format_float_positional(number + 0, trim="-") for number in numbers]


def _thinned(grid: np.ndarray, rows: int) -> np.ndarray:
    """Return as many of a `grid` of quantiles as so many rows get bins. One cut goes between each two of them."""
    most = int(np.clip(math.sqrt(rows) / 8, MIN_BINS, MAX_BINS))
    return grid[np.linspace(0, len(grid) - 1, most).round().astype(int)] if len(grid) > most else grid


def _ranges(
    name: str, numbers: np.ndarray, cuts: np.ndarray, is_time: bool = False, only_values: Sequence[str] = ()
) -> Ranges:
    """Return a number or a time with its splits: one at each of the `cuts`, and those that place the blanks."""
    is_blank = np.isnan(numbers)
    bins = np.searchsorted(cuts.astype(numbers.dtype), numbers, "right" if is_time else "left")
    bins[is_blank] = len(cuts) + 1

    splits = np.tri(len(cuts) + 1, len(cuts) + 2, dtype=bool)  # the last sets only the blanks apart
    with_blanks = splits[:-1] | (np.arange(len(cuts) + 2) > len(cuts))
    if is_blank.any():
        splits = np.vstack([splits, with_blanks])
    else:  # any blanks to come go with the majority
        is_larger = splits[:-1] @ np.bincount(bins, minlength=len(cuts) + 2) > len(bins) / 2
        splits = np.where(is_larger[:, np.newaxis], with_blanks, splits[:-1])
    thresholds = list(map(write_day, cuts)) if is_time else _written(cuts)
    return Ranges(bins.astype(np.int8), splits, np.ones(len(splits)), name, thresholds, is_time, only_values)


def _roundest(low: float, high: float, distinct: np.ndarray) -> float:
    """Return a number with the fewest digits from `low` up to, but not including, `high`.

    The rows' `distinct` values are in single precision, and a database's may be in either. So a threshold that
    rounding would move across one of them is passed over.
    """
    first = -math.floor(math.log10(max(abs(low), abs(high)))) - 1
    for places in range(first, first + 10):
        for candidate in (round(float(low + high) / 2, places), round(float(low), places)):
            single = float(np.float32(candidate))
            if low <= candidate and single < high and not (single > candidate and single in distinct):
                return candidate
    return float(low)


def _past_merged(threshold: float, distinct: np.ndarray) -> float:
    """Return a threshold, raised past any whole numbers of the rows that single precision has merged with it."""
    single = np.float32(threshold)
    if abs(threshold) < MAX_EXACT_NUMBER or single not in distinct:
        return threshold
    halfway = (float(single) + float(np.nextafter(single, np.inf))) // 2
    return halfway if np.float32(halfway) == single else min(halfway - 1, math.nextafter(halfway, -math.inf))


def _flag(name: str, bins: np.ndarray, words: Sequence[str], reward: np.ndarray) -> Levels:
    """Return the levels of a column that has `words` for 0 and 1, and that a database may hold in either form."""
    spellings = [[word for word in casts.FLAGS[number::2] if word in words] + [str(number)] for number in (0, 1)]
    literals = [", ".join(map(sql_text, spelled)) for spelled in spellings]
    expression = f"LOWER(TRIM(CAST({sql_name(name)} AS VARCHAR)))"
    return _levels(name, bins, expression, [spelled[0] for spelled in spellings], literals, reward)


def _levels(
    name: str, bins: np.ndarray, expression: str, labels: list[str], literals: list[str], reward: np.ndarray
) -> Levels:
    """Return a category with its splits: all subsets of a few labels, or else single ones and the best or worst few."""
    count, rows = len(labels), np.bincount(bins, minlength=len(labels) + 1)
    if count <= MAX_SUBSET_LEVELS:
        subsets = (np.arange(1, 2**count)[:, np.newaxis] >> np.arange(count) & 1).astype(bool)
    else:
        means = (np.bincount(bins, by_row, count + 1)[:-1] / rows[:-1] for by_row in reward.T)
        ranks = [np.argsort(np.argsort(sign * mean)) for mean in means for sign in (1, -1)]
        prefixes = (rank <= np.arange(count)[:, np.newaxis] for rank in ranks)
        subsets = np.unique(np.vstack([np.eye(count, dtype=bool), *prefixes]), axis=0)
    if not rows[-1]:  # a set and its complement are then the same split, and any new labels go with the majority
        subsets = subsets[subsets @ rows[:-1] <= len(bins) / 2]
    # The more labels are picked by their rewards, the more of what they seem to earn is noise.
    sizes = subsets.sum(axis=1)
    complexity = np.sqrt(np.maximum(np.minimum(sizes, np.count_nonzero(rows) - sizes), 1))
    return Levels(
        bins.astype(np.int8), np.pad(subsets, ((0, 0), (0, 1))), complexity, name, expression, labels, literals
    )
