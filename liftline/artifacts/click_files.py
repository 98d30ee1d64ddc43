"""The files through which the recommendation stages talk. Users and items are numbered in the order of their keys.

A prepared folder, which the trainer reads, holds

    liftline.json       a `RecsModelCard`
    users.parquet       the ids, in the order that numbers them
    items.parquet
    pairs/*.npz         `user`, `item`, `split` and any columns of `Interactions`. A pair has one row in each split
                        in which it has an event. Without times that is one split, and otherwise up to three
    clickers.npz        `clickers`: how many users clicked each item
    propensities.npz    `propensity`: the user's own, if any
    unbiased.npz        `user`, `item`, `liked` and `split` of randomly shown pairs, if a sample was given

A model folder, which the trainer writes, holds the card, the ids, and

    NAME.npz            the `StoredFactors` of each model that the card names
    seen.npz            the pairs that were clicked, which lists leave out
    interactions.npz    the rows of `Interactions`, if the log has more than its clicks
    propensities.npz    as above, for the nights
    candidates.npz      the pairs that a log of candidates covers, if it was one

A run has two model folders. `model/` has the one model `published`, fitted to all clicks. `held_out/` has the models
that saw only training clicks, their `clickers.npz`, and the test clicks in `test.npz`. For a log of impressions, its
`shown.npz` has the test's impressions, clicked or not. With attributes, the model folders `cold_items/` and
`cold_users/` inside it each hold a test on items or users that were hidden from training.
"""

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, Literal

import numpy as np
from scipy.sparse import csr_array

from liftline import storage
from liftline.artifacts.click_log import ClickFilter, Exposure
from liftline.artifacts.serialization import FORMAT_VERSION, from_json, from_npz, to_json, to_npz
from liftline.artifacts.trial import Split
from liftline.errors import DISK_FULL_REASONS, UsageError
from liftline.ingest.features import Feature
from liftline.stats.ranking import csr, spool
from liftline.stats.ranking.calibration import ClickLink
from liftline.stats.ranking.factorization import Factorization, SparseFactors
from liftline.stats.ranking.interactions import ITEM, USER, Interactions, select

CARD = "liftline.json"
USERS, ITEMS = "users.parquet", "items.parquet"
SHARDS = "pairs"
CLICKERS = "clickers.npz"
GIVEN_PROPENSITIES = "propensities.npz"
SEEN = "seen.npz"
CANDIDATES = "candidates.npz"
TEST_CLICKS = "test.npz"
TEST_IMPRESSIONS = "shown.npz"
INTERACTIONS = "interactions.npz"
UNBIASED = "unbiased.npz"
ATTRIBUTES, FEATURES = "{}_attributes.parquet", "{}_features.npz"  # of "item" and of "user". See `attribute_files`
SEARCH = "search.json"  # in the run's own folder: a `SearchRecord`
CSR_PARTS = ("data", "indices", "indptr")

PUBLISHED = "published"  # the name of the model that is served
OTHER_LISTS = "lists"  # the name of another tool's lists, as a model in metrics.csv
# Baselines among the held-out models, where they apply: the blend without its correction for popularity, each user's
# own items by her number of clicks, and each item's smoothed clicks per impression.
UNCORRECTED, OWN_COUNTS, CLICK_RATE = "uncorrected", "own-counts", "click-rate"
RANDOM, FALLBACK = "random", "fallback"  # a random order, and the list of a user of whom nothing is known


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """A relevance model's algorithm and hyperparameters, as data from which it can be fitted again.

    Attributes:
        name: A value of `--model`, "blend", or the name of a model that only a blend has.
        parameters: The hyperparameters by name. A blend has none.
        parts: The models in a blend.
        weights: One for each part.
    """

    name: str
    parameters: dict[str, bool | int | float] = dataclasses.field(default_factory=dict)
    parts: tuple["ModelSettings", ...] = ()
    weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if len(self.parts) != len(self.weights):
            raise ValueError("a blend needs one weight for each part")


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a model scores the items and users that have only attributes. `trainer.recs.cold_start` has the formula.

    Attributes:
        history: The weight of the user's own clicks on the items with the most similar attributes.
        offset: What is added to the scores of all such items.
        max_share: The largest share of the slots in lists of 10 that they may take.
        min_exposure: The least share, as a multiple of their share of all items, and up to the default `max_share`.
        user_ridge: The penalty in the regression of users' factors. With None, such users get the fallback.
    """

    history: float = 0.5
    offset: float = 0.0
    max_share: float = 0.002
    min_exposure: float = 0.1
    user_ridge: float | None = 10.0


@dataclasses.dataclass(frozen=True)
class RecsModelCard:
    """Describes a prepared folder or a model folder.

    Attributes:
        format_version: Of the folder's files.
        user: The name of the log's column of users.
        item: The name of its column of items.
        users: How many there are.
        items: Likewise.
        eta: As given when the log was prepared.
        clip: Likewise.
        models: The names of the folder's models, with the chosen one first.
        settings: Of the chosen relevance model. A prepared folder and an incremental model have none.
        incremental: Whether `recs incremental` made it. See `liftline.artifacts.impression_files`.
        candidates: Whether the log has all pairs that might have been shown, with their propensities.
        clicked: Which of the log's rows were clicks, if not all.
        accepted_columns: Those that seemed to mark non-clicks, where `--accept` said otherwise.
        repeats: Whether users click items again, so that lists and tests include those that they have clicked.
        time: The log's column of times, if it was given. This and the rest say how to read a later day's files.
        weight: Its column of weights.
        event: Its column of events.
        event_weights: The weight of each of those.
        position: Its column of positions.
        exposure: How its rows count as impressions, if it has any.
        categorical: The attributes that were said to be labels.
        cold_items: How many of the `items` are not in the log, and have only attributes.
        placement: Of a relevance model that was given attributes.
        link: From a relevance model's scores to the probabilities of clicks, by which margins are multiplied.
    """

    format_version: int
    user: str
    item: str
    users: int
    items: int
    eta: float | None
    clip: float | None
    models: tuple[str, ...] = ()
    settings: ModelSettings | None = None
    incremental: bool = False
    candidates: bool = False
    clicked: ClickFilter | None = None
    accepted_columns: tuple[str, ...] = ()
    repeats: bool = False
    time: Feature | None = None
    weight: str | None = None
    event: str | None = None
    event_weights: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    position: str | None = None
    exposure: Exposure | None = None
    categorical: tuple[str, ...] = ()
    cold_items: int = 0
    placement: Placement | None = None
    link: ClickLink | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class StoredFactors(Factorization):
    """The content of one model's file. In a model of uplift, `items` is the shown tower.

    Attributes:
        known: A mask of the items that the model learned about.
        unshown: In a model of uplift, the unshown tower.
        trained: How many of the leading dense factors a night folds its clicks into. None is all.

    Raises:
        FloatingPointError: If a factor is not finite.
    """

    known: np.ndarray
    unshown: np.ndarray | None = None
    trained: int | None = None

    def __post_init__(self) -> None:
        if not all(map(spool.is_finite, self.arrays.values())):
            raise FloatingPointError("some factors are not finite")

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that it has, by name. A sparse factor is three: `sparse_users_data` and so on."""
        arrays = {
            name: np.asarray(value) for name, value in vars(self).items() if value is not None and name != "sparse"
        }
        for side, matrix in vars(self.sparse).items() if self.sparse else ():
            arrays |= {f"sparse_{side}_{part}": getattr(matrix, part) for part in CSR_PARTS}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> "StoredFactors":
        """Return the factors whose `arrays` these are."""
        if "trained" in arrays:
            arrays["trained"] = int(arrays["trained"])
        if "sparse_users_data" in arrays:
            users, items = (
                tuple(arrays.pop(f"sparse_{side}_{part}") for part in CSR_PARTS) for side in ("users", "items")
            )
            inner = len(items[-1]) - 1
            sides = csr_array(users, (len(arrays["users"]), inner)), csr_array(items, (inner, len(arrays["items"])))
            for side in sides:
                side.check_format()  # SciPy's compiled code trusts the indices
            arrays["sparse"] = SparseFactors(*sides)
        return cls(**arrays)


@dataclasses.dataclass(frozen=True)
class CandidateRecord:
    """One model that a search tried.

    Attributes:
        model: A label for people, with its hyperparameters.
        validation: Its score on the validation clicks, if there were any.
        seconds: How long it took.
    """

    model: str
    validation: float | None
    seconds: float


@dataclasses.dataclass(frozen=True)
class CorrectionRecord:
    """How the blend did on validation under one strength of the correction for popularity.

    Attributes:
        eta: The strength, as `--eta` gives it.
        ndcg: NDCG@10.
        margin: Half the 95% interval of its paired difference from the NDCG without a correction, if that is known.
        coverage: The share of the items that are in a validation user's list of 10 from the whole catalogue.
        tail_recall: Those lists' recall of relevant items outside the most clicked fifth, if there are any.
    """

    eta: float
    ndcg: float
    margin: float | None
    coverage: float
    tail_recall: float | None


@dataclasses.dataclass(frozen=True)
class SearchRecord:
    """How a run's model was chosen.

    Attributes:
        chosen: The winner's name.
        debiased: Whether it corrects for exposure.
        metric: The validation metric, in words.
        candidates: In the order in which they were tried.
        notes: Sentences on what was skipped.
        evidence: What the choice was made on: held-out "clicks", held-out "impressions" or the "unbiased" sample.
        eta: For `auto`, the strength of the correction for popularity, whether chosen or given.
        corrections: For `auto`, all the strengths that were measured, rising from 0. Empty without validation data.
        signals: For `auto`, whether each of "weights", "recency", "repeats" and "impressions" helped and was kept, of
            those that the log has.
        placement: How items and users without clicks are placed, if there are attributes.
        cold_items_p_value: How often the test's hidden items are ranked as well with their attributes shuffled.
    """

    chosen: str
    debiased: bool
    metric: str
    candidates: list[CandidateRecord]
    notes: list[str]
    evidence: Literal["clicks", "impressions", "unbiased"] = "clicks"
    eta: float | None = None
    corrections: list[CorrectionRecord] = dataclasses.field(default_factory=list)
    signals: dict[str, bool] = dataclasses.field(default_factory=dict)
    placement: Placement | None = None
    cold_items_p_value: float | None = None


def read_recs_card(folder: str) -> RecsModelCard:
    """Return the card of a prepared folder or a model folder."""
    path = storage.join(folder, CARD)
    if not storage.exists(path):
        raise UsageError(f"There is no recommendation model in {folder}. Make one with `liftline recs run`.")
    return from_json(RecsModelCard, storage.read(path), path)


def write_card(folder: str, card: RecsModelCard, models: Sequence[str]) -> None:
    """Write the card of a folder that holds these `models`, in today's format whichever it was read from."""
    card = dataclasses.replace(card, format_version=FORMAT_VERSION, models=tuple(models))
    storage.write(storage.join(folder, CARD), to_json(card))


def copy_ids(source: str, folder: str, with_attributes: bool = True) -> None:
    """Copy the files of user and item ids from one folder to another, and those of any attributes."""
    for name in (USERS, ITEMS):
        storage.copy_file(storage.join(source, name), storage.join(folder, name))
    for side in (USER, ITEM) if with_attributes else ():
        copy_attributes(source, folder, side)


def copy_attributes(source: str, folder: str, side: str) -> None:
    """Copy the files of the attributes of one `side`, "item" or "user", if `source` has them."""
    if storage.exists(storage.join(source, ATTRIBUTES.format(side))):
        for name in (ATTRIBUTES.format(side), FEATURES.format(side)):
            storage.copy_file(storage.join(source, name), storage.join(folder, name))


def read_shards(prepared: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield the arrays of each shard in a prepared folder, in the order of the shards' names."""
    folder = storage.join(prepared, SHARDS)
    names = sorted(name for name in storage.sizes(folder) if name.endswith(".npz"))
    return (from_npz(storage.read(storage.join(folder, name))) for name in names)


def read_given_propensities(folder: str) -> np.ndarray | None:
    """Return the propensity that the user gave for each item, or None if there were none."""
    with reading_file(folder, GIVEN_PROPENSITIES) as path:
        return from_npz(storage.read(path))["propensity"] if storage.exists(path) else None


def write_given_propensities(folder: str, propensities: np.ndarray | None) -> None:
    """Write the propensity that the user gave for each item, if she gave any."""
    if propensities is not None:
        storage.write(storage.join(folder, GIVEN_PROPENSITIES), to_npz(propensity=propensities))


def sample_half(sample: Mapping[str, np.ndarray], half: Split, shape: tuple[int, int]) -> tuple[csr_array, csr_array]:
    """Return the liked and the shown pairs in one half of the arrays of `UNBIASED`."""
    shown = sample["split"] == half
    liked = shown & sample["liked"]
    return (
        csr.from_pairs(sample["user"][liked], sample["item"][liked], shape),
        csr.from_pairs(sample["user"][shown], sample["item"][shown], shape),
    )


def read_sample_half(prepared: str, half: Split) -> tuple[csr_array, csr_array] | None:
    """Return the `sample_half` of a prepared folder, or None if it was given no sample of randomly shown items."""
    with reading_file(prepared, UNBIASED) as path:
        if not storage.exists(path):
            return None
        card = read_recs_card(prepared)
        return sample_half(from_npz(storage.read(path)), half, (card.users, card.items))


def read_factors(folder: str, model: str) -> StoredFactors:
    """Return the factors of one of a folder's models."""
    with reading_file(folder, f"{model}.npz") as path:
        return StoredFactors.from_arrays(_read_arrays(path))


def write_factors(folder: str, model: str, factors: StoredFactors) -> None:
    """Write the factors of one of a folder's models."""
    _write_arrays(storage.join(folder, f"{model}.npz"), factors.arrays)


def read_clicks(folder: str, name: str, card: RecsModelCard) -> csr_array:
    """Return the pairs in the file `name`, such as `SEEN`, as a users x items matrix."""
    with reading_file(folder, name) as path:
        arrays = _read_arrays(path)
        clicks = csr.from_indices(arrays["indptr"], arrays["items"], card.items)
        clicks.check_format()  # SciPy's compiled code trusts the indices
        spool.release(clicks.indices)
        return csr.with_values(clicks, arrays["gains"]) if "gains" in arrays else clicks


def write_clicks(folder: str, name: str, clicks: csr_array) -> None:
    """Write a set of pairs to the file `name`, as its CSR index arrays and any values."""
    gains = {} if clicks.dtype == bool else {"gains": clicks.data}
    _write_arrays(
        storage.join(folder, name), {"indptr": clicks.indptr.astype(np.int64), "items": clicks.indices} | gains
    )


def read_interactions(folder: str, card: RecsModelCard) -> Interactions:
    """Return all that a model folder holds of its log."""
    with reading_file(folder, INTERACTIONS) as path:
        if storage.exists(path):
            rows = _read_arrays(path)
            parts = (select(rows, block) for block in spool.blocks(len(rows[USER])))
            return Interactions.from_rows(parts, (card.users, card.items))
    return Interactions(read_clicks(folder, SEEN, card))


def write_interactions(folder: str, log: Interactions) -> None:
    """Write a model's log: its clicks as `SEEN`, and all its rows if it has more than those."""
    write_clicks(folder, SEEN, log.clicks)
    if log.columns:
        users = spool.concatenate(rows[USER] for rows in log.blocks())
        _write_arrays(storage.join(folder, INTERACTIONS), {USER: users, ITEM: log.pairs.indices, **log.columns})


def _write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file, without holding its content."""
    with storage.create(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            spool.release(array)


def _read_arrays(path: str) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file. Large ones are spooled, so only the parts in use take memory."""

    def read_member(member: IO[bytes]) -> np.ndarray:
        np.lib.format.read_magic(member)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        lengths = (block.stop - block.start for block in spool.blocks(math.prod(shape)))
        flat = spool.concatenate(np.frombuffer(bytearray(member.read(n * dtype.itemsize)), dtype, n) for n in lengths)
        return flat.reshape(shape, order="F" if is_fortran else "C")

    with storage.open_input(path) as file, zipfile.ZipFile(file) as archive:
        return {name.removesuffix(".npy"): read_member(archive.open(name)) for name in archive.namelist()}


@contextlib.contextmanager
def reading_file(folder: str, name: str) -> Iterator[str]:
    """Give the path of one of a folder's files, and turn the block's failure to read it into a `UsageError`."""
    path = storage.join(folder, name)
    try:
        yield path
    except (OSError, EOFError, ValueError, FloatingPointError, zipfile.BadZipFile) as error:
        if any(reason in str(error) for reason in DISK_FULL_REASONS):  # of the temporary folder, not this file's
            raise
        raise UsageError(f"{path} is missing or damaged ({error}). Train the model again.") from error
