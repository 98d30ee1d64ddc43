"""Number and split a log's distinct pairs, and write them as packed shards for the trainer."""

import dataclasses

import apache_beam as beam
import numpy as np
from apache_beam.utils.shared import Shared

from liftline import storage
from liftline.errors import UsageError
from liftline.schemas import click_files
from liftline.schemas.features import Feature
from liftline.schemas.trial import Split
from liftline.stats.hashing import Salt, pair_keys, uniform
from liftline.transforms.recs.count_clicks import ITEM, TIME, USER, rough_time, spelled_time
from liftline.transforms.recs.fits import Fits
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import Spread

TRAIN_SHARE, VALIDATION_SHARE = 0.8, 0.1


@dataclasses.dataclass(frozen=True)
class Cuts:
    """Where validation and test begin: as times, or as draws from a hash of the pair."""

    validation: float = TRAIN_SHARE
    test: float = TRAIN_SHARE + VALIDATION_SHARE
    by_time: bool = False

    @classmethod
    def of(cls, first_times: np.ndarray, time: Feature | None, test: float | None) -> "Cuts":
        """By time if the log has one. `test` is the user's own cut."""
        if time is None:
            return cls()
        if test is not None and not first_times.min() < test <= first_times.max():
            given, middle = spelled_time(test, time), rough_time(float(np.median(first_times)), time)
            raise UsageError(f"--split-at {given} leaves one side empty. Half of the new clicks come before {middle}.")
        cuts = cls.in_time(first_times, test)
        if cuts.test == -np.inf:
            raise UsageError(f"Every click has the same {time.name!r}, so it cannot split the log. Leave out --time.")
        return cuts

    @classmethod
    def in_time(cls, first_times: np.ndarray, test: float | None = None) -> "Cuts":
        """A pair belongs to the time of its first click, so a repeat is never a test of the model."""
        usual = cls()
        test = _cut(first_times, usual.test) if test is None else test
        validation = _cut(first_times[first_times < test], usual.validation / usual.test)
        return cls(test if validation == -np.inf else validation, test, by_time=True)


def _cut(times: np.ndarray, share: float) -> float:
    """The time before which the share of `times` is nearest to `share`, with some left on either side."""
    distinct, before = np.unique(np.sort(times), return_index=True)
    return float(distinct[1:][np.abs(before[1:] - share * len(times)).argmin()]) if len(distinct) > 1 else -np.inf


class PackClicks(beam.PTransform):
    """From the paths of `CountedClicks.pair_files` to the number of pairs in each split.

    `folder` must hold the card and the vocabularies already, and gets the shards.
    """

    def __init__(self, folder: str, cuts: Cuts | beam.pvalue.AsSingleton) -> None:
        super().__init__()
        self._folder, self._cuts = folder, cuts

    def expand(self, paths: beam.PCollection) -> beam.PCollection:
        spread = paths | beam.WithKeys(lambda path: path) | Spread() | beam.Values()
        return spread | Summarise(_pack, self._folder, self._cuts, Shared())


def _pack(path: str, folder: str, cuts: Cuts, shared: Shared) -> np.ndarray:
    known, pairs = shared.acquire(lambda: Fits(folder)), click_files.unpacked(storage.read(path))
    place = pairs[TIME] if cuts.by_time else uniform(pair_keys(pairs[USER], pairs[ITEM]), Salt.SPLIT)
    split = (place >= cuts.validation).astype(np.int8) + (place >= cuts.test)
    shard = click_files.packed(
        user=known.users.numbers(pairs[USER]), item=known.items.numbers(pairs[ITEM]), split=split
    )
    storage.write(storage.join(folder, click_files.SHARDS, path.rpartition("/")[2]), shard)
    return np.bincount(split, minlength=len(Split))
