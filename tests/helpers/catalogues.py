"""A shop whose clicks follow the attributes of its items and users, some of which have no clicks yet."""

import numpy as np
import pandas as pd

GENRES, ITEMS, USERS = 5, 400, 500
NEW_ITEMS, NEW_USERS = 360, 470  # the first ids without clicks


def clicks(seed=0, users=range(NEW_USERS), items=NEW_ITEMS, each=14):
    """An id's genre is its remainder, and nine of ten clicks are in the user's own."""
    rng = np.random.default_rng(seed)
    user = np.repeat(users, each)
    genre = np.where(rng.random(len(user)) < 0.9, user % GENRES, rng.integers(GENRES, size=len(user)))
    return pd.DataFrame({"user": user, "item": GENRES * rng.integers(items // GENRES, size=len(user)) + genre})


def item_table(items=ITEMS):
    item, rng = np.arange(items), np.random.default_rng(1)
    titles = [f"<b>Film</b> & no. {number}" for number in item]
    return pd.DataFrame(
        {"item": item, "title": titles, "genre": [f"g{n % GENRES}" for n in item], "price": rng.random(items)}
    )


def user_table(users=USERS):
    user = np.arange(users)
    return pd.DataFrame({"user": user, "age": 20 + 10 * (user % GENRES), "city": [f"secret{n % 7}" for n in user]})


def in_own_genre(lists):
    return (lists["user"].astype(int) % GENRES == lists["item"].astype(int) % GENRES).mean()
