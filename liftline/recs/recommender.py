"""Stored recommendation models, and the lists that they serve. Only very many lists on a GPU load TensorFlow.

A `ModelFolder` opens the files that `liftline.artifacts.click_files` describes, and gives a `Recommender` for each
model in them. Serving, evaluation and reports all ask that for lists and scores, by user and item index.
"""

import dataclasses
import functools
import threading

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from liftline import devices, storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import StoredFactors, read_recs_card, reading_file
from liftline.artifacts.serialization import from_npz
from liftline.artifacts.vocabulary import Vocabulary, id_keys, narrow_ids
from liftline.errors import UsageError
from liftline.ingest import values
from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import NUMPY, Backend
from liftline.stats.ranking.topk import MIN_SHORTLIST, TopKIndex, UpliftTopKIndex, top_scored
from liftline.trainer.recs import cpu, gpu

MAX_SCANNED_PAIRS = 10**9  # past which an incremental model lists from a shortlist
SHORTLIST_USERS, MAX_SHORTLIST_K = 4096, 200
PROBED_USERS = 256  # by whose lists the work of all is estimated


class Recommender:
    """One model. Users and items are given by index, and user -1 is unknown and gets the fallback factors.

    A pair's score is that of its `Factorization` or, if the model has an unshown tower, its uplift.

    Args:
        factors: The model's arrays.
        use_shortlist: Whether to search only the items that a sample of users needs, which is nearly exact.
    """

    def __init__(self, factors: StoredFactors, use_shortlist: bool = False) -> None:
        self.factors, self._use_shortlist = factors, use_shortlist
        self._indexes: dict[tuple[object, ...], TopKIndex] = {}
        self._lock = threading.Lock()

    @property
    def known(self) -> np.ndarray:
        """A mask of the items that the model learned about."""
        return self.factors.known

    def lists(
        self,
        users: np.ndarray,
        k: int,
        seen: csr_array | None,
        allowed: np.ndarray | None = None,
        margins: np.ndarray | None = None,
        among: csr_array | None = None,
        backend: Backend = NUMPY,
        threads: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's best `k` items and their scores, by [user, rank]. Short lists end in item -1.

        Args:
            users: Their indices.
            k: The length of a list.
            seen: The items to leave out, with a row for each of `users`.
            allowed: The indices of the items that may be listed, if not all.
            margins: For a model of uplift, what to multiply each item's by. An item with NaN is left out.
            among: Each user's own candidates, with a row for each of `users`. It does not bind unknown users.
            backend: Where to search the catalogue.
            threads: On how many, if not one for each core.
        """
        if among is None:
            factors, sparse = self.factors.user_factors(users), self.factors.sparse and self.factors.sparse.take(users)
            with cpu.one_blas_thread():
                index = self._index(k, allowed, margins, backend)
                return index.top(factors, k, seen, sparse=sparse, threads=threads or cpu.thread_count())

        rows, items = csr.row_indices(among), among.indices
        keep = self._listable(allowed, margins)[items]
        if seen is not None:
            keep &= ~csr.contains(seen, rows, items)
        scores = self.scores(users[rows[keep]], items[keep]) * (1 if margins is None else margins[items[keep]])
        lists, list_scores = top_scored(csr.filter_pairs(among, keep), scores, k)
        unknown = users < 0
        lists[unknown], list_scores[unknown] = self.lists(users[unknown], k, None, allowed, margins)
        return lists, list_scores

    def scores_per_list(self, k: int, allowed: np.ndarray | None, margins: np.ndarray | None) -> float:
        """Return about how many items' scores `lists` computes for a user."""
        return self._index(k, allowed, margins, NUMPY).mean_scanned(self.factors.users[:PROBED_USERS], k)

    def rank_shown(self, users: np.ndarray, shown: csr_array, k: int) -> np.ndarray:
        """Return the best `k` known items in each user's row of `shown`, which may have more items than the model."""
        known = np.pad(self.known, (0, shown.shape[1] - len(self.known)))
        shown = csr.filter_pairs(shown, known[shown.indices])
        return top_scored(shown, self.scores(users[csr.row_indices(shown)], shown.indices), k)[0]

    def scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score of each pair `(users[p], items[p])`."""
        if self.factors.unshown is None:
            return self.factors.scores(users, items)
        return np.diff(self.probabilities(users, items))[:, 0]

    def probabilities(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return a model of uplift's probabilities of an outcome by [pair, arm]: unshown, then shown."""
        assert self.factors.unshown is not None
        user_factors, towers = self.factors.user_factors(users), (self.factors.unshown, self.factors.items)
        logits = [np.einsum("pd,pd->p", user_factors, tower[items]) for tower in towers]
        return np.asarray(np.exp(-np.logaddexp(0, -np.stack(logits, axis=1, dtype=np.float64))))

    def _index(self, k: int, allowed: np.ndarray | None, margins: np.ndarray | None, backend: Backend) -> TopKIndex:
        """Return the index for such lists, which is built once for all blocks of users."""
        key = k, backend.on_gpu, *(None if array is None else array.tobytes() for array in (allowed, margins))
        with self._lock:
            if key not in self._indexes:
                index = self._build_index(allowed, margins, backend)
                if self._use_shortlist and len(index) > MIN_SHORTLIST and k <= MAX_SHORTLIST_K:
                    # Users are numbered by hash, so the first are a random few.
                    shortlist = index.shortlist(self.factors.users[:SHORTLIST_USERS], k)
                    index = self._build_index(shortlist, margins, backend)
                self._indexes[key] = index
            return self._indexes[key]

    def _build_index(self, allowed: np.ndarray | None, margins: np.ndarray | None, backend: Backend) -> TopKIndex:
        if self.factors.unshown is None:
            return TopKIndex(self.factors.items, self.known if allowed is None else allowed, backend)
        return UpliftTopKIndex(
            self.factors.items, self.factors.unshown, self._listable(allowed, margins), margins, backend
        )

    def _listable(self, allowed: np.ndarray | None, margins: np.ndarray | None) -> np.ndarray:
        """Return a mask of the items that are known, allowed, and have a margin if any do."""
        listable = self.known if allowed is None else self.known & np.isin(np.arange(len(self.known)), allowed)
        return listable if margins is None else listable & ~np.isnan(margins)


class ModelFolder:
    """A folder of models that share their ids, or a prepared folder. Each file is read when it is first needed.

    Attributes:
        folder: Its path.
        card: Its `RecsModelCard`.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.card = folder, read_recs_card(folder)
        self._models: dict[str, Recommender] = {}

    def model(self, name: str) -> Recommender:
        """Return one of the models that the card names."""
        if name not in self._models:
            self._models[name] = self._load(name)
        return self._models[name]

    @functools.cached_property
    def users(self) -> Vocabulary:
        """The users' ids."""
        with reading_file(self.folder, click_files.USERS) as path:
            return Vocabulary.read(path)

    @functools.cached_property
    def items(self) -> Vocabulary:
        """The items' ids."""
        with reading_file(self.folder, click_files.ITEMS) as path:
            return Vocabulary.read(path)

    @functools.cached_property
    def seen(self) -> csr_array:
        """The pairs to leave out of lists: those that were clicked, or in an incremental run bought."""
        return click_files.read_clicks(self.folder, click_files.SEEN, self.card)

    @functools.cached_property
    def held_out(self) -> csr_array:
        """The test clicks. Only a folder of held-out models has them."""
        return click_files.read_clicks(self.folder, click_files.TEST_CLICKS, self.card)

    @functools.cached_property
    def held_out_impressions(self) -> csr_array | None:
        """The test's impressions, if this is the folder of held-out models of a log of impressions."""
        if not storage.exists(storage.join(self.folder, click_files.TEST_IMPRESSIONS)):
            return None
        return click_files.read_clicks(self.folder, click_files.TEST_IMPRESSIONS, self.card)

    @functools.cached_property
    def candidates(self) -> csr_array:
        """The pairs that a log of candidates covers, if the card says that it was one."""
        return click_files.read_clicks(self.folder, click_files.CANDIDATES, self.card)

    @property
    def clickers(self) -> np.ndarray:
        """How many users clicked each item: in the whole log, but beside held-out models in the training clicks."""
        return self.arrays(click_files.CLICKERS)["clickers"]

    @property
    def given_propensities(self) -> np.ndarray | None:
        """The propensity that the user gave for each item, if any."""
        return click_files.read_given_propensities(self.folder)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays in one of the folder's .npz files."""
        with reading_file(self.folder, name) as path:
            return from_npz(storage.read(path))

    def _load(self, name: str) -> Recommender:
        # Norms rule out no item for an incremental model, so only a shortlist keeps a large one's time linear.
        use_shortlist = self.card.incremental and self.card.users * self.card.items > MAX_SCANNED_PAIRS
        return Recommender(click_files.read_factors(self.folder, name), use_shortlist)


SOURCES = pa.array(["model", "fallback"])


@dataclasses.dataclass(frozen=True)
class ListRequest:
    """Which lists to make.

    Attributes:
        model: The path of the model folder.
        k: The length of a list.
        include_seen: Whether to list items that the user has clicked or bought, too.
        margins: For a model of uplift, the path of an .npz file with each item's `margin`.
        any_item: For a model of logged candidates, whether to list items beyond each user's own.
    """

    model: str
    k: int
    include_seen: bool = False
    margins: str | None = None
    any_item: bool = False


@dataclasses.dataclass(frozen=True)
class ListBatch:
    """The lists of some users.

    Attributes:
        rows: `user`, `rank` (from 1), `item`, `score` and `source`, which is "fallback" for an unknown user.
        counts: `users_served`, `fallback_users`, `short_lists`, and the rows as `listed`.
    """

    rows: pa.RecordBatch
    counts: dict[str, int]


class ListMaker:
    """Makes the lists of a request with the published model, block of users by block.

    Args:
        request: Which lists to make.
        item_ids: The items that may be listed, if not all. Those that the model does not know are left out.
    """

    def __init__(self, request: ListRequest, item_ids: pa.Array | None = None) -> None:
        folder = ModelFolder(request.model)
        self._request, self._users, self._items = request, folder.users, folder.items
        self._model, self._k = folder.model(click_files.PUBLISHED), min(request.k, folder.card.items)
        self._seen = None if request.include_seen or folder.card.repeats else folder.seen
        self._candidates = folder.candidates if folder.card.candidates and not request.any_item else None
        self._allowed = None if item_ids is None else self._known_items(item_ids)
        self._margins = from_npz(storage.read(request.margins))["margin"] if request.margins else None

    def suits_gpu(self, n_users: int) -> bool:
        """Return whether the lists of so many users are enough work for a GPU."""
        n_items, n_factors = self._model.factors.items.shape
        if self._candidates is not None or not gpu.suits_lists(n_users * n_items, n_factors):
            return False
        return gpu.suits_lists(n_users * self._scores_per_list, n_factors)

    @functools.cached_property
    def _scores_per_list(self) -> float:
        return self._model.scores_per_list(self._k, self._allowed, self._margins)

    def make_lists(self, user_ids: pa.Array, all_users: int = 0, threads: int | None = None) -> ListBatch:
        """Return the lists of these users, who must be distinct. Several threads may call it at once.

        Args:
            user_ids: Their ids.
            all_users: How many users the whole job serves. For very many, any GPU is used.
            threads: On how many to search, if not one for each core.
        """
        users, request = self._users.indices(values.to_keys(user_ids)), self._request
        seen, among = (
            None if pairs is None else csr.take_rows(pairs, users) for pairs in (self._seen, self._candidates)
        )
        backend = gpu.choose_backend(devices.may_have_gpu() and self.suits_gpu(all_users))
        lists, scores = self._model.lists(users, self._k, seen, self._allowed, self._margins, among, backend, threads)

        filled, unknown = lists >= 0, users < 0
        row, rank = np.nonzero(filled)
        rows = {
            "user": user_ids.take(row),
            "rank": (rank + 1).astype(np.int32),
            "item": narrow_ids(self._items.ids.take(lists[filled])),
            "score": scores[filled],
            "source": pa.DictionaryArray.from_arrays(unknown.astype(np.int8)[row], SOURCES),
        }
        counts = {
            "users_served": len(users),
            "fallback_users": int(unknown.sum()),
            "short_lists": int((filled.sum(axis=1) < request.k).sum()),
            "listed": len(row),
        }
        return ListBatch(pa.record_batch(rows), counts)

    def _known_items(self, item_ids: pa.Array) -> np.ndarray:
        """Return the indices of those items that the model knows, or stop if there are none."""
        indices = self._items.indices(id_keys(item_ids))
        if not (indices >= 0).any():
            example = self._items.ids[0].as_py()
            raise UsageError(
                f"The model knows none of the {len(item_ids):,} items given. Its ids are like {example!r}."
            )
        return np.asarray(indices[indices >= 0])
