"""`recs similar`: write the most similar items of each item, by a run's published model."""

from liftline import progress
from liftline.errors import UsageError
from liftline.ingest.formats.names import normalize_column_name
from liftline.pipelines.serving import ITEM_ROWS, USER_ROWS, write_lists
from liftline.recs.commands.list_inputs import describe_shortfalls, open_id_list, open_pair_files, parse_caps
from liftline.recs.serving.lists import ListRequest
from liftline.recs.serving.model import PublishedModel
from liftline.recs.serving.pairs import SIMILAR
from liftline.recs.serving.settings import SimilarSettings
from liftline.report.formatting import describe_counts
from liftline.runtime.job import start_job
from liftline.runtime.result import Result


def similar(options: SimilarSettings) -> Result:
    """Write each item's list of similar items."""
    with start_job("recs similar", options.out, options, [SIMILAR]) as job:
        model = PublishedModel(job.open_model(options.run))
        request = ListRequest(model.folder, options.k, caps=parse_caps(options.cap, model))
        names = [model.card.item, "item"]
        queries = open_id_list(job, options.for_items, "for_items", names, model.items)
        items = open_id_list(job, options.items, "items", names, model.items)
        header = items.table.header(items.column) if items else []
        if len(header) > 1 and SIMILAR in map(normalize_column_name, header):
            raise UsageError(
                f"--items has the column {SIMILAR!r}, so it seems to pair items. Any item may get any of --items. To "
                "keep each to its own, give the table as --candidates."
            )
        pair_files = open_pair_files(job, model.card, has_queries=queries is not None, of_items=True)
        with progress.stage("similar"):
            counts = job.engine.run(write_lists(request, job.path(SIMILAR), queries, items, pair_files, of_items=True))
        if not counts.get("items_served"):
            example = model.items.ids[0].as_py()
            raise UsageError(f"The model knows none of the items that are to get a list. Its ids are like {example!r}.")
        job.record.rows |= {name: count for name, count in counts.items() if name not in (USER_ROWS, ITEM_ROWS)}
        unknown = describe_counts({"unknown_queries": "Items that the model does not know, and that got none"}, counts)
        served = f"Items served: {counts['items_served']:,}."
        job.record.verdict = " ".join([served, *unknown, *describe_shortfalls(counts, options.k, of_items=True)])
    return Result(options.out)
