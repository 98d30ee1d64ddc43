"""Evaluate a run's models on the held-out pairs, and describe each item by the published one.

`HeldOutEvaluator` gives each held-out pair its propensity, its weights and the models' predictions. The estimators
that they go into, with their formulas, are in `liftline.stats.incremental.effects`.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from liftline import storage
from liftline.artifacts.click_files import PUBLISHED
from liftline.artifacts.impression_files import EXPOSURE, PROBES, RANKINGS, SPELLS, UPLIFT
from liftline.recs.recommender import ModelFolder, Recommender
from liftline.stats.common.bins import quantile_edges
from liftline.stats.common.intervals import JACKKNIFE_BUCKETS, jackknife_buckets
from liftline.stats.incremental.effects import MIN_UNSHOWN_PROBABILITY, ListEffectSums, WeightedArmSums, ips_weights
from liftline.stats.incremental.metrics import DrawSums, HeldOutSums
from liftline.stats.incremental.pairs import (
    HELD_OUT_SHARE,
    LEFT_OUT,
    SHOWN,
    UNSHOWN,
    HeldOutPairs,
    ImpressionPairs,
    expand_ranges,
    sample_absent_pairs,
)
from liftline.stats.incremental.propensity import ImpressionPropensity
from liftline.stats.uplift.curves import CurveSums

DRAWS_PER_IMPRESSION, MIN_DRAWS = 4, 16  # of absent pairs, for each user and period
CURVE_BINS, SAMPLED_SCORES = 100, 100_000
COMPARED_USERS = 10_000  # whose served lists are set beside the evaluated ones
MAX_PAIR_SHARE = 0.05  # the most of an estimate that one pair may carry
AVERAGED_USERS, CHUNK_PAIRS = 300, 200_000  # for the predictions by item


class UserPeriods(NamedTuple):
    """The periods in which users had candidates, sorted by user, with the number of those."""

    user: np.ndarray
    period: np.ndarray
    candidates: np.ndarray


class HeldOutEvaluator:
    """Sums up the held-out pairs of any block of users. A worker makes one, and uses it for all its blocks.

    Args:
        held_out: The models of all `RANKINGS` that never saw the held-out pairs, with the propensity model.
        published: The model that was refitted on all pairs.
        k: The length of a list.
    """

    def __init__(self, held_out: ModelFolder, published: ModelFolder, k: int) -> None:
        self._models, self._published, self._k = held_out, published, min(k, held_out.card.items)
        self._is_logged = held_out.card.candidates
        self._propensity_model = ImpressionPropensity(**held_out.arrays(EXPOSURE))
        self._is_timed = self._propensity_model.is_timed and not self._is_logged
        self._shown_users = shown_users(held_out)
        self._probes = held_out.arrays(PROBES)
        user_keys, item_keys = held_out.users.keys.to_numpy(), held_out.items.keys.to_numpy()
        has_spells = storage.exists(storage.join(held_out.folder, SPELLS))
        spells = held_out.arrays(SPELLS)["spells"] if has_spells else None
        self._is_held_out = HeldOutPairs.from_keys(user_keys, item_keys, spells)
        self._user_buckets = jackknife_buckets(user_keys)
        self._spell_buckets = None if spells is None else jackknife_buckets(spells)

    def sums(self, pairs: ImpressionPairs) -> dict[int, HeldOutSums]:
        """Return the sums for some users under each of the `_clusterings`, given all their stored pairs."""
        users, periods = np.unique(pairs.user), self._user_periods(pairs)
        lists = {ranking: self._list_sums(ranking, users, periods, pairs) for ranking in RANKINGS}
        draws = self._draw_sums(pairs[pairs.arm != LEFT_OUT]) if self._is_logged else None

        pairs, sampling_weight = self._with_absent_pairs(pairs, periods)
        is_evaluated = self._is_evaluated(pairs)
        pairs, sampling_weight = self._divide_out_timing(pairs[is_evaluated]), sampling_weight[is_evaluated]
        propensity = self._propensity(pairs)
        overlap = self._impression_overlap(propensity)
        is_impression = (pairs.arm == SHOWN) & self._models.model(UPLIFT).known[pairs.item]
        overlap_mass, n_impressions = float(overlap[is_impression].sum()), int(is_impression.sum())

        # A pair stands for as many impressions as it was expected to get, which makes the estimand the ATT.
        kept = overlap > 0
        pairs, propensity = pairs[kept], propensity[kept]
        mass = (sampling_weight * overlap)[kept] * propensity / HELD_OUT_SHARE
        ips, columns = ips_weights(pairs.arm, propensity), self._impression_columns(pairs, propensity)
        scores = {ranking: self._models.model(ranking).scores(pairs.user, pairs.item) for ranking in RANKINGS}
        return {
            clustering: HeldOutSums(
                lists={ranking: sums[clustering] for ranking, sums in lists.items()},
                curves={
                    ranking: CurveSums.from_rows(
                        edges, scores[ranking], pairs.arm, pairs.outcome, bucket, mass, 1 / ips
                    )
                    for ranking, edges in self._curve_edges.items()
                },
                impressions=WeightedArmSums.from_pairs(bucket, pairs.arm, mass * ips, **columns),
                overlap_mass=overlap_mass,
                n_impressions=n_impressions,
                draws=draws[clustering] if draws else None,
            )
            for clustering, bucket in enumerate(self._clusterings(pairs))
        }

    def _user_periods(self, pairs: ImpressionPairs) -> UserPeriods:
        is_candidate = pairs.arm != LEFT_OUT if self._is_logged else pairs.arm == SHOWN
        keys = pairs.user[is_candidate].astype(np.int64) << 16 | pairs.period[is_candidate]
        keys, counts = np.unique(keys, return_counts=True)
        return UserPeriods((keys >> 16).astype(np.int32), keys.astype(np.int16), counts)

    def _clusterings(self, pairs: ImpressionPairs) -> list[np.ndarray]:
        """Return each unit's jackknife bucket under each way to cluster, which are those of a `Panel`."""
        if self._spell_buckets is None:
            return [self._user_buckets[pairs.user]]
        return [self._spell_buckets[pairs.item, pairs.period], pairs.period.astype(np.int64) % JACKKNIFE_BUCKETS]

    def _draw_sums(self, draws: ImpressionPairs) -> list[DrawSums]:
        propensity = self._propensity(draws)
        weight = self._impression_overlap(propensity) * propensity * ips_weights(draws.arm, propensity)
        return [DrawSums.from_pairs(draws, bucket, weight) for bucket in self._clusterings(draws)]

    def _with_absent_pairs(self, pairs: ImpressionPairs, periods: UserPeriods) -> tuple[ImpressionPairs, np.ndarray]:
        """Add a sample of the pairs that are in neither log, and return each row's sampling weight too.

        A log of candidates gets none, since no other pair could have been shown.
        """
        if self._is_logged:
            return pairs, np.ones(len(pairs))
        draws = DRAWS_PER_IMPRESSION * periods.candidates + MIN_DRAWS
        rng = np.random.default_rng(self._shown_users.searchsorted(pairs.user[0]))
        absent, weights = sample_absent_pairs(
            pairs, periods.user, periods.period, draws, self._propensity_model.showings, rng, self._is_held_out
        )
        return ImpressionPairs.concatenate([pairs, absent]), np.concatenate([np.ones(len(pairs)), weights])

    def _impression_overlap(self, propensity: np.ndarray) -> np.ndarray:
        """Return overlap weights for the ATT: 1, falling to 0 as a pair's probability of going unshown does."""
        floor = MIN_UNSHOWN_PROBABILITY
        if self._is_logged:  # a logged propensity near 1 is exact, so it counts in full until one pair carries too much
            floor = min(1 / (MAX_PAIR_SHARE * HELD_OUT_SHARE * self._propensity_model.showings.sum()), floor)
        return np.asarray(np.minimum((1 - propensity) / floor, 1) * (propensity > 0))

    def _impression_columns(self, pairs: ImpressionPairs, propensity: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns for the effect of an impression, and for the balance statistics."""
        baseline = self._models.model(UPLIFT).probabilities(pairs.user, pairs.item)[:, UNSHOWN]
        untimed = self._propensity_model.class_share(pairs.user, pairs.item) if self._is_timed else propensity
        pattern = self._probe("pattern", pairs)
        return {
            "outcome": pairs.outcome,
            "baseline": baseline,
            "residual": pairs.outcome - baseline,
            "earlier": pairs.earlier,
            "taste": self._probe("taste", pairs),
            "pattern": pattern,
            "pattern_squared": pattern**2,
            "untimed": untimed / propensity,
            "untimed_outcome": pairs.outcome * untimed / propensity,
        }

    def _probe(self, name: str, pairs: ImpressionPairs) -> np.ndarray:
        """Return each pair's score by factors that impressions follow only if they were personalised."""
        users, items = self._probes[f"{name}_users"], self._probes[f"{name}_items"]
        return np.asarray(np.einsum("pd,pd->p", users[pairs.user], items[pairs.item]))

    def _list_sums(
        self, ranking: str, users: np.ndarray, periods: UserPeriods, pairs: ImpressionPairs
    ) -> list[ListEffectSums]:
        """Sum over one ranking's lists. Bought items stay in them, since buying is the outcome that evaluates them."""
        slot_users, slot_items = self._list_slots(self._models.model(ranking), users, exclude=None)
        slot, row = expand_ranges(*(np.searchsorted(periods.user, slot_users, side) for side in ("left", "right")))
        listed = pairs.lookup(slot_users[slot], slot_items[slot], periods.period[row])
        is_unit = ~np.isnan(listed.logged) if self._is_logged else True  # a candidate need not be one in every period
        listed = self._divide_out_timing(listed[self._is_evaluated(listed) & is_unit])
        propensity = self._propensity(listed)
        # Where an arm's propensity is tiny, one lucky pair could decide the whole estimate.
        floor = min(1 / (MAX_PAIR_SHARE * HELD_OUT_SHARE * len(self._shown_users) * self._k), MAX_PAIR_SHARE)
        overlap = np.minimum(np.minimum(propensity, 1 - propensity) / floor, 1)

        list_sums = {
            "users": self._sum_by_bucket(users),
            "slots": self._sum_by_bucket(slot_users),
            **self._serving_sums(ranking, users, listed, overlap),
        }
        predicted = self._models.model(UPLIFT).probabilities(listed.user, listed.item)
        return [
            ListEffectSums.from_pairs(bucket, listed.arm, listed.outcome, propensity, predicted, overlap, list_sums)
            for bucket in self._clusterings(listed)
        ]

    def _serving_sums(
        self, ranking: str, users: np.ndarray, listed: ImpressionPairs, overlap: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the sums for `ListEffectSums.serving_adjustment`, over the first `COMPARED_USERS` of the log."""
        published = self._published.model(PUBLISHED)
        serving = published if ranking == UPLIFT else self._models.model(ranking)
        users = users[self._shown_users.searchsorted(users) < COMPARED_USERS]
        is_compared = self._shown_users.searchsorted(listed.user) < COMPARED_USERS
        evaluated, overlap = listed[is_compared], overlap[is_compared]

        def predicted_uplift(exclude: csr_array | None) -> np.ndarray:
            slot_users, slot_items = self._list_slots(serving, users, exclude)
            return self._sum_by_bucket(slot_users, published.scores(slot_users, slot_items))

        lists_bought = self._is_logged or self._published.card.repeats
        evaluated_uplift = overlap * published.scores(evaluated.user, evaluated.item)
        return {
            "served_users": self._sum_by_bucket(users),
            "served_uplift": predicted_uplift(None if lists_bought else self._published.seen[users]),
            "unfiltered_uplift": predicted_uplift(None),
            "evaluated_pairs": self._sum_by_bucket(evaluated.user, overlap),
            "evaluated_uplift": self._sum_by_bucket(evaluated.user, evaluated_uplift),
        }

    def _list_slots(
        self, model: Recommender, users: np.ndarray, exclude: csr_array | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the user and the item of each filled slot in the users' lists."""
        among = self._models.candidates[users] if self._is_logged else None
        lists, _ = model.lists(users, self._k, exclude, among=among)
        return users[np.nonzero(lists >= 0)[0]], lists[lists >= 0]

    def _sum_by_bucket(self, users: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self._user_buckets[users], weights, JACKKNIFE_BUCKETS)

    def _is_evaluated(self, pairs: ImpressionPairs) -> np.ndarray:
        return np.asarray(self._is_held_out(pairs.user, pairs.item, pairs.period) & (pairs.arm != LEFT_OUT))

    def _divide_out_timing(self, pairs: ImpressionPairs) -> ImpressionPairs:
        """Return the pairs with `matched_outcomes` divided by the mean of their weights, which makes them rates."""
        if not self._is_timed:
            return pairs
        is_matched = np.flatnonzero((pairs.arm != SHOWN) & ((pairs.outcome > 0) | (pairs.earlier > 0)))
        timing = np.ones(len(pairs), np.float32)
        timing[is_matched] = self._propensity_model.timing(pairs.user[is_matched], pairs.item[is_matched])
        timing[timing == 0] = 1
        return dataclasses.replace(pairs, outcome=pairs.outcome / timing, earlier=pairs.earlier / timing)

    def _propensity(self, pairs: ImpressionPairs) -> np.ndarray:
        if self._is_logged:
            return pairs.logged.astype(np.float64)
        return self._propensity_model(pairs.user, pairs.item, pairs.period)

    @functools.cached_property
    def _curve_edges(self) -> dict[str, np.ndarray]:
        """The edges of each ranking's bins of scores. They come from one fixed sample, so all workers agree."""
        rng, impressions = np.random.default_rng(0), self._propensity_model.showings
        users = rng.choice(self._shown_users, SAMPLED_SCORES)
        items = rng.choice(len(impressions), SAMPLED_SCORES, p=impressions / impressions.sum())
        return {
            ranking: quantile_edges(self._models.model(ranking).scores(users, items), CURVE_BINS)
            for ranking in RANKINGS
        }


def shown_users(held_out: ModelFolder) -> np.ndarray:
    """Return the indices of the users with an impression that counts. A model also has those that attributes name."""
    return np.flatnonzero(held_out.arrays(EXPOSURE)["visits"].any(axis=1))


def predict_item_effects(published: ModelFolder, users: np.ndarray, impressions: np.ndarray) -> pa.Table:
    """Return each `item` with the users it was `shown` to, and its predicted `baseline` and `uplift`.

    The predictions are means over the first `users`, who are a random sample, since indices follow a hash. They are
    null for an item without an estimable effect.
    """
    model, n_items = published.model(PUBLISHED), published.card.items
    users = users[:AVERAGED_USERS]
    n_chunks = min(-(-len(users) * n_items // CHUNK_PAIRS), len(users))

    def sum_probabilities(chunk: np.ndarray) -> np.ndarray:
        probabilities = model.probabilities(chunk.repeat(n_items), np.tile(np.arange(n_items), len(chunk)))
        return np.asarray(probabilities.reshape(-1, n_items, 2).sum(axis=0))

    baseline, if_shown = np.asarray(sum(map(sum_probabilities, np.array_split(users, n_chunks)))).T / len(users)
    return pa.table(
        {
            "item": published.items.ids,
            "shown": impressions,
            "baseline": pa.array(baseline, mask=~model.known),
            "uplift": pa.array(if_shown - baseline, mask=~model.known),
        }
    )


def count_inestimable_items(
    published: ModelFolder, impressions: np.ndarray, users: int, only_bought: int
) -> dict[str, int]:
    """Count the items without an estimable effect, by the reason.

    `users` is the number of those in SHOWN, and `only_bought` that of the items which the model does not have at all.
    """
    is_inestimable = ~published.model(PUBLISHED).known
    to_everybody = int((is_inestimable & (2 * impressions > users)).sum())
    return {
        "items_shown_to_everybody": to_everybody,
        "items_shown_to_nobody": int((is_inestimable & (impressions == 0)).sum()) + only_bought,
        "items_not_comparable": int((is_inestimable & (impressions > 0)).sum()) - to_everybody,
    }
