"""Score a Parquet file as a user's own program would: `interfaces.py api|ptransforms RUN DATA OUT`."""

import sys


def api(run: str, data: str, out: str) -> None:
    import pandas as pd

    import liftline

    rows = pd.read_parquet(data)
    assert len(liftline.uplift.score(run, rows, out=out, overwrite=True).scores) == len(rows)


def ptransforms(run: str, data: str, out: str) -> None:
    import apache_beam as beam
    import pyarrow.parquet as pq

    from liftline.pipelines import pipeline
    from liftline.transforms import ReadTable, ScoreUplift, WriteParquet

    with pipeline() as job:
        scored = job | ReadTable(data, pq.read_schema(data).names) | ScoreUplift(f"{run}/model")
        _ = scored | beam.Map(lambda each: each.scores.add_column(0, "id", each.batch["customer"])) | WriteParquet(out)


if __name__ == "__main__":
    {"api": api, "ptransforms": ptransforms}[sys.argv[1]](*sys.argv[2:])
