"""Judge lists, block of users by block of users, into sums that merge."""

import dataclasses
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
from apache_beam.utils.shared import Shared

from liftline import progress
from liftline.stats.ranking import RankingSums
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.user_blocks import Block
from liftline.transforms.sums import AddUp, Summary


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """What every model is measured with."""

    k: int
    propensities: np.ndarray
    tail: np.ndarray


@dataclasses.dataclass(frozen=True)
class Ranked(Summary):
    sums: dict[str, RankingSums]
    counts: dict[str, int]


class EvaluateLists(beam.PTransform):
    """From `Block`s to one `Ranked`, with the sums of each model in `folders` and of the blocks' lists."""

    def __init__(self, folders: list[str], yardstick: Yardstick) -> None:
        super().__init__()
        self._folders, self._yardstick = folders, yardstick

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | beam.ParDo(_Judge(self._folders, self._yardstick)) | AddUp()


class _Loaded:
    def __init__(self, folders: list[str]) -> None:
        self.fits = [Fits(folder) for folder in folders]


class _Judge(beam.DoFn):
    def __init__(self, folders: list[str], yardstick: Yardstick) -> None:
        self._folders, self._yardstick, self._shared = folders, yardstick, Shared()

    def setup(self) -> None:
        self._loaded = self._shared.acquire(lambda: _Loaded(self._folders))

    def process(self, block: Block) -> Iterator[Ranked]:
        k, propensities, tail = self._yardstick.k, self._yardstick.propensities, self._yardstick.tail
        lists = {}
        for fits in self._loaded.fits:
            for name in fits.card.models:
                if block.shown is None:
                    lists[name] = fits.model(name).lists(block.users, k, fits.seen.take(block.users))[0]
                else:
                    lists[name] = fits.model(name).ranked(block.users, block.shown, k)
        strangers = (0, block.relevant.n_items - len(tail))
        weights = np.pad(propensities, strangers, "minimum"), np.pad(tail, strangers, constant_values=True)
        sums = {
            name: RankingSums.of(each, block.relevant, block.keys, *weights)
            for name, each in (lists | dict(block.lists)).items()
        }
        sums = {name: dataclasses.replace(each, listed=each.listed[: len(tail)]) for name, each in sums.items()}
        yield Ranked(sums, block.counts)
        progress.advance(len(block.users))
