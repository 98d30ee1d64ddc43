"""From the events of some users to their pairs, each with its arm and its outcome."""

import numpy as np

from liftline.errors import UsageError
from liftline.stats.logged_chances import of_showing
from liftline.stats.showings import LEFT_OUT, SHOWN, UNSHOWN, Pairs
from liftline.stats.sorting import run_starts
from liftline.stats.windows import Calendar, Purchases, matched_outcomes, own_outcomes
from liftline.transforms.incremental.events import EVENT, LOGGED, Event
from liftline.transforms.incremental.showing_plan import Plan
from liftline.transforms.recs.count_clicks import ITEM, TIME
from liftline.transforms.spill import KEY

Rows = dict[str, np.ndarray]


def showings_of(rows: Rows, plan: Plan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The user, item and time of each first showing with a whole window."""
    day = plan.moments(rows[TIME])
    kept = (rows[EVENT] == Event.SHOWN) & plan.has_window(day)
    return np.searchsorted(plan.users, rows[KEY][kept]), np.searchsorted(plan.items, rows[ITEM][kept]), day[kept]


def paired(rows: Rows, plan: Plan, calendar: Calendar) -> tuple[Pairs, dict[str, int]]:
    logged = not np.isnan(rows[LOGGED]).all()
    item = np.minimum(np.searchsorted(plan.items, rows[ITEM]), len(plan.items) - 1)
    keys = np.searchsorted(plan.users, rows[KEY]) << 32 | item
    known = np.flatnonzero(plan.items[item] == rows[ITEM])
    order = known[np.lexsort((rows[TIME][known], rows[EVENT][known] == Event.OUTCOME, keys[known]))]
    keys, event, day = keys[order], rows[EVENT][order], rows[TIME][order]
    first = run_starts(keys)  # of a candidate, its first draw; else its first outcome
    pair = np.repeat(np.arange(len(first)), np.diff(first, append=len(keys)))
    user, item = (keys[first] >> 32).astype(np.int32), keys[first].astype(np.int32)
    offered = event[first] != Event.OUTCOME
    chance = of_showing(rows[LOGGED][order[first]], event[first] == Event.SHOWN, plan.meaning)

    again = np.flatnonzero((event != Event.OUTCOME) & (np.diff(keys, prepend=-1) == 0))
    if (day[again] == day[first[pair[again]]]).any():
        raise UsageError(
            "SHOWN has a pair as both shown and held back, and no time tells which came first. "
            "Keep each pair's first draw, or give --time and --window."
        )
    day = plan.moments(day)
    start = day[first]
    unfinished = offered & ~plan.has_window(start)
    arm = np.where(event[first] == Event.SHOWN, SHOWN, UNSHOWN).astype(np.int8)
    arm[unfinished | (logged & ~((chance > 0) & (chance < 1)))] = LEFT_OUT

    bought = np.bincount(pair, event == Event.OUTCOME, len(first)) > 0
    outcomes = [bought, np.zeros(len(first))]
    if plan.window is not None:
        own, matched = (
            Purchases(pair[kept], user[pair[kept]], item[pair[kept]], day[kept])
            for kept in ((event == Event.OUTCOME) & each[pair] for each in (offered, ~offered & (arm == UNSHOWN)))
        )
        showings = user[arm == SHOWN], start[arm == SHOWN]
        outcomes = [
            own_outcomes(own, start, plan.window, before)
            + matched_outcomes(matched, showings, calendar, len(first), plan.window, before)
            for before in (False, True)
        ]
    outcome, earlier = (each.astype(np.float32) for each in outcomes)
    counts = {"unfinished_windows": unfinished.sum(), "drawn_again": len(again)}
    counts["held_back"] = (offered & (arm == UNSHOWN)).sum()
    period = np.where(arm == SHOWN, calendar.period(start), 0).astype(np.uint8)
    return Pairs(user, item, arm, bought, outcome, earlier, chance, period), counts
