"""`uplift rules`: a few simple rules for whom to treat, and what they earn."""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Sequence

from liftline import progress, storage
from liftline.artifacts.prepared import read_model_card
from liftline.artifacts.record import REPORT_FILES, RunRecord, read_record, run_of
from liftline.errors import Failure, UsageError, quote_names, suggestion
from liftline.ingest.features import Feature
from liftline.ingest.formats.names import normalize_column_name
from liftline.ingest.table import Table
from liftline.pipelines.held_out import analyse_held_out
from liftline.runtime.job import start_job
from liftline.runtime.result import Result
from liftline.uplift.targeting.campaign import parse_terms
from liftline.uplift.targeting.conditions import is_usable
from liftline.uplift.targeting.held_out_sample import HeldOutTable, stored_name
from liftline.uplift.targeting.rules import RuleSearch, find_rules
from liftline.uplift.targeting.rules_report import RULES_CSV, RULES_SQL, RulesReport, describe_unused, rule_files
from liftline.uplift.targeting.settings import RulesSettings

OUTPUTS = (*REPORT_FILES, RULES_CSV, RULES_SQL)


def rules(options: RulesSettings) -> Result:
    """Choose rules on some of a run's held-out rows, and measure them on the rest."""
    with start_job("uplift rules", options.out, options, OUTPUTS) as job:
        model = job.open_model(options.run)
        card = read_model_card(model)
        if options.budget is not None and not (options.cost or options.cost_per_outcome):
            raise UsageError("--budget needs a --cost. To limit the units, say --cost 1 and a large --value.")
        campaign = parse_terms(card, options.value, options.cost, options.cost_per_outcome, options.leave_out)
        campaign = dataclasses.replace(campaign, budget=options.budget)
        named = _select_features(card.features, options.features)
        usable = list(filter(is_usable, named))
        held_out = HeldOutTable.from_model(model, [*campaign.columns, *(feature.name for feature in usable)])
        if held_out is None:
            raise UsageError("Rules need the trial's held-out rows. Give the run's folder, not only its model.")
        held_out.require(campaign.columns, "--value or --cost")
        stored = [feature for feature in usable if stored_name(held_out.columns, feature.name)]
        notes = describe_unused([f.name for f in usable if f not in stored], [f.name for f in named if f not in usable])
        if not stored:
            raise UsageError(" ".join(["There is no feature to make rules of.", *notes]))

        run = read_record(run_of(model))
        if not (units := options.units or run.rows.get("used")):
            raise UsageError("The run does not say how many units its trial had. Give the --units to plan for.")
        search = RuleSearch(card.labels, _as_in_input(stored, run), campaign, options.depth, units)
        with progress.stage("rules"):
            found = analyse_held_out(job.engine, held_out, find_rules, search)

        job.record.rows |= found.counts
        for name, content in rule_files(found.rules).items():
            job.write(name, content)
        job.write_report(RulesReport(found, search, card, notes).render(job.record))
    return Result(options.out)


def _select_features(features: Sequence[Feature], patterns: Sequence[str]) -> list[Feature]:
    """Return the features that names and wildcards stand for, or all if there are none."""
    names, selected = [normalize_column_name(feature.name) for feature in features], set()
    for pattern in patterns or ["*"]:
        shape = normalize_column_name(pattern)
        if not (matches := [shape] if shape in names else fnmatch.filter(names, shape)):
            known = [feature.name for feature in features]
            raise UsageError(
                f"The run has no feature {pattern!r}.{suggestion(pattern, known)} It has {quote_names(known)}."
            )
        selected.update(matches)
    return [feature for feature, name in zip(features, names, strict=True) if name in selected]


def _as_in_input(features: Sequence[Feature], run: RunRecord) -> tuple[Feature, ...]:
    """Name the features as the trial's file does, if it is still at hand: to SQL, `last_seen` is not `Last Seen`."""
    header: list[str] = []
    if run.inputs and not run.inputs[0].is_copy and storage.is_local(path := run.inputs[0].path):
        with contextlib.suppress(Failure, OSError):
            header = Table.from_path(path).header(*(feature.name for feature in features))
    spelled = {normalize_column_name(name): name for name in header}
    return tuple(
        feature
        if feature.name in header
        else dataclasses.replace(feature, name=spelled.get(normalize_column_name(feature.name), feature.name))
        for feature in features
    )
