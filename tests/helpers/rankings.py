"""Scores and lists of fitted recommenders, by brute force."""

import numpy as np


def all_scores(fit):
    dense = fit.users @ fit.items.T
    return dense + (fit.sparse.users @ fit.sparse.items).toarray() if fit.sparse else dense


def top_items(fit, k, seen=None):
    scores = all_scores(fit) if seen is None else np.where(seen.toarray(), -np.inf, all_scores(fit))
    return np.argsort(-scores, stable=True)[:, :k]
