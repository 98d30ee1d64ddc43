"""The job behind `recs prepare`."""

import apache_beam as beam
import numpy as np

from liftline.pipelines.engine import Engine
from liftline.transforms.pack_clicks import Cuts, PackClicks


def run(engine: Engine, pair_files: list[str], cuts: Cuts, folder: str) -> np.ndarray:
    return engine.run(lambda job: job | beam.Create(pair_files, reshuffle=False) | PackClicks(folder, cuts))
