"""The PTransforms of `recs incremental`: one packs the two logs into pairs, and one evaluates models on those."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton
from apache_beam.utils.shared import Shared

from liftline import progress, storage
from liftline.artifacts.impression_files import ImpressionColumns
from liftline.artifacts.serialization import from_npz
from liftline.incremental.evaluation import HeldOutEvaluator
from liftline.incremental.events import Event, EventBatch, LogSums, drop_repeats, store_events
from liftline.incremental.inputs import Occasions
from liftline.incremental.pairing import PackedImpressions, PairingPlan, count_impressions, plan_pairing, write_pairs
from liftline.recs.ids import IdTypes
from liftline.recs.recommender import ModelFolder
from liftline.stats.common.hashing import run_starts
from liftline.stats.incremental.metrics import HeldOutSums
from liftline.stats.incremental.pairs import ImpressionPairs
from liftline.transforms.combiners import Summarise, sum_collections
from liftline.transforms.parallel import MapBatches, Redistribute
from liftline.transforms.spill import GroupByKeyRange

BLOCK_PAIRS = 300_000  # that are evaluated at once: those in the logs and those in the lists

Block = tuple[str, int, int]  # a shard, and a range of user indices in it


class PackImpressions(beam.PTransform):
    """Write the trainer's shards: from the batches of each input to one `PackedImpressions`.

    The inputs are read once. Their events are grouped by user into files, and two more passes over those tally when
    each item was shown and write the pairs. Each pass waits for the sums of the one before, and only the files' paths
    wait with it.

    Args:
        columns: The columns of each input, by the name of its `Event`. The collections come under the same names.
        occasions: What the units are.
        id_types: The types in which the ids are published.
        folder: The prepared folder, which gets the vocabularies and the shards.
        work: A folder for the files of events.
        input_bytes: The size of the logs. The larger it is, the more files the events are spread over.
        attributes: The side inputs of `write_attributes`, whose ids join the vocabularies.
    """

    def __init__(
        self,
        columns: Mapping[str, ImpressionColumns],
        occasions: Occasions,
        id_types: IdTypes,
        folder: str,
        work: str,
        input_bytes: int,
        attributes: Sequence[AsSingleton] = (),
    ) -> None:
        super().__init__()
        self._columns, self._occasions, self._id_types = columns, occasions, id_types
        self._folder, self._work, self._input_bytes, self._attributes = folder, work, input_bytes, attributes

    def expand(self, inputs: Mapping[str, beam.PCollection]) -> beam.PCollection:
        """Wire up the three passes."""
        events, input_sums = [], []
        for name, batches in inputs.items():
            columns, source = self._columns[name], Event[name]
            keyed = batches | f"Keys {name}" >> MapBatches(EventBatch.from_batch, columns, source, self._occasions)
            input_sums.append(keyed | f"Sum {name}" >> MapBatches(LogSums.from_batch, columns, source, self._id_types))
            events.append(keyed | f"Events {name}" >> beam.Map(lambda batch: batch.events))
        stored = (
            tuple(events)
            | GroupByKeyRange(self._work, self._input_bytes, functools.partial(drop_repeats, occasions=self._occasions))
            | "Store" >> MapBatches(store_events, self._work, Event.ELIGIBLE.name in inputs)
        )
        sums = sum_collections(*input_sums, stored | "Stored sums" >> beam.Values())
        propensity = self._columns[Event.SHOWN.name].propensity
        arguments = self._occasions, propensity, self._folder

        def make_plan(sums: LogSums, *attribute_counts: Any) -> PairingPlan:
            return plan_pairing(sums, *arguments, dict(collections.ChainMap(*attribute_counts)))

        plan = AsSingleton(sums | "Plan" >> beam.Map(make_plan, *self._attributes))

        paths = stored | "Paths" >> beam.MapTuple(lambda path, _: (path, path)) | Redistribute() | beam.Values()
        calendar = AsSingleton(paths | Summarise(count_impressions, plan))
        shard_sums = paths | Summarise(write_pairs, plan, calendar, self._folder)
        return shard_sums | "Join" >> beam.Map(PackedImpressions.from_sums, plan)


class EvaluateImpressions(beam.PTransform):
    """Sum up the held-out pairs: from the paths of the prepared shards to `HeldOutSums` by clustering.

    Args:
        held_out: The folder of the models that never saw the held-out pairs.
        published: The folder of the model that was refitted on all pairs.
        k: The length of a list.
    """

    def __init__(self, held_out: str, published: str, k: int) -> None:
        super().__init__()
        self._held_out, self._published, self._k = held_out, published, k

    def expand(self, paths: beam.PCollection) -> beam.PCollection:
        """Cut the shards into blocks of users, and spread those over the workers."""
        blocks = paths | "Blocks" >> beam.FlatMap(_cut_into_blocks, self._k) | Redistribute() | beam.Values()
        return blocks | Summarise(_sum_block, self._held_out, self._published, self._k, Shared())


def _cut_into_blocks(path: str, k: int) -> Iterator[tuple[int, Block]]:
    """Yield a shard's blocks, each keyed by its first user."""
    pairs = ImpressionPairs.from_shard(from_npz(storage.read(path)))
    users, n_pairs = np.unique(pairs.user, return_counts=True)
    for block in np.split(users, run_starts(np.cumsum(n_pairs + k * pairs.n_periods) // BLOCK_PAIRS)[1:]):
        yield int(block[0]), (path, int(block[0]), int(block[-1]) + 1)


def _sum_block(block: Block, held_out: str, published: str, k: int, shared: Shared) -> dict[int, HeldOutSums]:
    path, start, stop = block
    evaluator = shared.acquire(lambda: HeldOutEvaluator(ModelFolder(held_out), ModelFolder(published), k))
    pairs = ImpressionPairs.from_shard(from_npz(storage.read(path)))
    sums = evaluator.sums(pairs[slice(*np.searchsorted(pairs.user, [start, stop]))])
    progress.advance(stop - start)
    return sums
