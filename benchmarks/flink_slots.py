"""What a second task slot gains: `uplift score` of CSV files on the Flink cluster of the tests.

Get the jars with `make .flink/ready`. Beam's Java servers listen on every interface, so run this as
`unshare --map-root-user --net .venv/bin/python benchmarks/flink_slots.py`.

Arrow and TensorFlow are held to one thread each, so that a slot stands for a core. The start-up is the time that the
same job takes on a thousand rows.
"""

import argparse
import os
import pathlib
import sys
import tempfile
import time

import pyarrow.csv

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests/helpers"))

from flink_cluster import Cluster, running_cluster

import liftline
from support import has_only_loopback

FILE_ROWS = 500_000
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1")


def seconds(cluster: Cluster, folder: pathlib.Path, data: str, slots: int) -> float:
    beam_args = [*cluster.options["beam_args"], f"--parallelism={slots}", f"--sdk_worker_parallelism={slots}"]
    options = {"runner": "flink", "beam_args": beam_args, "overwrite": True, "quiet": True}
    started = time.perf_counter()
    liftline.uplift.score(folder / "run", folder / data, out=folder / "scores", **options)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=48, help=f"Each has {FILE_ROWS:,} rows.")
    files = parser.parse_args().files
    if not has_only_loopback():
        parser.error("Run this under `unshare --map-root-user --net`.")

    with tempfile.TemporaryDirectory() as name, running_cluster(folder := pathlib.Path(name), **ONE_THREAD) as cluster:
        trial, rows = liftline.simulate.trial(5000), liftline.simulate.trial(FILE_ROWS, seed=1).table
        liftline.uplift.run(trial.table, **trial.options, epochs=1, out=folder / "run", quiet=True)
        pyarrow.csv.write_csv(rows[:1000], folder / "few.csv")
        pyarrow.csv.write_csv(rows, folder / "one.csv")
        (folder / "many").mkdir()
        for number in range(files):
            os.link(folder / "one.csv", folder / f"many/{number}.csv")

        seconds(cluster, folder, "few.csv", 1)  # Java warms up, and the wheel is installed
        print(f"| slots | {files * FILE_ROWS:,} rows | start-up | start-up aside |\n|---|---|---|---|")
        for slots in (1, 2):
            start_up, whole = (seconds(cluster, folder, data, slots) for data in ("few.csv", "many"))
            print(f"| {slots} | {whole:.1f} s | {start_up:.1f} s | {whole - start_up:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
