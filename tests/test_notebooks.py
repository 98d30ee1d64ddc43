import pathlib

import nbclient
import nbformat
import polars as pl
import pytest

import liftline

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", [pytest.param("uplift", marks=pytest.mark.slow), "recommendation"])
def test_a_notebook_shows_progress_its_report_and_a_plot_and_no_library_log(name, tmp_path):
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *more):
            shown.append(message["content"].get("data", {}))
            return super().process_message(message, *more)

    notebook = Client(
        nbformat.read(EXAMPLES / f"{name}.ipynb", 4), resources={"metadata": {"path": tmp_path}}
    ).execute()
    pages = [each.get("text/html", "") for each in shown]
    assert any("<progress" in page for page in pages) and any(page.startswith("<iframe sandbox") for page in pages)
    assert any("image/png" in each for each in shown)
    assert not [each for cell in notebook.cells for each in cell.get("outputs", []) if each.get("name") == "stderr"]


def test_pandas_polars_and_arrow_give_one_result(trial, finished, tmp_path):
    table = trial.table[:500]
    polars = pl.from_arrow(table).with_columns(pl.col("region").cast(pl.Categorical))
    forms = [table, table.to_pandas().set_index("customer"), table.to_pandas().convert_dtypes(), polars, polars.lazy()]
    first, *others = (
        liftline.uplift.score(finished.folder, each, out=tmp_path / str(number)).scores
        for number, each in enumerate(forms)
    )
    assert [first.equals(each) for each in others] == [True] * 4
