"""The lineage of a configured model: the renewals that were made from it, and which of them serves a date.

Nothing records which model is current. That follows from files that are only ever added: each renewal's
decision.json, and a marker for each rollback. So a killed run leaves nothing to repair, and a backfill is served by
the model of its own date. Configuring another model starts another lineage.
"""

import dataclasses
import datetime
import itertools
from collections.abc import Iterator
from typing import Literal, Self

from liftline import storage
from liftline.artifacts.record import MODEL
from liftline.artifacts.serialization import FORMAT_VERSION
from liftline.nightly import fingerprints
from liftline.nightly.store import ArtifactStore, NightStore

MODELS, DECISION, ROLLED_BACK = "models", "decision.json", "rolled-back-{}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenewalDecision:
    """decision.json: what came of an attempt to renew the model.

    Attributes:
        format_version: That of the code that wrote it.
        date: The night that it was made for.
        state: Whether the new model was promoted, was refused as worse, or could not be made.
        reason: Why, in words.
        base: The fingerprint of the configured model.
        parent: The folder of the model that it started from.
        inputs: The fingerprint of what it read, with its settings.
        fingerprint: That of its own model.
        days: For a recommender, the fingerprint of each day of clicks that it holds.
        figures: The numbers behind the decision.
        traceback: That of a failure that was no fault of the data.
        warnings: What the night's status should report.
        files: The sizes of the files that it wrote.
        attributes: For a recommender, the fingerprint of each night's table of attributes that it holds, by side.
    """

    format_version: int = FORMAT_VERSION
    date: datetime.date
    state: Literal["promoted", "refused", "failed"]
    reason: str
    base: str
    parent: str
    inputs: str
    fingerprint: str = ""
    days: dict[str, str] = dataclasses.field(default_factory=dict)
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    traceback: str = ""
    warnings: list[str] = dataclasses.field(default_factory=list)
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ModelVersion:
    """A model of a lineage: its folder, the fingerprint of its content, and for a renewal the decision on it."""

    folder: str
    fingerprint: str
    decision: RenewalDecision | None = None

    @property
    def days(self) -> dict[str, str]:
        """The fingerprint of each day of clicks that it has taken in."""
        return self.decision.days if self.decision else {}

    @property
    def attributes(self) -> dict[str, str]:
        """The fingerprint of each night's table of attributes that it holds."""
        return self.decision.attributes if self.decision else {}


class Lineage:
    """The renewals of one configured model. Every method goes from the newest, and reads only as far as it is asked.

    Attributes:
        nights: The nights that the models serve.
        base: The configured model.
        store: The renewals of every lineage.
    """

    def __init__(self, nights: NightStore, base: ModelVersion) -> None:
        self.nights, self.base = nights, base
        self.store = ArtifactStore(nights.root, MODELS, DECISION, RenewalDecision)

    @classmethod
    def from_model(cls, nights: NightStore, folder: str) -> Self:
        """Return the lineage of the model in `folder`."""
        return cls(nights, ModelVersion(folder, fingerprints.model_digest(folder)))

    def attempts(self, until: datetime.date = datetime.date.max) -> Iterator[tuple[ModelVersion, RenewalDecision]]:
        """Yield every attempt at a renewal up to a date. Only a promoted one has its model."""
        for name, decision in self.store.newest_first(until):
            if decision.base == self.base.fingerprint:
                yield ModelVersion(self.store.path(name, MODEL), decision.fingerprint, decision), decision

    def decisions(self, until: datetime.date = datetime.date.max) -> Iterator[tuple[ModelVersion, RenewalDecision]]:
        """Yield each date's latest retraining decision, skipping failed attempts."""
        decided = ((model, decision) for model, decision in self.attempts(until) if decision.state != "failed")
        for _, same_date in itertools.groupby(decided, lambda attempt: attempt[1].date):
            yield next(same_date)

    def promoted_models(self, until: datetime.date = datetime.date.max) -> Iterator[ModelVersion]:
        """Yield the promoted models that were not rolled back, and last the configured one."""
        for model, decision in self.decisions(until):
            if decision.state == "promoted" and not self.is_rolled_back(decision.date, decision.inputs):
                yield model
        yield self.base

    def serving(self, date: datetime.date) -> tuple[ModelVersion, list[str]]:
        """Return the model that serves `date`, and a warning for each later one that had to be passed over."""
        warnings = []
        for model in self.promoted_models(date):
            if self.is_intact(model):
                break
            warnings.append(f"The model in {model.folder} is damaged or gone, so the one before it serves.")
        name = model.folder.removeprefix(self.store.folder + "/") if model.decision else ""
        for path in self.store.damaged_records(date, after=name):
            warnings.append(f"{path} cannot be read, so any model beside it does not serve.")
        return model, warnings

    def model_before(self, date: datetime.date) -> ModelVersion:
        """Return the model that a renewal for `date` starts from: the one that serves the day before."""
        return self.serving(date - datetime.timedelta(1))[0]

    def has_gap(self, date: datetime.date) -> bool:
        """Return whether the first renewal after `date` started from a promoted model that has been deleted."""
        later = list(itertools.takewhile(lambda attempt: attempt[1].date > date, self.attempts()))
        parent = later[-1][1].parent if later else ""
        return parent.startswith(self.store.folder) and not storage.exists(parent)

    def is_intact(self, model: ModelVersion) -> bool:
        """Return whether a model's files are as they were when it was promoted."""
        try:
            return model is self.base or fingerprints.model_digest(model.folder) == model.fingerprint
        except OSError:
            return False

    def roll_back(self, decision: RenewalDecision) -> None:
        """Withdraw a promotion. The marker names its inputs, so it also holds for a twin that another run is making."""
        storage.replace(self._rollback_marker(decision.date, decision.inputs), "")

    def is_rolled_back(self, date: datetime.date, inputs: str) -> bool:
        """Return whether the renewal of a date from these `inputs` has been withdrawn."""
        return storage.exists(self._rollback_marker(date, inputs))

    def _rollback_marker(self, date: datetime.date, inputs: str) -> str:
        return self.store.path(str(date), ROLLED_BACK.format(fingerprints.digest(self.base.fingerprint, inputs)))
