"""CPU seconds to read a table and convert its columns, by format.

    python benchmarks/reading_speed.py [ROWS] [FORM ...]

To compare two versions, run it with each on PYTHONPATH. CPU time, unlike wall time, holds on a busy machine.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd

from liftline.pipelines.engine import Engine
from liftline.schemas.features import Feature
from liftline.transforms import ReadTable
from liftline.transforms.columns import values
from liftline.transforms.columns.feature_values import feature_values
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table

REPEATS = 5
FORMS = {
    "clean.parquet": lambda rows, path: rows.to_parquet(path, row_group_size=250_000),
    "clean.csv": lambda rows, path: rows.to_csv(path, index=False),
    "german.csv": lambda rows, path: rows.to_csv(
        path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"
    ),
    "clean.jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True, date_format="iso"),
}


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            **{f"x{number}": random.normal(size=rows).round(5) for number in range(6)},
            "age": random.integers(18, 90, rows),
            "region": random.choice(["north", "south", "Zürich"], rows),
            "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(random.integers(0, 700, rows), "D"),
        }
    )


def converted(batch: object, features: list[Feature]) -> int:
    for feature in features:
        feature_values(batch, feature)
    return len(values.keys(batch, "id"))


def cpu_seconds(path: Path, columns: list[str]) -> float:
    """Of the first look and one pass, as a command makes them."""
    started = time.process_time()
    files = Table.at(str(path))
    preview = Preview.of(files, columns)
    features = [preview.feature(name) for name in columns[1:]]
    Engine(str(path.parent / "work")).run(
        lambda job: job | ReadTable(files, columns) | beam.Map(converted, features) | beam.CombineGlobally(sum)
    )
    return time.process_time() - started


def main() -> None:
    rows = table(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
    with tempfile.TemporaryDirectory() as folder:
        for form in sys.argv[2:] or FORMS:
            FORMS[form](rows, path := Path(folder) / form)
            seconds = []
            for repeat in range(REPEATS):  # under a new name each time, so that nothing is remembered
                path = Path(shutil.move(path, Path(folder) / f"{repeat}-{form}"))
                seconds.append(cpu_seconds(path, list(rows)))
            print(f"{form:<14} {min(seconds):6.2f} s at best, {np.median(seconds):6.2f} s in the middle", flush=True)


if __name__ == "__main__":
    main()
