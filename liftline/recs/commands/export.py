"""`recs export`: write a run's users and items as vectors, and say how closely those give its lists."""

import math
from collections.abc import Mapping

from liftline import progress
from liftline.artifacts.click_files import RecsModelCard, read_recs_card
from liftline.pipelines.serving import write_vectors
from liftline.recs.serving.export import FALLBACK_VECTOR, ITEM_VECTORS, USER_VECTORS
from liftline.recs.serving.settings import VectorSettings
from liftline.runtime.job import start_job
from liftline.runtime.result import Result

OUTPUTS = (USER_VECTORS, ITEM_VECTORS, FALLBACK_VECTOR)
LOW_OVERLAP = 0.9


def export(options: VectorSettings) -> Result:
    """Write the vectors of a run's published model."""
    with start_job("recs export", options.out, options, OUTPUTS) as job:
        card = read_recs_card(model := job.open_model(options.run))
        with progress.stage("export"):
            build = write_vectors(model, options.dimensions, options.k, job.path(), job.scratch("items"))
            job.record.rows |= job.engine.run(build)
        job.record.verdict = _verdict(job.record.rows, card, options.k)
    return Result(options.out)


def _verdict(counts: Mapping[str, int], card: RecsModelCard, k: int) -> str:
    """Return what was written, how much of the lists it gives, and how to search it."""
    sentences = [
        f"Wrote vectors of {counts['dimensions']:,} dimensions for {counts[USER_VECTORS]:,} users and "
        f"{counts[ITEM_VECTORS]:,} items."
    ]
    if counts["entries"]:
        overlap = counts["entries_found"] / counts["entries"]
        sentences.append(
            f"Their dot product gives {_share(overlap)} of the items in the model's lists of {k:,}, as measured on "
            f"{counts['measured_users']:,} users."
        )
        filtered = counts["filtered_entries_found"] / (counts["filtered_entries"] or math.nan)
        if counts["filtered_entries"]:
            sentences.append(f"Behind a filter that passes a random tenth of the items, it gives {_share(filtered)}.")
        if overlap < LOW_OVERLAP or filtered < LOW_OVERLAP:
            sentences.append("For closer lists, give more --dimensions, or serve with `liftline.recs.load`.")
    else:
        sentences.append("How closely they give the lists could not be measured, since those are empty.")
    seen = "" if card.repeats else f", and leave out what the user has {'bought' if card.incremental else 'clicked'}"
    sentences.append(f"Search by inner product, not by cosine{seen}.")
    if card.candidates:
        sentences.append("The lists compared are those of --any-item, since vectors know nothing of logged candidates.")
    return " ".join(sentences)


def _share(share: float) -> str:
    """Return a percentage that is rounded down, so that only an exact match shows as 100%."""
    return f"{math.floor(1000 * share) / 1000:.1%}"
