"""The job behind `recs prepare`: count a log, then number and split its pairs."""

import dataclasses

import apache_beam as beam
import numpy as np

from liftline import storage
from liftline.pipelines.engine import Build, Engine
from liftline.schemas import click_files
from liftline.schemas.click_files import ClickCard
from liftline.schemas.click_log import ClickColumns
from liftline.settings import Debiasing
from liftline.stored import FORMAT_VERSION, to_json
from liftline.transforms.recs.count_clicks import CountedClicks
from liftline.transforms.recs.pack_clicks import Cuts, PackClicks


@dataclasses.dataclass(frozen=True)
class Packed:
    clicks: CountedClicks
    cuts: Cuts
    sizes: np.ndarray  # of each split


def run(
    engine: Engine, count: Build, columns: ClickColumns, split_at: float | None, folder: str, options: Debiasing
) -> Packed:
    """`count` gives the log's `CountedClicks`."""
    card = ClickCard(
        FORMAT_VERSION, columns.user, columns.item, 0, 0, options.eta, options.clip, clicked=columns.clicked
    )

    def build(job: beam.Pipeline) -> beam.PCollection:
        clicks, known = count(job), beam.pvalue.AsSingleton
        cuts = known(clicks | "Cuts" >> beam.Map(lambda each: Cuts.of(each.first_times, columns.time, split_at)))
        sizes = clicks | "Number" >> beam.FlatMap(_write_ids, card, folder) | PackClicks(folder, cuts)
        return clicks | "Finish" >> beam.Map(Packed, cuts, known(sizes))

    return engine.run(build)


def _write_ids(clicks: CountedClicks, card: ClickCard, folder: str) -> list[str]:
    """Gives the files of pairs, which can be numbered from now on."""
    accepted = clicks.statistics.accepted_columns
    sized = dataclasses.replace(card, users=len(clicks.users), items=len(clicks.items), accepted_columns=accepted)
    storage.write(storage.join(folder, click_files.CARD), to_json(sized))
    clicks.users.write(storage.join(folder, click_files.USERS))
    clicks.items.write(storage.join(folder, click_files.ITEMS))
    storage.write(storage.join(folder, click_files.CLICKERS), click_files.packed(clickers=clicks.clickers))
    return clicks.pair_files
