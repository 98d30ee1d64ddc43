"""Run the races on fresh seeds, and print the medians as the table of docs/performance.md, whose plot it draws."""

import argparse
import secrets
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from measure import DATA
from races import OURS, RACES, Entries, Track

PLOT = Path(__file__).parents[1] / "docs" / "images" / "speed.svg"


class Median(NamedTuple):
    seconds: float
    peak_gb: float
    quality: float

    @classmethod
    def of(cls, rounds: list[Entries], name: str) -> "Median":
        figures = [(ran.seconds, ran.peak_gb, quality) for ran, quality in (each[name] for each in rounds)]
        return cls(*map(statistics.median, zip(*figures, strict=True)))


Results = dict[str, dict[str, Median]]  # by race and contender


def raced(names: list[str], seeds: list[int], peers: str) -> Results:
    rounds: dict[str, list[Entries]] = {name: [] for name in names}
    for seed in seeds:
        track = Track(DATA / f"round-{seed}", seed, peers)
        track.folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            rounds[name].append(entries := RACES[name].run(track))
            for contender, (ran, quality) in entries.items():
                print(f"seed {seed}, {name}, {contender}: {ran}, {quality:.4g}", file=sys.stderr, flush=True)
        shutil.rmtree(track.folder)
    return {name: {each: Median.of(found, each) for each in found[0]} for name, found in rounds.items()}


def table(results: Results) -> str:
    lines = ["| work, and its quality | by | time | ours is faster by | peak memory | quality |", "|---" * 6 + "|"]
    for name, contenders in results.items():
        for contender, each in contenders.items():
            work = f"`{RACES[name].work}`; {RACES[name].quality}" if contender == OURS else ""
            ratio = "" if contender.startswith(OURS) else f"{each.seconds / contenders[OURS].seconds:.1f}x"
            figures = f"{each.seconds:.1f} s | {ratio} | {each.peak_gb:.2f} GB | {each.quality:.4g}"
            lines.append(f"| {work} | {contender} | {figures} |")
    return "\n".join(lines)


def plot(results: Results) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from liftline.report.plots import COLOURS, GREY, STYLE

    with rc_context(STYLE):
        figure = Figure((10, 7), layout="constrained")
        for number, (name, contenders) in enumerate(results.items(), 1):
            axes = figure.add_subplot((len(results) + 1) // 2, 2, number)
            seconds = {each: found.seconds for each, found in contenders.items() if not each.startswith(f"{OURS},")}
            bars = axes.barh(list(seconds), seconds.values(), color=[COLOURS[0]] + [GREY] * 3)
            axes.bar_label(bars, fmt="%.1f s", padding=3)
            axes.set(xticks=[], xmargin=0.2, ylim=(3.5, -0.5))
            axes.set_title(RACES[name].work, loc="left", fontsize=10, fontweight="bold")
            axes.spines.bottom.set_visible(False)
        figure.savefig(PLOT, metadata=dict.fromkeys(["Creator", "Date"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' interpreter")
    parser.add_argument("--seeds", type=int, nargs="+", default=[secrets.randbelow(10**6) for _ in range(3)])
    parser.add_argument(
        "--races", nargs="+", choices=RACES, default=list(RACES), help="score and recommend need their run"
    )
    options = parser.parse_args()
    results = raced(options.races, options.seeds, options.peers)
    print(f"Seeds: {options.seeds}\n\n{table(results)}")
    if results.keys() == RACES.keys():
        plot(results)


if __name__ == "__main__":
    main()
