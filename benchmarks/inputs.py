"""Simulated input files for the races, with the truth beside them."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import liftline
from liftline.simulate import SimulatedTrial

PART_ROWS = 2_000_000
USERS, ITEMS, CLICKS, LATER_CLICKS = 200_000, 50_000, 10_000_000, 1_000_000


def trial(path: Path, seed: int, rows: int) -> None:
    """Write a trial of Criteo's shape, with the true effects in an .npy beside it."""
    effects = []

    def table(part: SimulatedTrial) -> pa.Table:
        effects.append(part.uplift)
        return part.table

    _write(path, map(table, _trials(np.random.default_rng([seed, rows]), rows)))
    np.save(path.with_suffix(".npy"), np.concatenate(effects))


def scored_trial(path: Path, seed: int, rows: int) -> None:
    """Write such a trial with a noisy score in place of the features."""
    random = np.random.default_rng([seed, rows])

    def table(part: SimulatedTrial) -> pa.Table:
        score = part.uplift + 0.02 * random.standard_normal(PART_ROWS, np.float32)
        return part.table.select(["treatment", "visit"]).append_column("score", [score])

    _write(path, map(table, _trials(random, rows)))


def skewed_clicks(path: Path, seed: int, rows: int) -> None:
    """Write a log with a user for every 50 rows and an item for every 500, with hits, busy users and repeats."""
    random = np.random.default_rng(seed)
    users, items = random.permutation(rows // 50), random.permutation(rows // 500)

    def draw(ids: np.ndarray, skew: int) -> np.ndarray:
        return ids[(len(ids) * random.random(PART_ROWS) ** skew).astype(int)]

    _write(path, (pa.table({"user": draw(users, 2), "item": draw(items, 5)}) for _ in range(rows // PART_ROWS)))


def clicks(path: Path, seed: int, later: Path) -> None:
    """Write clicks with tastes behind them, and the `later` ones on which lists are evaluated."""
    log = liftline.simulate.clicks(USERS, ITEMS, CLICKS + LATER_CLICKS, seed=seed).table.select(["user", "item"])
    pq.write_table(log[:CLICKS], path)
    pq.write_table(log[CLICKS:], later)


def many_clicks(path: Path, seed: int, copies: int) -> None:
    """Write copies of such a log. Each has its own users, and one of four catalogues."""
    log = liftline.simulate.clicks(USERS, ITEMS, CLICKS, seed=seed).table
    user, item = log["user"].to_numpy(), log["item"].to_numpy()
    _write(path, (pa.table({"user": user + n * USERS, "item": item + n % 4 * ITEMS}) for n in range(copies)))


def _trials(random: np.random.Generator, rows: int) -> Iterator[SimulatedTrial]:
    for _ in range(rows // PART_ROWS):
        yield liftline.simulate.criteo_like(PART_ROWS, seed=random.integers(2**63))


def _write(path: Path, parts: Iterator[pa.Table]) -> None:
    first = next(parts)
    with pq.ParquetWriter(path, first.schema) as writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)
