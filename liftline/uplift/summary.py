"""Write what a job found: metrics.csv, curve.csv, the verdict and the report."""

import dataclasses
from typing import Any

from liftline.job import Job
from liftline.report import uplift_page
from liftline.report.figures import Figures
from liftline.report.uplift_verdict import verdict
from liftline.schemas.checks import Checks
from liftline.stats.intervals import Metric


@dataclasses.dataclass(frozen=True)
class Summary:
    checks: Checks
    metrics: list[Metric] = dataclasses.field(default_factory=list)  # besides those of the checks
    curves: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    losses: list[dict[str, float]] = dataclasses.field(default_factory=list)
    traits: dict[tuple[str, str], list[str]] = dataclasses.field(default_factory=dict)
    own_model: bool = True  # whether any curves are of the run's model on held-out rows, and not of given scores

    def write(self, job: Job) -> None:
        figures = Figures(self.checks.metrics + self.metrics, self.checks.binary)
        answer = verdict(self.checks, figures, self.own_model)
        job.summarise(answer, figures.metrics, self.curves)
        page = uplift_page.render(
            answer, self.checks, figures, self.own_model, self.curves, self.losses, self.traits, job.record
        )
        job.write("report.html", page)
