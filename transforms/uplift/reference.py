"""The profile of the rows that a model was trained on, with which the gates compare new rows."""

import dataclasses
import functools
import operator

import numpy as np
import pyarrow as pa

from liftline import disclosure, storage
from liftline.folder import run_of
from liftline.schemas.checks import Checks
from liftline.schemas.features import Kind
from liftline.schemas.prepared import ModelCard
from liftline.schemas.record import read_record
from liftline.stats.drift import Profile, Sketch
from liftline.stored import from_json, to_json
from liftline.transforms.columns import values
from liftline.transforms.sample import Sample
from liftline.transforms.tables.table import Table
from liftline.transforms.uplift import held_out, watch
from liftline.transforms.uplift.model_card import read_card
from liftline.transforms.uplift.units import TRAIN_SHARE

REFERENCE = "training.json"  # in the model's folder, so that it moves with the model
RUN_FILES = CHECKS, HELD_OUT, _ = "checks.json", "held_out", "run.json"
SAMPLED_FILES = 16
UNKNOWN_UNSEEN = 0.2  # where the share is not known: as if half of the held-out rows had had a new category


def write_reference(model: str, profile: Profile | None) -> None:
    """Store the profile of a run's own rows in its model's folder."""
    assert profile and profile.redacted
    features = dict(profile.redacted.features)
    for name, each in profile.features.items():
        # Too few units for quantiles, as when --id names a dozen stores. The model's graph holds these two anyway.
        points = np.array(each.numbers.quantiles)
        if len(points) and not features[name].numbers.rows and points.std() > abs(points.mean()) / 100:
            moments = disclosure.rounded(points.mean()), disclosure.rounded(points.std())
            features[name] = dataclasses.replace(features[name], moments=moments)
    storage.write(storage.join(model, REFERENCE), to_json(dataclasses.replace(profile.redacted, features=features)))


def inherit_reference(model: str, parent: str) -> None:
    """Give a recalibrated model its parent's profile, less the scores, which have changed."""
    storage.write(storage.join(model, REFERENCE), to_json(dataclasses.replace(_stored(parent), scores={})))


def read_reference(model: str) -> Profile:
    """Return what the gates expect of new rows for a model."""
    profile = _stored(model)
    # Only the rows that did not make the vocabulary can have a category that it lacks.
    features = {
        name: dataclasses.replace(
            each,
            unseen=min(each.unseen / (1 - TRAIN_SHARE), 1),
            recased=min(each.recased / (1 - TRAIN_SHARE), 1),
            known=False,
        )
        for name, each in profile.features.items()
    }
    return dataclasses.replace(profile, features=features)


def _stored(model: str) -> Profile:
    """Return the profile of a model's training rows. For a model of format 1, rebuild as much of it as is known."""
    path, run = storage.join(model, REFERENCE), run_of(model)
    if storage.exists(path):
        return from_json(Profile, storage.read(path), path)
    if all(storage.exists(storage.join(run, name)) for name in RUN_FILES):
        return _from_run(run, read_card(model))
    return _from_graph(model)


def _from_run(run: str, card: ModelCard) -> Profile:
    """Numbers come from the run's held-out rows, and blanks and common categories from its checks."""
    checks, record = from_json(Checks, storage.read(storage.join(run, CHECKS)), run), read_record(run)
    categories, features = {each.name for each in card.features if each.kind is Kind.CATEGORY}, {}
    for each in (each for each in checks.profiles if each.arm == card.labels[0]):
        rows, common = each.count + each.missing, dict(each.commonest if each.feature in categories else ())
        keys = values.to_keys(pa.array(list(common), pa.string())).to_pylist()
        features[each.feature] = Sketch(
            min(rows, watch.SAMPLED_ROWS),
            each.missing / rows,
            unseen=record.unseen.get(each.feature, 0) / record.rows["scored"],
            labels={f"{key:x}": share for key, share in zip(keys, common.values(), strict=True) if key is not None},
        )
    table = Table.at(storage.join(run, HELD_OUT))
    table, header = Table(table.files[:: len(table.files) // SAMPLED_FILES + 1]), table.header()
    columns = {each.name: held_out.COLUMN.format(each.name) for each in card.features if each.kind is Kind.NUMBER}
    columns = {name: column for name, column in columns.items() if column in header}
    names = [*watch.SCORES, *columns.values()]
    samples = (
        Sample.of({name: batch[name] for name in names}, values.position_keys(batch), watch.SAMPLED_ROWS)
        for batch in table.batches(names)
    )
    sample = functools.reduce(operator.add, samples).rows()
    sketches = {name: watch.sketch(sample[name].combine_chunks(), np.arange(len(sample))) for name in names}
    features |= {name: sketches[column] for name, column in columns.items()}
    return Profile(features, {name: sketches[name] for name in watch.SCORES})


def _from_graph(model: str) -> Profile:
    """A model by itself holds only the mean and the standard deviation by which it scales each number."""
    from liftline.transforms.uplift.score import Scorer

    scorer = Scorer(model)
    moments = scorer.moments()
    features = {
        each.name: Sketch(
            0 if each.flag_missing else watch.SAMPLED_ROWS,
            unseen=UNKNOWN_UNSEEN if each.is_categorical else 0,
            known=False,
            moments=moments.get(each.name),
        )
        for each in scorer.card.features
    }
    return Profile(features, {})
