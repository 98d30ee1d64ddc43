"""A folder of stored recommendation models."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator

import numpy as np

from liftline import storage
from liftline.errors import UsageError
from liftline.schemas import click_files
from liftline.schemas.click_files import ClickCard
from liftline.stats.clicks import Clicks
from liftline.stored import from_json
from liftline.transforms.recs.ids import Vocabulary
from liftline.transforms.recs.recommender import Recommender


def read_click_card(folder: str) -> ClickCard:
    path = storage.join(folder, click_files.CARD)
    if not storage.exists(path):
        raise UsageError(f"There is no recommendation model in {folder}. Make one with `liftline recs run`.")
    return from_json(ClickCard, storage.read(path), path)


class Fits:
    """A folder of models that share their ids. Each file is read when it is first needed."""

    def __init__(self, folder: str) -> None:
        self.card, self.folder = read_click_card(folder), folder
        self.model = functools.cache(self._model)

    @functools.cached_property
    def users(self) -> Vocabulary:
        with self._file(click_files.USERS) as path:
            return Vocabulary.read(path)

    @functools.cached_property
    def items(self) -> Vocabulary:
        with self._file(click_files.ITEMS) as path:
            return Vocabulary.read(path)

    @functools.cached_property
    def seen(self) -> Clicks:
        return self._clicks(click_files.SEEN)

    @functools.cached_property
    def held_out(self) -> Clicks:
        return self._clicks(click_files.HELD_OUT)

    @functools.cached_property
    def candidates(self) -> Clicks:
        return self._clicks(click_files.CANDIDATES)

    @property
    def clickers(self) -> np.ndarray:
        return self.arrays(click_files.CLICKERS)["clickers"]

    @property
    def given_propensities(self) -> np.ndarray | None:
        with self._file(click_files.GIVEN) as path:
            return click_files.unpacked(storage.read(path))["propensity"] if storage.exists(path) else None

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with self._file(name) as path:
            return click_files.unpacked(storage.read(path))

    def _clicks(self, name: str) -> Clicks:
        with self._file(name) as path:
            return click_files.unpacked_clicks(storage.read(path), self.card)

    def _model(self, name: str) -> Recommender:
        with self._file(f"{name}.npz") as path:
            return Recommender(**click_files.unpacked(storage.read(path)), shortlisted=self.card.incremental)

    @contextlib.contextmanager
    def _file(self, name: str) -> Iterator[str]:
        path = storage.join(self.folder, name)
        try:
            yield path
        except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is missing or damaged ({error}). Train the model again.") from error
