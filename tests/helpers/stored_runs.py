"""Runs stored by a released Liftline: how to unpack them, and the commands whose results are stored with them.

`tests/formats/make_archive.py` runs `USES` with the released code, and the tests run them with today's.
"""

import hashlib
import json
import tarfile

import liftline
from liftline import recs, uplift

HOME = "/data/liftline"  # where the runs were made
FINGERPRINTS = "fingerprints.json"  # the texts whose hashes the nightly folders hold, in the order of hashing
TRIAL = {"treatment": "arm", "control": "none", "outcome": "spend", "id": "customer", "strata": "tier"}
FEATURES = ["recency", "basket", "region", "member", "joined"]
CAMPAIGN = {"value": 1, "cost": {"mail": 0.5, "call": 1}}


def unpack(archive, root):
    """Extract the runs into `root`, as if they had been made there.

    Only JSON files change: the paths that they hold, and the fingerprints that were hashed from such paths.
    """
    with tarfile.open(archive) as files:
        files.extractall(root, filter="data")
    moved = {HOME: str(root)}

    def relocated(text):
        for old, new in moved.items():
            text = text.replace(old, new)
        return text

    for text in json.loads((root / FINGERPRINTS).read_text()):
        moved[_fingerprint(text)] = _fingerprint(relocated(text))
    for path in [*root.rglob("*.json"), *root.glob("*.toml")]:
        path.write_text(relocated(path.read_text()))
    return root


def _fingerprint(text):
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def night(root, job, day):
    return liftline.nightly(root / f"{job}.toml", date=f"2027-01-{day:02}")


def rollback(root, job):
    return liftline.nightly(root / f"{job}.toml", rollback=True)


def _score(root):
    return uplift.score(root / "uplift", root / "in/customers/2027-01-01", out=root / "out")


def _target(root):
    units = root / "in/customers/2027-01-01"
    return uplift.target(root / "uplift", units, **CAMPAIGN, budget=300, holdback=0.2, out=root / "out")


def _start(root):
    log = root / "in/outcomes/2027-01-02"
    return uplift.run(log, **TRIAL, features=FEATURES, start=root / "uplift", out=root / "out")


# Each takes a folder of freshly unpacked runs, which it may change, and returns a Result.
USES = {
    "uplift score": _score,
    "uplift target": _target,
    "uplift start": _start,
    "uplift train": lambda root: uplift.train(root / "uplift-prepared"),
    "uplift train without ids": lambda root: uplift.train(root / "uplift-prepared-without-ids"),
    "uplift next night": lambda root: night(root, "mailer", 3).latest,
    "uplift rollback": lambda root: rollback(root, "mailer").latest,
    "recs recommend": lambda root: recs.recommend(root / "recs", k=5, out=root / "out"),
    "recs evaluate": lambda root: recs.evaluate(root / "recs", out=root / "out"),
    "recs train": lambda root: recs.train(root / "recs-prepared", model="wmf", factors=8),
    "recs next night": lambda root: night(root, "site", 3).latest,
    "recs rollback": lambda root: rollback(root, "site").latest,
    "incremental recommend": lambda root: recs.recommend(root / "incremental", k=5, out=root / "out"),
}
