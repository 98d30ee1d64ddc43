"""The commands that a night can run, and what the gates need to know of each."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa

from liftline import storage
from liftline.errors import UsageError
from liftline.job import Job
from liftline.nights import counts, tallies
from liftline.nights.ledger import Ids
from liftline.recs import serving
from liftline.recs import settings as recs_settings
from liftline.stats.drift import Profile, Sketch
from liftline.transforms.columns import values
from liftline.transforms.tables.preview import Preview
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift import watch
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.reference import read_reference
from liftline.uplift import scoring, targeting
from liftline.uplift import settings as uplift_settings


@dataclasses.dataclass(frozen=True)
class Kind:
    settings: type
    data: str  # the option that the job file's `data` stands for
    outputs: Collection[str]
    run: Callable[[Job, Any], Profile | None]
    rows: dict[str, str]  # for each folder of Parquet files, the record's count of its rows
    counted: dict[str, str]  # the record's counts that should be steady, with what they count
    columns: Callable[[str], list[str]] = lambda model: []  # that a model reads
    trained: Callable[[str], Profile | None] = lambda model: None
    lists: Callable[[Job, Any], dict[str, int]] = lambda job, options: {}  # the lengths of other inputs
    amounts: Callable[[Table, Any], dict[str, float]] = lambda table, options: {}
    ids: Callable[[Job, Any], Ids | None] = lambda job, options: None


def _features(model: str) -> list[str]:
    return [feature.name for feature in read_card(model).features]


def _recommend(job: Job, options: recs_settings.Recommend) -> Profile:
    serving.recommend_in(job, options)
    if not job.record.rows["listed"]:
        raise UsageError("Every list is empty: no item is left to list for any of the users.")
    sample = storage.sample_parquet(storage.find(job.path("lists")), ["score"], watch.SAMPLED_ROWS * options.k)
    users, strangers = job.record.rows["users_served"], job.record.rows["fallback_users"]
    known = {"user": Sketch(users, unseen=strangers / users)}
    profile = watch.profile_of(lambda _: known, {"score": sample["score"]}, np.arange(len(sample)) // options.k)
    return dataclasses.replace(profile, scores={"score": profile.scores["score"].of_only(users)})


def _many_new_users(_model: str) -> Profile:
    """On a first night, only nearly all users being new suggests that their ids are spelled differently."""
    return Profile({"user": Sketch(watch.SAMPLED_ROWS, unseen=0.5)}, {})


KINDS = {
    "uplift score": Kind(
        uplift_settings.Score,
        "data",
        scoring.OUTPUTS,
        scoring.score_in,
        {"scores": "scored"},
        {"scored": "rows"},
        _features,
        read_reference,
        ids=tallies.ids_of_scores,
    ),
    "uplift target": Kind(
        uplift_settings.Target,
        "data",
        targeting.OUTPUTS,
        targeting.target_in,
        {"targets": "treated", "assignments": "randomised"},
        {"scored": "rows", "eligible": "eligible units", "treated": counts.TARGETED},
        _features,
        read_reference,
        tallies.suppressed,
        tallies.amounts,
    ),
    "recs recommend": Kind(
        recs_settings.Recommend,
        "users",
        serving.OUTPUTS,
        _recommend,
        {"lists": "listed"},
        {"users_served": "users", "listed": counts.LISTED},
        trained=_many_new_users,
        lists=tallies.catalogue,
    ),
}


def schema(table: Table, columns: list[str]) -> dict[str, str]:
    """What each column holds, in words. Files of one night may differ in that, and a blank column says nothing."""
    preview = Preview.of(table, columns)
    kinds = {name: {_family(batch[name]) for batch in preview.batches} - {""} for name in columns}
    return {f"the column {name!r}": " and ".join(sorted(found)) for name, found in kinds.items() if found}


def _family(column: pa.Array) -> str:
    kind = values.plain(column[:0]).type
    if column.null_count == len(column):
        return ""
    if values.is_text(kind):
        return "text"
    return "dates" if pa.types.is_temporal(kind) else "lists" if pa.types.is_nested(kind) else "numbers"
