"""Each Beam job's shuffled bytes, largest key, spilled bytes and memory, at one size and at ten times that.

The `direct` runner, in one process, stands for one worker. Its shuffle is measured where it groups by key.
"""

import collections
import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import pyarrow.parquet as pq
from measure import apart, arguments

import liftline

SIZES = (1_000_000, 10_000_000)
CLICKS = {"user": "user", "item": "item"}


def write_inputs(folder: Path, rows: int, seed: int) -> dict[str, Any]:
    """Write a trial and a log of clicks, and return the trial's options."""
    trial = liftline.simulate.criteo_like(rows, seed=seed)
    pq.write_table(trial.table, folder / "trial.parquet")
    pq.write_table(liftline.simulate.clicks(rows // 50, 20_000, rows, seed=seed).table, folder / "clicks.parquet")
    return trial.options


def commands(folder: Path, trial: dict[str, Any]) -> list[tuple[str, list[Path], dict[str, Any]]]:
    """Return each command with its inputs and its options."""
    data, clicks, uplift, recs = (folder / name for name in ("trial.parquet", "clicks.parquet", "uplift", "recs"))
    design = {name: value for name, value in trial.items() if name != "features"}
    return [
        ("uplift check", [data], trial | {"out": uplift}),
        ("uplift prepare", [data], trial | {"out": uplift}),
        ("uplift train", [uplift], {"model": "plain", "epochs": 1}),
        ("uplift score", [uplift, data], {"out": folder / "scores"}),
        ("uplift target", [uplift, data], {"value": 50, "cost": 0.1, "budget": 10_000, "out": folder / "targets"}),
        ("uplift evaluate", [data], design | {"score": "f0", "out": folder / "evaluated"}),
        ("recs prepare", [clicks], CLICKS | {"out": recs}),
        ("recs train", [recs], {"model": "rel-mf"}),
        ("recs recommend", [recs], {"out": folder / "lists"}),
    ]


@contextlib.contextmanager
def peaks(sizes: dict[str, int], work: str) -> Iterator[None]:
    """Keep the peak of the spilled bytes and of the memory in `sizes` while the block runs."""

    def watch() -> None:
        while not done.wait(0.02):
            with contextlib.suppress(OSError):
                spilled = sum(path.stat().st_size for path in Path(work).rglob("*") if path.is_file())
                sizes["spilled"] = max(sizes["spilled"], spilled)
            sizes["memory"] = max(sizes["memory"], psutil.Process().memory_info().rss)

    done, watcher = threading.Event(), threading.Thread(target=watch)
    watcher.start()
    yield
    done.set()
    watcher.join()


def measure_command(command: str, inputs: list[Path], options: dict[str, Any]) -> str:
    """Run a command, and return its sizes as text. No public interface of Beam shows what a shuffle holds."""
    from apache_beam.coders.coder_impl import create_InputStream
    from apache_beam.runners.portability.fn_api_runner.execution import GroupingBuffer

    from liftline.runtime.engine import Engine

    sizes: dict[str, int] = collections.defaultdict(int)
    keys: collections.Counter[tuple[int, str]] = collections.Counter()
    append, compute, buffers = GroupingBuffer.append, Engine._compute, []

    def counted(buffer: Any, data: bytes) -> None:
        stream, coder = create_InputStream(data), buffer._pre_grouped_coder.get_impl()
        buffers.append(buffer)  # so that no id is used twice
        while before := stream.size():
            key = coder.decode_from_stream(stream, True).value[0]
            keys[id(buffer), repr(key)] += before - stream.size()
        append(buffer, data)

    def watched(engine: Engine, build: Any) -> None:
        with peaks(sizes, engine.work):
            compute(engine, build)

    product, verb = command.split()
    with mock.patch.object(GroupingBuffer, "append", counted), mock.patch.object(Engine, "_compute", watched):
        getattr(getattr(liftline, product), verb)(*inputs, **options, quiet=True)
    figures = {"shuffled": keys.total(), "largest key": max(keys.values()), **sizes}
    return ", ".join(f"{name} {size / 1e6:,.2f} MB" for name, size in figures.items())


if __name__ == "__main__":
    seed = arguments(__doc__).seed
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            trial = apart(write_inputs, Path(folder), rows, seed)
            for command in commands(Path(folder), trial):
                print(f"{rows:>10,} {command[0]:<16} {apart(measure_command, *command)}", flush=True)
