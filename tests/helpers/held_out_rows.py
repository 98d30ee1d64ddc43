"""Held-out rows with a known effect, as a run stores them."""

import numpy as np

from liftline.aggregates import HashSample

LABELS = ("none", "mail")


def held_out_sample(random, columns, effect, *, direction=1, baseline=0.0, cluster_size=1, stored=None):
    """A trial of one arm, whose model knows the `effect` and the `baseline`. `columns` are the user's."""
    rows, clusters = len(effect), np.arange(len(effect)) // cluster_size
    unit, treated = random.integers(2**58, size=rows)[clusters], (random.random(rows) < 0.5)[clusters]
    noise = random.normal(size=rows) + (random.normal(0, 0.5, rows)[clusters] if cluster_size > 1 else 0)
    baseline = np.broadcast_to(baseline, rows).astype(float)
    table = {
        "unit": unit,
        "arm": np.take(LABELS, treated),
        "outcome": baseline + effect * treated + noise,
        "uplift_mail": direction * effect,
        "baseline": baseline,
        "robust_0": baseline + 2 * noise * ~treated,
        "robust_1": baseline + effect + 2 * noise * treated,
        **{f"column_{name}": column for name, column in columns.items()},
        **(stored or {}),
    }
    return HashSample.from_columns(table, np.arange(rows), rows)
