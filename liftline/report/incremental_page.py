"""The report on what showing causes: lists side by side, uplift curves, items and checks."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from liftline import disclosure
from liftline.report import incremental_checks, page, plots
from liftline.report.incremental_verdict import Findings
from liftline.schemas.record import Record
from liftline.schemas.showing_files import RANKINGS

NAMED_ITEMS = 10
MOSTLY = 0.5  # of an item's outcomes when it is shown


def render(answer: Sequence[str], found: Findings, record: Record) -> str:
    items = found.items[found.items.shown >= disclosure.FEWEST_UNITS]
    items = items.assign(anyway=items.baseline / (items.baseline + items.uplift))
    return page.render(
        "incremental.html",
        title="What showing an item causes",
        answer=answer,
        found=found,
        rankings=RANKINGS,
        plots=(_lists(found), _curves(found)),
        gainers=items[items.uplift > 0].nlargest(NAMED_ITEMS, "uplift").to_dict("records"),
        sellers=items[items.anyway > MOSTLY].nlargest(NAMED_ITEMS, "baseline").to_dict("records"),
        checks=incremental_checks.findings(found.metrics, found.logged, found.window is not None),
        record=record,
    )


def _lists(found: Findings) -> Markup:
    caused = [found.get("caused_per_list", name) for name in RANKINGS]
    with page.axes(f"Outcomes caused by a list of {found.k}", "", left=0.2) as plot:
        colours = [page.colour(index) for index in range(len(RANKINGS))]
        plot.barh(RANKINGS, np.nan_to_num([each.value for each in caused]), color=colours, alpha=0.6)
        plot.hlines(range(len(caused)), [each.low for each in caused], [each.high for each in caused], color="#1f2328")
        plot.axvline(0, color=page.GREY, linewidth=0.8)
        plot.invert_yaxis()
        return page.svg(plot)


def _curves(found: Findings) -> Markup:
    if np.isnan(found.get("effect").value):
        return Markup("<p>Not estimable.</p>")
    with page.axes("Share of the logged showings, highest scores first", "Outcomes caused") as plot:
        plots.uplift(plot, {curve["model"]: curve for curve in found.curves})
        return page.svg(plot)
