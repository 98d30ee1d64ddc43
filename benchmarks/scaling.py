"""Time each stage of the large commands on one core and on all, and predict it on more cores than the machine has.

For the prediction, the input is cut into as many bundles as so many workers would get. One worker with one thread runs
them in turn. A stage's predicted time is what the launcher spent on it, plus the time that those bundles would take
side by side. That leaves out contention for memory and disks, and any gain from the launcher's own threads.
"""

import argparse
import contextlib
import dataclasses
import heapq
import importlib
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from measure import DATA, apart
from races import Track

LIBRARIES = ("liftline.transforms.uplift.prepare", "liftline.trainer.uplift.task", "liftline.uplift.scorer")
TRIAL = {"treatment": "treatment", "control": "0", "outcome": "visit"}


@dataclasses.dataclass
class Timed:
    """A pool's task function that also returns each task's seconds."""

    function: Any

    def __enter__(self) -> Callable[[Any], tuple[Any, float]]:
        from liftline.transforms.parallel import timed

        call = self.function.__enter__()
        return lambda task: timed(call, task)

    def __exit__(self, *error: object) -> None:
        self.function.__exit__(*error)


def side_by_side(seconds: Sequence[float], workers: int) -> float:
    """Return how long tasks take if each goes to the next idle worker. Each worker repeats the first task's set-up."""
    set_up = max(seconds[0] - statistics.median(seconds[1:]), 0)
    ends = [set_up] * workers
    for task in (seconds[0] - set_up, *seconds[1:]):
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


@contextlib.contextmanager
def pretending(workers: int) -> Iterator[None]:
    """Give commands a pool that has one process, and have their stages' clock run as if it had `workers`."""
    from liftline import progress
    from liftline.runtime import workers as module

    saved = 0.0

    class OneOfMany(module.WorkerPool):
        def start_for(self, input_bytes: int, *_others: object) -> None:
            if not self._workers:
                self.requested = module.usable_cores()
                super().start_for(input_bytes)
                for connection in list(self._workers)[1:]:
                    self._end(connection)
                for library in LIBRARIES:
                    self.preload(library)
                super().map(contextlib.nullcontext(abs), [0])  # waits for the imports
                self.size = workers

        def map(self, function: Any, tasks: Sequence[Any]) -> list[Any]:
            nonlocal saved
            results, seconds = zip(*super().map(Timed(function), tasks), strict=True)
            saved += sum(seconds) - side_by_side(seconds, workers)
            return list(results)

    clock = mock.Mock(perf_counter=lambda: time.perf_counter() - saved)
    with mock.patch.object(module, "WorkerPool", OneOfMany), mock.patch.object(progress, "time", clock):
        yield


def stage_seconds(command: str, inputs: Sequence[object], options: dict[str, Any], cores: int) -> dict[str, float]:
    """Run a command with its libraries loaded, and return the seconds of its stages on so many cores."""
    available = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, available[:cores])
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    for library in LIBRARIES:
        importlib.import_module(library)
    product, name = command.split()
    function = getattr(importlib.import_module(f"liftline.{product}"), name)
    with pretending(cores) if cores > len(available) else contextlib.nullcontext():
        return dict(function(*map(str, inputs), **options, overwrite=True, quiet=True).record.timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="such as 'uplift run', which 'uplift score' needs")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2, 16])
    parser.add_argument("--rows", type=int, default=14_000_000, help="of the trial that is run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    track = Track(DATA / f"scaling-{options.seed}", options.seed, "")
    track.folder.mkdir(parents=True, exist_ok=True)
    commands = {
        "uplift run": lambda: ([track.input("trial", "trial", options.rows)], TRIAL | {"features": "f*"}),
        "uplift score": lambda: ([track.folder / "run", track.input("customers", "trial", 50_000_000)], {}),
        "uplift evaluate": lambda: ([track.input("scored", "scored_trial", 140_000_000)], TRIAL | {"score": "score"}),
        "recs propensities": lambda: (
            [track.input("skewed", "skewed_clicks", 100_000_000)],
            {"user": "user", "item": "item"},
        ),
    }
    print("| command | stage | " + " | ".join(f"{cores} core{'s' * (cores > 1)}" for cores in options.cores) + " |")
    print("|---" * (2 + len(options.cores)) + "|")
    for command in options.commands or commands:
        inputs, given = commands[command]()
        given["out"] = track.folder / command.split()[1]
        runs = [apart("scaling.stage_seconds", command, inputs, given, cores) for cores in options.cores]
        for stage in runs[0]:
            print(f"| `{command}` | {stage} | " + " | ".join(f"{run[stage]:.1f} s" for run in runs) + " |", flush=True)
    shutil.rmtree(track.folder)


if __name__ == "__main__":
    main()
