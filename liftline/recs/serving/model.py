"""A folder's published model, with all that serving it needs."""

import functools
import numbers
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from scipy.sparse import eye_array

from liftline.artifacts import click_files
from liftline.artifacts.attribute_files import read_item_attributes
from liftline.errors import UsageError
from liftline.ingest.formats.names import ColumnMatcher
from liftline.recs.recommender import ModelFolder, Recommender
from liftline.recs.serving.caps import Caps, Groups
from liftline.recs.serving.ranker import Ranker
from liftline.recs.serving.sessions import Sessions, reads_log
from liftline.recs.serving.similar import item_similarities
from liftline.stats.ranking.interactions import Interactions


class PublishedModel(ModelFolder):
    """A model folder that is served. Each file is read, and each part is built, when it is first needed."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._groups: dict[str, Groups] = {}  # at most one for each column of the attributes

    @functools.cached_property
    def ranker(self) -> Ranker:
        """Ranks items for users."""
        model, card = self.model(click_files.PUBLISHED), self.card

        def sessions() -> Sessions:
            log = click_files.read_interactions(self.folder, card) if reads_log(card.settings) else None
            return Sessions(model.factors, log or Interactions(self.seen), card.settings)

        logged = self.candidates if card.candidates else None
        return Ranker(model, self.seen, sessions, card.repeats, logged, card.link)

    @functools.cached_property
    def item_ranker(self) -> Ranker:
        """Ranks items by their similarity to another, which takes the place of the user and has seen only itself."""
        factors = item_similarities(self.ranker.model.factors, self.seen)
        itself = eye_array(self.card.items, dtype=bool, format="csr")
        return Ranker(Recommender(factors), itself, lambda: Sessions(factors, Interactions(itself)))

    @functools.cached_property
    def attributes(self) -> pa.Table | None:
        """The items' raw attributes, if the run was given any."""
        return read_item_attributes(self.folder)

    def caps(self, limits: Iterable[tuple[str, int]]) -> Caps | None:
        """Return the caps with these columns and limits, or None if there are none."""
        caps: list[tuple[Groups, int]] = []
        for name, limit in limits:
            if not isinstance(limit, numbers.Integral) or limit < 1:
                raise UsageError(f"The cap on {name!r} is {limit!r}, but it must be a whole number of at least 1.")
            caps.append((self._groups.get(name) or self._group_by(name), int(limit)))
        return Caps(caps) if caps else None

    def item_mask(self, indices: np.ndarray) -> np.ndarray:
        """Return a mask of the items with these indices, of which -1 is an unknown one."""
        mask = np.zeros(self.card.items, bool)
        mask[indices[indices >= 0]] = True
        return mask

    def _group_by(self, name: str) -> Groups:
        if self.attributes is None:
            raise UsageError(f"Cannot cap {name!r}: the model has no item attributes. Train it with --item-features.")
        column = ColumnMatcher(self.attributes.column_names).resolve(name, "The model's table of item attributes")
        if column not in self._groups:
            self._groups[column] = Groups.from_column(column, self.attributes[column].combine_chunks())
        return self._groups[column]
