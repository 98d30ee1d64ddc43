"""The job that finishes `recs incremental`: judge the held-out models, and list with the published one."""

import apache_beam as beam

from liftline import storage
from liftline.pipelines.engine import Build, Engine
from liftline.stats.evaluation import Evaluation
from liftline.transforms.incremental.judge_showings import JudgeShowings


def run(
    engine: Engine, shards: str, held_out: str, model: str, k: int, listing: Build
) -> tuple[Evaluation, dict[str, int]]:
    """`listing` writes lists, and gives their counts."""

    def judging(job: beam.Pipeline) -> beam.PCollection:
        paths = job | beam.Create([file.path for file in storage.find(shards)])
        return paths | JudgeShowings(held_out, model, k) | "Figures" >> beam.Map(lambda sums: sums.evaluated())

    evaluation, counts = engine.run_together(judging, listing)
    return evaluation, counts
