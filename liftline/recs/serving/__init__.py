"""Serve a stored recommender, in a batch job or in the caller's own process.

    ranker.py      the one ranking function, which applies all rules. It takes users and items by index
    sessions.py    a user's factors from clicks that the model has not seen, and without each of her clicks
    caps.py        at most so many items with one value of an attribute
    similar.py     the similarities of items, as a model that the same function ranks
    model.py       a model folder with all of those
    loaded.py      what `liftline.recs.load` returns
    lists.py       what a batch job calls: blocks of ids in, and Arrow rows and counts out
    pairs.py       a batch job's tables of candidates, exclusions and history
    spellings.py   ids that have lost their leading zeros or their letter case
    export.py      vectors for a vector store
    settings.py    the commands' options

None of them loads Beam.
"""
