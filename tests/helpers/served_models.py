"""Model folders of every kind, written without a job, and a slow reference for the lists that they serve."""

import collections
import functools

import numpy as np
import pyarrow as pa
from scipy.special import expit, softmax

from liftline import storage
from liftline.artifacts import click_files
from liftline.artifacts.attribute_files import ITEM_ATTRIBUTES
from liftline.artifacts.click_files import RecsModelCard, StoredFactors
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.artifacts.vocabulary import Vocabulary
from liftline.ingest.features import Feature, Kind
from liftline.stats.ranking import csr
from liftline.stats.ranking.calibration import held_out_link
from liftline.stats.ranking.interactions import Interactions
from liftline.trainer.recs.als import WMF
from liftline.trainer.recs.blend import Blend
from liftline.trainer.recs.item_biases import Trend
from liftline.trainer.recs.item_to_item import EASE, RP3Beta
from liftline.trainer.recs.model import Popularity
from liftline.trainer.recs.repeats import Repurchase

N_USERS, N_ITEMS, N_GENRES = 400, 150, 5
USERS, ITEMS = list(range(1000, 1000 + N_USERS)), [f"sku{item}" for item in range(N_ITEMS)]
GENRES = np.arange(N_ITEMS) % N_GENRES
ATTRIBUTES = {
    "genre": [f"g{genre}" for genre in GENRES],
    "brand": [None if item % 11 == 0 else item % 7 for item in range(N_ITEMS)],
    "tags": [[f"t{tag}" for tag in {item % 4, item % 9}] if item % 13 else [] for item in range(N_ITEMS)],
    "rare": ["yes" if item == 77 else "no" for item in range(N_ITEMS)],
}
MODELS = {
    "popularity": Popularity(),
    "wmf": WMF(factors=8, tolerance=0.01),
    "ease": EASE(neighbours=40),
    "blend": Blend((Popularity(), WMF(factors=8), EASE(neighbours=40), RP3Beta(neighbours=20)), (0.1, 0.5, 0.3, 0.1)),
    "repeats": Blend(
        (WMF(factors=8), EASE(recency=0.5, strength=0.5), Trend(), Repurchase(user_rate=0.3, too_soon=0.2)),
        (0.5, 0.5, 0.3, 1.0),
    ),
}
KINDS = [*MODELS, "uplift", "logged"]


@functools.cache
def simulate(seed=0):
    """Return each user's probability of each item being her next click, and the rows of a log that follows it."""
    rng = np.random.default_rng(seed)
    truth = softmax(rng.normal(0, 1.5, (N_USERS, N_GENRES))[:, GENRES] + rng.normal(0, 0.7, N_ITEMS), axis=1)
    user = np.arange(N_USERS).repeat(rng.integers(3, 40, N_USERS))
    item = (truth.cumsum(axis=1)[user] < rng.random((len(user), 1))).sum(axis=1).clip(max=N_ITEMS - 1)
    time, weight = rng.uniform(0, 100, len(user)), rng.uniform(1, 5, len(user)).astype(np.float32)
    count = np.ones(len(user), np.int32)
    return truth, {"user": user, "item": item, "count": count, "first": time, "last": time, "weight": weight}


def write_model(folder, kind, seed=0):
    """Write a model folder of one of the `KINDS`, and return its factors."""
    folder, shape, rows = str(folder), (N_USERS, N_ITEMS), simulate(seed)[1]
    log = Interactions.from_rows([rows if kind == "repeats" else {"user": rows["user"], "item": rows["item"]}], shape)
    known = np.arange(N_ITEMS) != N_ITEMS - 1
    if model := MODELS.get(kind):
        fit = model.fit(log)
        factors = StoredFactors(fit.users, fit.items, fit.fallback, known, trained=fit.trained, sparse=fit.sparse)
        chances, left_out = simulate(seed)[0], None if kind == "repeats" else log.clicks
        later = csr.from_pairs(*(np.random.default_rng(seed + 1).random(shape) < 5 * chances).nonzero(), shape)
        link = held_out_link(fit, later if left_out is None else later > left_out, left_out)
        options = {"settings": model.to_settings(), "link": link}
        options |= {"repeats": True, "time": Feature("day", Kind.NUMBER)} if kind == "repeats" else {}
    else:
        fit, rng = MODELS["wmf"].fit(log), np.random.default_rng(seed)
        unshown = fit.items * rng.uniform(0, 1.5, (N_ITEMS, 1)).astype(np.float32)
        factors = StoredFactors(3 * fit.users, fit.items, 3 * fit.fallback, known, unshown)
        options = {"incremental": True, "candidates": kind == "logged"}
        click_files.write_clicks(
            folder, click_files.CANDIDATES, csr.from_pairs(*(rng.random(shape) < 0.3).nonzero(), shape)
        )
    Vocabulary(pa.array(USERS)).write(storage.join(folder, click_files.USERS))
    Vocabulary(pa.array(ITEMS)).write(storage.join(folder, click_files.ITEMS))
    storage.write_parquet(storage.join(folder, ITEM_ATTRIBUTES), pa.table({"id": ITEMS, **ATTRIBUTES}))
    click_files.write_factors(folder, click_files.PUBLISHED, factors)
    click_files.write_interactions(folder, log)
    card = RecsModelCard(FORMAT_VERSION, "user", "item", *shape, None, None, **options)
    click_files.write_card(folder, card, [click_files.PUBLISHED])
    return factors


def all_scores(factors):
    """Return the scores by [user, item], with the fallback as the last user."""
    users = np.vstack([factors.users, factors.fallback]).astype(float)
    scores = users @ factors.items.T
    if factors.sparse:
        scores[:-1] += factors.sparse.users.toarray() @ factors.sparse.items.toarray()
    return scores if factors.unshown is None else expit(scores) - expit(users @ factors.unshown.T)


def greedy_list(ordered, k, caps):
    """Go down all the items, which are indices, and take each that breaks none of the caps."""
    counts, listed = collections.Counter(), []
    for item in ordered:
        values = {name: ATTRIBUTES[name][item] for name in caps}
        groups = [
            (name, one) for name, value in values.items() for one in (value or [None] if name == "tags" else [value])
        ]
        if len(listed) < k and all(counts[group] < caps[group[0]] for group in groups):
            listed.append(item)
            counts.update(groups)
    return listed
