"""Simulated input files for the survey. They are of other simulations and shapes than those of the races."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import liftline


def write(path: Path, rows: int, seed: int) -> None:
    """The file's name says what it holds, as in `trial.csv`."""
    WRITERS[path.suffix](TABLES[path.stem](rows, seed), path)


def trial(rows: int, seed: int) -> pa.Table:
    return liftline.simulate.trial(rows, effect="stepped", seed=seed).table


def wide(rows: int, seed: int) -> pa.Table:
    noise = np.random.default_rng([seed, 1]).standard_normal((495, rows), np.float32)
    table = trial(rows, seed)
    return pa.table([*table.columns, *noise], [*table.column_names, *(f"x{number}" for number in range(len(noise)))])


def categories(rows: int, seed: int) -> pa.Table:
    """With a feature that has a value for every three rows."""
    codes = np.random.default_rng([seed, 1]).integers(rows // 3, size=rows)
    return trial(rows, seed).append_column("x0", _named(pa.array(codes)))


def clicks(rows: int, seed: int) -> pa.Table:
    return liftline.simulate.clicks(
        max(rows // 30, 300), max(rows // 100, 300), rows, "boutique" if rows < 10_000 else "targeted", seed
    ).table


def products(rows: int, seed: int) -> pa.Table:
    """Attributes of the items of `clicks`, and of a tenth as many that are new."""
    count, rng = max(rows // 100, 300) * 11 // 10, np.random.default_rng([seed, 2])
    brands = _named(pa.array(rng.integers(50, size=count)))
    return pa.table({"item": np.arange(count), "brand": brands, "price": rng.lognormal(size=count)})


def pairs(rows: int, seed: int) -> pa.Table:
    """Random pairs of the users and items of `clicks`."""
    rng = np.random.default_rng([seed, 3])
    users, items = max(rows // 30, 300), max(rows // 100, 300)
    return pa.table({"user": rng.integers(users, size=rows), "item": rng.integers(items, size=rows)})


def explored(rows: int, seed: int) -> pa.Table:
    """A log in which one of 20 items was shown at random."""
    rng = np.random.default_rng([seed, 4])
    columns = {"user": rng.integers(rows // 10, size=rows), "item": rng.integers(20, size=rows)}
    return pa.table(columns | {"propensity": np.full(rows, 1 / 20), "click": rng.random(rows) < 0.05})


def ranked(rows: int, seed: int) -> pa.Table:
    """A list of one item for each user of `explored`."""
    items = np.random.default_rng([seed, 5]).integers(20, size=rows // 10)
    return pa.table({"user": np.arange(len(items)), "item": items, "rank": np.ones_like(items)})


def shop(rows: int, seed: int) -> liftline.simulate.SimulatedShop:
    return liftline.simulate.shop("hits", seed, timed=True, users=rows // 50, items=rows // 200, showings=rows)


def _with_text(table: pa.Table, *ids: str) -> pa.Table:
    return pa.table({name: _named(table[name]) if name in ids else table[name] for name in table.column_names})


def _named(numbers: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("8c1f6e52-a7d4-4b09", pc.utf8_lpad(numbers.cast(pa.string()), 12, "0"), "-")


def _json_lines(table: pa.Table, path: Path) -> None:
    table.to_pandas().to_json(path, orient="records", lines=True)


def _tfrecord(table: pa.Table, path: Path) -> None:
    import tensorflow as tf
    from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

    def listed(column: pa.Array) -> pa.Array:
        kind = {"double": pa.float32(), "string": pa.large_binary()}.get(str(column.type), pa.int64())
        return pa.LargeListArray.from_arrays(np.arange(len(column) + 1), column.cast(kind), mask=column.is_null())

    with tf.io.TFRecordWriter(str(path)) as writer:
        for batch in table.to_batches(100_000):
            lists = pa.record_batch([listed(pa.concat_arrays([each])) for each in batch.columns], batch.schema.names)
            for record in RecordBatchToExamplesEncoder().encode(lists):
                writer.write(record)


TABLES = {
    "trial": trial,
    "named_trial": lambda rows, seed: _with_text(trial(rows, seed), "customer"),
    "wide": wide,
    "categories": categories,
    "clicks": clicks,
    "named_clicks": lambda rows, seed: _with_text(clicks(rows, seed), "user", "item"),
    "products": products,
    "pairs": pairs,
    "explored": explored,
    "ranked": ranked,
    "shown": lambda rows, seed: shop(rows, seed).shown,
    "bought": lambda rows, seed: shop(rows, seed).outcomes,
}
WRITERS = {".parquet": pq.write_table, ".csv": pyarrow.csv.write_csv, ".jsonl": _json_lines, ".tfrecord": _tfrecord}
