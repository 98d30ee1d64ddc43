"""Run a command as a whole process, and measure it."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATA = Path(__file__).parent / "data"
PEERS = Path(__file__).parent / "peers"
LIFTLINE = [sys.executable, "-m", "liftline"]


@dataclasses.dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gb:.2f} GB"


def measure(*command: object) -> Measured:
    """A child's peak memory starts at its parent's, so call this from a process that holds little."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        log.seek(0)
        if status:
            sys.exit(log.read())
        return Measured(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, output.read())
