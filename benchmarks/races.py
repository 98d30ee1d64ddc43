"""Liftline and its peers on the same files. A race gives the time, memory and quality of each contender."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from measure import LIFTLINE, PEERS, Measured, apart, measure

OURS = "Liftline"
TRIAL = ("--treatment", "treatment", "--control", "0", "--outcome", "visit")
LOG = ("--user", "user", "--item", "item")
K = 50
UPLIFT_PEERS = {"LightGBM T-learner": "t_learner.py", "reference two-tower": "two_tower.py"}


class Track(NamedTuple):
    """One round's folder and seed. A later race uses the models that an earlier one left there."""

    folder: Path
    seed: int
    peers: str  # their interpreter

    def input(self, name: str, maker: str, *given: object) -> Path:
        if not (path := self.folder / f"{name}.parquet").exists():
            apart(f"inputs.{maker}", path, self.seed, *given)
        return path

    def ours(self, *words: object, out: str) -> tuple[Measured, Path]:
        return measure(*LIFTLINE, *words, "--out", self.folder / out, "--overwrite"), self.folder / out

    def peer(self, script: str, *words: object) -> tuple[Measured, Path]:
        """The script's last argument is the file for its results."""
        return measure(self.peers, PEERS / script, *words, self.folder / "theirs"), self.folder / "theirs"


Entries = dict[str, tuple[Measured, float]]


def judged(ran: tuple[Measured, Path], inside: str, judge: str, *given: object) -> tuple[Measured, float]:
    return ran[0], apart(f"quality.{judge}", ran[1] / inside, *given)


def uplift_run(track: Track) -> Entries:
    data = track.input("trial", "trial", 14_000_000)
    ran = track.ours("uplift", "run", data, *TRIAL, "--features", "f*", out="uplift")
    entries = {OURS: judged(ran, "scores", "effect_error", data)} | _uplift_peers(track, "run", data)
    fitted = track.peer("t_learner.py", "fit", data, track.folder / "fitted")
    return entries | {"LightGBM T-learner that scores only 1M": judged(fitted, "", "effect_error", data)}


def uplift_score(track: Track) -> Entries:
    data = track.input("customers", "trial", 50_000_000)
    ran = track.ours("uplift", "score", track.folder / "uplift", data, out="scored")
    return {OURS: judged(ran, "scores", "effect_error", data)} | _uplift_peers(track, "score", data)


def _uplift_peers(track: Track, verb: str, data: Path) -> Entries:
    return {
        name: judged(track.peer(script, verb, data, track.folder / Path(script).stem), "", "effect_error", data)
        for name, script in UPLIFT_PEERS.items()
    }


def uplift_evaluate(track: Track) -> Entries:
    data, large = (track.input(f"scored-{rows}", "scored_trial", rows) for rows in (14_000_000, 140_000_000))
    ours = (
        track.ours("uplift", "evaluate", each, *TRIAL, "--score", "score", out="evaluated") for each in (data, large)
    )
    return {
        OURS: judged(next(ours), "metrics.csv", "interval_width"),
        "scikit-uplift": judged(track.peer("bootstrap.py", data), "", "interval_width"),
        f"{OURS}, 140M rows": judged(next(ours), "metrics.csv", "interval_width"),
    }


def recs_propensities(track: Track) -> Entries:
    data = track.input("skewed", "skewed_clicks", 100_000_000)
    ran = track.ours("recs", "propensities", data, *LOG, out="counted")
    truth = ran[1] / "propensities"
    return {OURS: judged(ran, "propensities", "same_counts", truth)} | {
        name: judged(track.peer("propensities.py", name.lower(), data), "", "same_counts", truth)
        for name in ("pandas", "DuckDB")
    }


def recs_run(track: Track) -> Entries:
    later = track.folder / "later.parquet"
    data = track.input("clicks", "clicks", later)
    ran = track.ours("recs", "run", data, *LOG, "--model", "wmf", "--k", K, out="recs")
    return {OURS: judged(ran, "lists", "recall", later)} | {
        "implicit, {} factors, {} sweeps".format(*size): judged(
            track.peer("als_lists.py", data, K, *size), "", "recall", later
        )
        for size in ((64, 15), (64, 3), (16, 3))
    }


def recs_recommend(track: Track) -> Entries:
    return _race_lists(track, track.folder / "recs")


def recs_recommend_64(track: Track) -> Entries:
    data = track.input("clicks", "clicks", track.folder / "later.parquet")
    return _race_lists(track, track.ours("recs", "run", data, *LOG, "--model", "wmf", "--factors", 64, out="wide")[1])


def _race_lists(track: Track, run: Path) -> Entries:
    ran = track.ours("recs", "recommend", run, "--k", K, out="listed")
    model, truth = run / "model", ran[1] / "lists"
    return {OURS: judged(ran, "lists", "same_lists", truth)} | {
        name: judged(track.peer("lists.py", name.lower(), model, K), "", "same_lists", truth)
        for name in ("implicit", "FAISS")
    }


class Race(NamedTuple):
    run: Callable[[Track], Entries]
    work: str
    quality: str


RACES = {
    each.run.__name__: each
    for each in (
        Race(uplift_run, "uplift run, 14M rows", "effect RMSE"),
        Race(uplift_score, "uplift score, 50M rows", "effect RMSE"),
        Race(uplift_evaluate, "uplift evaluate, 14M rows", "width of the gain's interval"),
        Race(recs_propensities, "recs propensities, 100M clicks", "share of counts like ours"),
        Race(recs_run, "recs run --model wmf, 10M clicks", f"recall@{K}"),
        Race(recs_recommend, "recs recommend, 200k x 50k", "share of listed items like ours"),
        Race(recs_recommend_64, "recs recommend, 64 factors", "share of listed items like ours"),
    )
}
