"""Stored recommendation models, and the lists that they serve.

A `ModelFolder` opens the files that `liftline.artifacts.click_files` describes, and gives a `Recommender` for each
model in them. Serving, evaluation and reports all ask that for lists and scores, by user and item index. Business
rules and new sessions are the work of `liftline.recs.serving`.
"""

import collections
import functools
import threading

import numpy as np
from scipy.sparse import csr_array

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.click_files import StoredFactors, read_recs_card, reading_file
from liftline.artifacts.serialization import from_npz
from liftline.artifacts.vocabulary import Vocabulary
from liftline.stats.ranking import csr
from liftline.stats.ranking.backend import NUMPY, Backend
from liftline.stats.ranking.topk import MIN_SHORTLIST, TopKIndex, UpliftTopKIndex, top_scored
from liftline.trainer.recs import cpu

MAX_SCANNED_PAIRS = 10**9  # past which an incremental model lists from a shortlist
SHORTLIST_USERS, MAX_SHORTLIST_K = 4096, 200
PROBED_USERS = 256  # by whose lists the work of all is estimated
MAX_INDEXES = 4  # that a model keeps, each with a copy of the item factors


class Recommender:
    """One model. Users and items are given by index, and user -1 is unknown and gets the fallback factors.

    A pair's score is that of its `Factorization` or, if the model has an unshown tower, its uplift.

    Args:
        factors: The model's arrays.
        use_shortlist: Whether to search only the items that a sample of users needs, which is nearly exact.
    """

    def __init__(self, factors: StoredFactors, use_shortlist: bool = False) -> None:
        self.factors, self.use_shortlist = factors, use_shortlist
        self._indexes: collections.OrderedDict[tuple[object, ...], TopKIndex] = collections.OrderedDict()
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
            among: Each user's own candidates, with a row for each of `users`.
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
        return top_scored(csr.filter_pairs(among, keep), scores, k)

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
                if self.use_shortlist and len(index) > MIN_SHORTLIST and k <= MAX_SHORTLIST_K:
                    # Users are numbered by hash, so the first are a random few.
                    shortlist = index.shortlist(self.factors.users[:SHORTLIST_USERS], k)
                    index = self._build_index(shortlist, margins, backend)
                self._indexes[key] = index
                if len(self._indexes) > MAX_INDEXES:
                    self._indexes.popitem(last=False)
            self._indexes.move_to_end(key)
            return self._indexes[key]

    def _build_index(self, allowed: np.ndarray | None, margins: np.ndarray | None, backend: Backend) -> TopKIndex:
        if self.factors.unshown is None:
            return TopKIndex(self.factors.items, self._listable(allowed, None), backend)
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
