"""Judge a model of showings on held-out pairs, by blocks of users."""

import dataclasses
import functools
from collections.abc import Iterator

import apache_beam as beam
import numpy as np
from apache_beam.utils.shared import Shared

from liftline import progress, storage
from liftline.schemas import click_files, showing_files
from liftline.schemas.showing_files import RANKINGS, UPLIFT
from liftline.stats.bins import rank_edges
from liftline.stats.caused import Contrast, ListSums, inverse_weights
from liftline.stats.clicks import Clicks
from liftline.stats.curve import CurveSums
from liftline.stats.exposure import Exposure
from liftline.stats.intervals import BUCKETS, buckets
from liftline.stats.showing_metrics import ShowingSums
from liftline.stats.showings import HELD_OUT_SHARE, LEFT_OUT, SHOWN, HeldOut, Pairs, sample_unlisted
from liftline.stats.sorting import run_starts
from liftline.transforms.recs.fits import Fits
from liftline.transforms.recs.recommender import Recommender
from liftline.transforms.sums import Summarise
from liftline.transforms.tables.read import Spread

BLOCK_PAIRS = 300_000  # those in the logs and those in the lists
DRAWS_A_SHOWING, FEWEST_DRAWS = 4, 16
CURVE_BINS, SAMPLED_SCORES = 100, 100_000
COMPARED_USERS = 10_000  # whose served lists are set beside the judged ones
HEAVIEST = 0.05  # the most of a list's figure that one pair may carry
ALMOST_ALWAYS = 0.02  # a pair less likely than this to go unshown counts for less


class JudgeShowings(beam.PTransform):
    """From the paths of prepared shards to `ShowingSums`. Models in `held_out` never saw the judging pairs."""

    def __init__(self, held_out: str, published: str, k: int) -> None:
        super().__init__()
        self._folders, self._k = (held_out, published), k

    def expand(self, paths: beam.PCollection) -> beam.PCollection:
        blocks = paths | "Blocks" >> beam.FlatMap(_blocks, self._k)
        return blocks | Spread() | beam.Values() | Summarise(_judge, self._folders, self._k, Shared())


def _blocks(path: str, k: int) -> Iterator[tuple[int, tuple[str, int, int]]]:
    users, pairs = np.unique(click_files.unpacked(storage.read(path))["user"], return_counts=True)
    for block in np.split(users, run_starts(np.cumsum(pairs + k) // BLOCK_PAIRS)[1:]):
        yield int(block[0]), (path, int(block[0]), int(block[-1]) + 1)


def _judge(block: tuple[str, int, int], folders: tuple[str, str], k: int, shared: Shared) -> ShowingSums:
    path, start, stop = block
    pairs = Pairs(**click_files.unpacked(storage.read(path)))
    sums = shared.acquire(lambda: Judge(Fits(folders[0]), Fits(folders[1]), k)).sums(
        pairs[slice(*np.searchsorted(pairs.user, [start, stop]))]
    )
    progress.advance(stop - start)
    return sums


@dataclasses.dataclass(eq=False)
class Judge:
    fits: Fits
    published: Fits
    k: int

    def __post_init__(self) -> None:
        self._exposure = Exposure(**self.fits.arrays(showing_files.EXPOSURE))
        self._probes, self._logged = self.fits.arrays(showing_files.PROBES), self.fits.card.candidates
        keys = self.fits.users.keys.to_numpy(), self.fits.items.keys.to_numpy()
        self._held_out, self._buckets = HeldOut.of(*keys), buckets(keys[0])
        self.k = min(self.k, self.fits.card.items)

    def sums(self, pairs: Pairs) -> ShowingSums:
        """`pairs` are all those of some users."""
        users, rows = np.unique(pairs.user), [pairs]
        stands_for = [np.ones(len(pairs))]
        if not self._logged:
            showings = np.bincount(np.searchsorted(users, pairs.user), pairs.arm == SHOWN).astype(np.int64)
            rng, draws = np.random.default_rng(users[0]), DRAWS_A_SHOWING * showings + FEWEST_DRAWS
            sample, weights = sample_unlisted(pairs, users, draws, self._exposure.showings, rng)
            rows, stands_for = [pairs, sample], [*stands_for, weights]
        judged = Pairs.joined(rows)
        kept = self._counts(judged)
        lists = {name: self._of_lists(name, users, pairs) for name in RANKINGS}
        return ShowingSums(lists, *self._of_showings(self._timed(judged[kept]), np.concatenate(stands_for)[kept]))

    def _of_lists(self, name: str, users: np.ndarray, pairs: Pairs) -> ListSums:
        """Judged lists leave nothing out, since what was bought is the very outcome that judges them."""
        user, item = self._lists(self.fits.model(name), users, seen=None)
        listed = pairs.at(user, item)
        listed = self._timed(listed[self._counts(listed)])
        published, few = self.published.model(click_files.PUBLISHED), users[users < COMPARED_USERS]
        bought = None if self._logged else self.published.seen.take(few)
        serving = published if name == UPLIFT else self.fits.model(name)
        served, whole = (self._lists(serving, few, seen) for seen in (bought, None))
        # Where an arm's chance is tiny, one lucky pair could decide the whole figure. Such pairs count for less, in
        # both arms alike, so that no effect can appear where there is none.
        chance, floor = self._propensity(listed), 1 / (HEAVIEST * HELD_OUT_SHARE * self.fits.card.users * self.k)
        overlap = np.minimum(np.minimum(chance, 1 - chance) / min(floor, HEAVIEST), 1)
        judged, weight = listed[listed.user < COMPARED_USERS], overlap[listed.user < COMPARED_USERS]

        def by_bucket(users: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(self._buckets[users], weights, BUCKETS)

        more = {
            "users": by_bucket(users),
            "places": by_bucket(user),
            "served_users": by_bucket(few),
            "served_uplift": by_bucket(served[0], published.scores(*served)),
            "whole_uplift": by_bucket(whole[0], published.scores(*whole)),
            "judged_pairs": by_bucket(judged.user, weight),
            "judged_uplift": by_bucket(judged.user, weight * published.scores(judged.user, judged.item)),
        }
        chances = self.fits.model(UPLIFT).chances(listed.user, listed.item)
        return ListSums.of(self._buckets[listed.user], listed.arm, listed.outcome, chance, chances, overlap, more)

    def _lists(self, model: Recommender, users: np.ndarray, seen: Clicks | None) -> tuple[np.ndarray, np.ndarray]:
        among = self.fits.candidates.take(users) if self._logged else None
        lists, _ = model.lists(users, self.k, seen, among=among)
        return users[np.nonzero(lists >= 0)[0]], lists[lists >= 0]

    def _of_showings(self, pairs: Pairs, stands_for: np.ndarray) -> tuple[dict[str, CurveSums], Contrast, np.ndarray]:
        """Each pair counts by its chance of being shown, so the figures are about the showings that were made."""
        chance = self._propensity(pairs)
        # A logged propensity near 1 is exact, so it counts in full for as long as no pair carries too much.
        floor = 1 / (HEAVIEST * HELD_OUT_SHARE * self._exposure.showings.sum()) if self._logged else ALMOST_ALWAYS
        overlap = np.minimum((1 - chance) / min(floor, ALMOST_ALWAYS), 1) * (chance > 0)
        shown = (pairs.arm == SHOWN) & self.fits.model(UPLIFT).known[pairs.item]
        covered, kept = np.array([overlap[shown].sum(), shown.sum()]), overlap > 0
        pairs, chance, bucket = pairs[kept], chance[kept], self._buckets[pairs.user[kept]]
        mass = (stands_for * overlap)[kept] * chance / HELD_OUT_SHARE
        inverse, curves = inverse_weights(pairs.arm, chance), {}
        for name in RANKINGS:
            score = self.fits.model(name).scores(pairs.user, pairs.item)
            curves[name] = CurveSums.of(self._edges[name], score, pairs.arm, pairs.outcome, bucket, mass, 1 / inverse)
        baseline = self.fits.model(UPLIFT).chances(pairs.user, pairs.item)[:, 0]
        taste, pattern = (
            np.einsum("pd,pd->p", self._probes[f"{name}_users"][pairs.user], self._probes[f"{name}_items"][pairs.item])
            for name in ("taste", "pattern")
        )
        columns = {"baseline": baseline, "error": pairs.outcome - baseline, "earlier": pairs.earlier}
        columns |= {"taste": taste, "pattern": pattern, "pattern_squared": pattern**2}
        share = chance if self._logged else self._exposure.share(pairs.user, pairs.item)
        columns |= {
            "outcome": pairs.outcome,
            "untimed": share / chance,
            "untimed_outcome": pairs.outcome * share / chance,
        }
        return curves, Contrast.of(bucket, pairs.arm, mass * inverse, **columns), covered

    def _counts(self, pairs: Pairs) -> np.ndarray:
        return np.asarray(self._held_out(pairs.user, pairs.item) & (pairs.arm != LEFT_OUT))

    def _timed(self, pairs: Pairs) -> Pairs:
        """With the outcomes of unshown pairs as plain means over their matched windows."""
        timing = np.where(self._logged | (pairs.arm == SHOWN), 1, self._exposure.timing(pairs.user, pairs.item))
        timing[timing == 0] = 1
        return dataclasses.replace(pairs, outcome=pairs.outcome / timing, earlier=pairs.earlier / timing)

    def _propensity(self, pairs: Pairs) -> np.ndarray:
        return pairs.logged.astype(np.float64) if self._logged else self._exposure(pairs.user, pairs.item)

    @functools.cached_property
    def _edges(self) -> dict[str, np.ndarray]:
        """From one fixed sample, so that every worker has the same."""
        rng, showings = np.random.default_rng(0), self._exposure.showings
        users = rng.integers(self.fits.card.users, size=SAMPLED_SCORES)
        items = rng.choice(len(showings), SAMPLED_SCORES, p=showings / showings.sum())
        return {name: rank_edges(self.fits.model(name).scores(users, items), CURVE_BINS) for name in RANKINGS}
