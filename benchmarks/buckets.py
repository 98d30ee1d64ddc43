"""Requests, bytes and seconds of reading from Cloud Storage, against an emulator on loopback that delays each answer.

The emulator runs in this process and has no limit on bandwidth, so the seconds show the cost of waiting.
"""

import argparse
import io
import os
import pathlib
import sys
import threading
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests/helpers"))

from cloud_storage import CloudStorage, Traffic

from liftline import storage
from liftline.ingest.table import Table
from liftline.transforms import spill

BUCKET = "shop"


def encoded(write: Callable[..., None], table: pa.Table, **options: object) -> bytes:
    write(table, file := io.BytesIO(), **options)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.03, help="Seconds before each answer.")
    server = CloudStorage(parser.parse_args().delay)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(server.environment)

    random = np.random.default_rng(0)
    wide = pa.table({f"x{number}": random.normal(size=120_000) for number in range(100)})
    columns, keys = wide.column_names, pa.record_batch({spill.KEY: random.integers(2**64, size=100_000, dtype="u8")})
    files = {
        "one.parquet": encoded(pq.write_table, wide),
        "many.parquet": encoded(pq.write_table, wide, row_group_size=1200),
        "log.csv": encoded(pyarrow.csv.write_csv, wide[:60_000]),
    }
    for name, content in files.items():
        server.put(BUCKET, name, content)

    def table(name: str) -> Table:
        return Table.from_path(f"gs://{BUCKET}/{name}")

    with storage.opened_with(["--no_auth"]):
        pieces = [spill._spill([keys], f"gs://{BUCKET}/spill", 16, None, 0)[3][1] for _ in range(100)]
        cases = {
            "Parquet, one row group, 100 columns": lambda: list(table("one.parquet").batches(columns)),
            "the same, every tenth column": lambda: list(table("one.parquet").batches(columns[::10])),
            "the same, a look at the first rows": lambda: table("one.parquet").first_batches(columns),
            "Parquet, 100 row groups": lambda: list(table("many.parquet").batches(columns)),
            "CSV, cut into splits of 8 MiB": lambda: list(table("log.csv").splits(columns)[0].cut(8 << 20)),
            "one range of keys from 100 spilled files": lambda: spill._gather(pieces, None),
        }
        print(", ".join(f"{name} has {len(content) / 1e6:.0f} MB" for name, content in files.items()))
        print("| work | requests | new connections | MB | seconds |\n|---|---|---|---|---|")
        for name, work in cases.items():
            server.traffic = traffic = Traffic()
            started = time.perf_counter()
            work()
            figures = traffic.requests, traffic.connections, f"{traffic.downloaded / 1e6:.1f}"
            print(f"| {name} | {' | '.join(map(str, figures))} | {time.perf_counter() - started:.2f} |", flush=True)


if __name__ == "__main__":
    main()
