"""The files through which the recommendation stages talk. Users and items are numbered in the order of their keys."""

import dataclasses
import io

import numpy as np

from liftline.schemas.click_log import ClickFilter
from liftline.stats.clicks import Clicks

CARD = "liftline.json"
USERS, ITEMS = "users.parquet", "items.parquet"  # the ids, in the order that numbers them
SHARDS = "pairs"  # .npz files of `user`, `item` and `split`, with each pair once
CLICKERS = "clickers.npz"  # of each item: in the whole log, but beside held-out models in the training clicks
GIVEN = "propensities.npz"  # the user's own, if any, as `propensity`

# A folder of fits holds the ids, the files below, and an .npz for each model of `users`, `items` and `fallback`
# factors, and of `known`: the items that it was trained with.
SEEN = "seen.npz"  # the clicks to leave out of lists
CANDIDATES = "candidates.npz"  # the pairs that a log of candidates covers
HELD_OUT = "test.npz"  # only beside the models that were fitted without it
PUBLISHED = "published"
OTHER_LISTS = "lists"  # the name of another tool's lists, as a model


@dataclasses.dataclass(frozen=True)
class ClickCard:
    format_version: int
    user: str  # the names of the log's columns
    item: str
    users: int
    items: int
    eta: float | None  # as given when the log was prepared
    clip: float | None
    models: tuple[str, ...] = ()  # the chosen one first
    settings: str = ""  # of the chosen one
    incremental: bool = False  # see `liftline.schemas.showing_files`
    candidates: bool = False  # the log has all pairs that might have been shown, with their propensities
    clicked: ClickFilter | None = None  # which of the log's rows were clicks, if not all
    accepted_columns: tuple[str, ...] = ()  # they seemed to mark non-clicks, but --accept said otherwise


@dataclasses.dataclass(frozen=True)
class Candidate:
    model: str
    validation: float | None
    seconds: float


@dataclasses.dataclass(frozen=True)
class Search:
    """How the model was chosen."""

    chosen: str
    debiased: bool
    metric: str
    candidates: list[Candidate]
    notes: list[str]


def packed(**arrays: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpacked(content: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def packed_clicks(clicks: Clicks) -> bytes:
    return packed(indptr=clicks.indptr, items=clicks.items)


def unpacked_clicks(content: bytes, card: ClickCard) -> Clicks:
    return Clicks(**unpacked(content), n_users=card.users, n_items=card.items)
