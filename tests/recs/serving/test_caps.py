"""Which items share a value under a cap, however their table was saved."""

import pyarrow as pa
import pytest

from liftline.recs.serving.caps import Groups

GENRES = [["Drama", "War"], ["Drama"], ["Film Noir", "War"], ["War"], ["Children's", "Drama"], [], []]


def groups(column):
    """Return the sets of items that share a value."""
    members = Groups.from_column("genre", pa.array(column)).members.toarray()
    return sorted(row.nonzero()[0].tolist() for row in members if row.any())


@pytest.mark.parametrize(
    "write",
    [
        list,
        "|".join,
        " | ".join,
        ", ".join,
        ";".join,
        repr,
        lambda values: f"[{' '.join(map(repr, values))}]",  # NumPy's arrays, which pandas reads from Parquet
        lambda values: "{" + ",".join(f'"{value}"' if " " in value else value for value in values) + "}",
    ],
)
def test_a_list_counts_toward_each_of_its_values_however_it_is_written(write):
    assert groups([write(values) for values in GENRES]) == [[0, 1, 4], [0, 2, 3], [2], [4], [5, 6]]


def test_letter_case_and_the_spelling_of_a_blank_make_no_other_value():
    assert groups(["Nike", "NIKE ", "Puma", None, "", "N/A", "NULL"]) == [[0, 1], [2], [3, 4, 5, 6]]


def test_a_comma_in_a_name_makes_no_list():
    assert groups(["Acme, Inc.", "Bolt, Inc.", "Core, Inc.", "Acme", "Bolt, Inc."]) == [[0], [1, 4], [2], [3]]
