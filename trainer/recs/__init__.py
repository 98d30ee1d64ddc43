"""Relevance models for click logs, and the blend of them that is the default.

    model.py           the interface, `RelevanceModel`, and the popularity baseline
    als.py             squared losses, by alternating least squares: WMF, Rel-MF, ExpoMF, and one for impressions
    logistic.py        exposure-mf and Rel-MF with log loss, on optimizer.py and gradients.py
    item_to_item.py    EASE and RP3beta, and the weighting of a user's history
    item_biases.py     trends, click rates and the correction for popularity
    repeats.py         which of her own items a user will click again
    blend.py           weighted sums of the others
    stacking.py        how a blend's weights are learned
    selection.py       the validation data, its metric, and paired comparisons
    search.py          what `auto` tries and keeps
    cold_start.py      places items and users without clicks, by their attributes
    cold_search.py     chooses the weights of that, and makes the tests on such items and users
    order.py           the numbering in which a model is fitted
    registry.py        models by name, and from stored settings
    task.py            from prepared shards to model folders

`linalg.py` and `blocks.py` hold the numerical parts that several models share, `cpu.py` and `gpu.py` run them, and
`memory.py` refuses what cannot fit.
"""
