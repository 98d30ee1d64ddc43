"""Write what a job found: metrics.csv, curve.csv, the verdict and the report."""

import dataclasses
from typing import Any

from liftline.job import Job
from liftline.report import uplift_page
from liftline.report.figures import Figures
from liftline.report.uplift_verdict import verdict
from liftline.schemas.checks import Checks
from liftline.schemas.trial import Trial
from liftline.stats.intervals import Metric


@dataclasses.dataclass(frozen=True)
class Summary:
    trial: Trial
    binary: bool
    metrics: list[Metric]
    checks: Checks | None = None
    curves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    losses: list[dict[str, float]] = dataclasses.field(default_factory=list)
    traits: dict[tuple[str, str], list[str]] = dataclasses.field(default_factory=dict)

    def write(self, job: Job) -> None:
        figures = Figures(self.metrics, self.binary)
        answer = verdict(self.trial, figures, self.checks)
        job.summarise(answer, self.metrics, self.curves)
        page = uplift_page.render(
            answer, self.trial, figures, self.checks, self.curves, self.losses, self.traits, job.record
        )
        job.write("report.html", page)
