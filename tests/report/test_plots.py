import pandas as pd
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

from liftline import Result, UsageError, storage
from liftline.artifacts import csv_tables
from liftline.artifacts.record import RunRecord
from liftline.artifacts.serialization import to_json


def result_with(folder, command, outputs, **settings):
    for name, columns in outputs.items():
        if name.endswith(".csv"):
            storage.write(f"{folder}/{name}", csv_tables.to_csv(pd.DataFrame(columns)))
        else:
            storage.write_parquet(f"{folder}/{name}/part-0.parquet", pa.table(columns))
    files = storage.files_in(str(folder), list(outputs))
    record = RunRecord(command=command, settings=settings, outputs=list(outputs), files=files)
    storage.write(f"{folder}/run.json", to_json(record))
    return Result(folder)


def drawn(result):
    return result.plot(Figure().subplots())


def test_the_profit_of_the_list_itself_is_drawn_though_it_has_no_arm(tmp_path):
    curves = {"arm": ["", "", "mail", "mail"], "model": ["policy"] * 2 + ["random"] * 2, "budget": [0, 9] * 2}
    curves |= dict.fromkeys(["profit", "low", "high"], (0, 7, 0, 2))
    axes = drawn(result_with(tmp_path, "uplift target", {"profit.csv": curves}, count=5))
    assert [text.get_text() for text in axes.get_legend().texts] == ["policy", "mail: random"]
    assert (list(axes.lines[0].get_ydata()), axes.get_xlabel()) == ([0, 7], "Units treated")


def test_arms_keep_names_that_pandas_takes_for_blanks(tmp_path):
    metrics = {"metric": "mean_outcome", "arm": ["None", "NA", "=1"], "model": "", "slice": "all"}
    metrics |= {"value": [1, 2, 3], "low": [0, 1, None], "high": [2, 3, None]}
    result = result_with(tmp_path, "uplift check", {"metrics.csv": metrics})
    assert [(row["arm"], row["high"]) for row in result.to_dict()["metrics"]] == [("None", 2), ("NA", 3), ("=1", None)]
    assert [bar.get_width() for bar in drawn(result).patches] == [1, 2, 3]


def test_an_uneven_interval_is_drawn_from_its_low_to_its_high(tmp_path):
    metrics = {"metric": "mean_outcome", "arm": ["a", "b"], "model": "", "slice": "all"}
    metrics |= {"value": [2, 3], "low": [1, 2], "high": [7, 9]}
    axes = drawn(result_with(tmp_path, "uplift check", {"metrics.csv": metrics}))
    assert [list(line[:, 0]) for line in axes.collections[0].get_segments()] == [[1, 7], [2, 9]]


@pytest.mark.parametrize(
    ("output", "column", "size"),
    [("scores", "uplift", "get_height"), ("propensities", "propensity", "get_height"), ("lists", "item", "get_width")],
)
def test_a_table_alone_is_drawn_by_its_counts(tmp_path, output, column, size):
    axes = drawn(result_with(tmp_path, "any", {output: {column: [1, 1, 2]}}))
    assert sorted(filter(None, (getattr(bar, size)() for bar in axes.patches))) == [1, 2]


def test_a_folder_without_a_figure_says_so(tmp_path):
    with pytest.raises(UsageError, match="nothing to plot"):
        result_with(tmp_path, "recs prepare", {}).plot()
