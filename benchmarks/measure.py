"""Run a command as a whole process, and measure it."""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

DATA = Path(__file__).parent / "data"
PEERS = Path(__file__).parent / "peers"
LIFTLINE = [sys.executable, "-m", "liftline"]

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def measure(*command: object) -> Measured:
    """Return a command's time, and its peak memory together with that of any worker processes.

    A child's peak memory starts at its parent's, so call this from a process that holds little.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=log)
        with ThreadPoolExecutor(1) as thread:
            with_workers = thread.submit(_peak_with_children, psutil.Process(process.pid))
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - started
        output.seek(0)
        log.seek(0)
        if status:
            sys.exit(log.read())
        alone = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(seconds, max(alone, with_workers.result()) / 1e9, output.read())


def _peak_with_children(process: psutil.Process) -> int:
    """Sample the resident bytes of a process and its children until it ends, and return the greatest sum."""
    peak = 0
    while process.is_running():
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.5)
    return peak


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' interpreter")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def apart(function: Callable[..., T] | str, *given: object) -> T:
    """Call a function, or one named as `module.function`, in a fresh process, so that this one stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_called, function, *given).result()


def _called(function: Any, *given: object) -> Any:
    return (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*given)


def record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "run.json").read_text())
