"""From a command's options to a `Trial` and its features, refusing the mistakes that the first rows already show."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

import pyarrow.compute as pc

from liftline.artifacts.trial import Trial
from liftline.config.settings import CHECKS, validate_accepted
from liftline.errors import UsageError, quote_names, suggestion
from liftline.ingest import casts, values
from liftline.ingest.features import ID_NAME, Feature, Kind
from liftline.ingest.formats.names import normalize_column_name, normalize_name
from liftline.ingest.preview import Preview
from liftline.ingest.table import Table
from liftline.uplift.batches import TrialBatch
from liftline.uplift.settings import CheckSettings, TrialSettings

# A feature looks like an id if it has so many values in the first rows, and nearly all are different.
MIN_ID_VALUES, ID_DISTINCT_SHARE = 200, 0.99


def declare_trial(options: TrialSettings, first_test_file: int | None = None) -> Trial:
    """Return the trial that the options declare. Each field of `Trial` takes the option of the same name."""
    shared = {field.name for field in dataclasses.fields(Trial)} & vars(options).keys()
    fields = {name: getattr(options, name) for name in shared if getattr(options, name) != ""}
    if options.cluster and normalize_column_name(options.cluster) == normalize_column_name(options.id or ""):
        del fields["cluster"]
    fields["allocation"] = _parse_allocation(options.allocation)
    trial = Trial(**fields, first_test_file=first_test_file)
    _refuse_two_roles(trial)
    if "adjusted" in trial.guardrails:
        raise UsageError("A guardrail cannot be called 'adjusted', since effect_adjusted is taken. Rename the column.")
    if sum(map(bool, (trial.strata, trial.propensity, trial.observational))) > 1:
        raise UsageError("Declare one design: --strata, --propensity or --observational.")
    if trial.estimand != "all" and (
        trial.strata or trial.propensity
    ):  # with one propensity, all estimands are the same
        raise UsageError(
            f"--estimand {trial.estimand} is for --observational. With --strata or --propensity every row had a known "
            "chance of each arm, so Liftline estimates the effect on all of them. Leave --estimand out."
        )
    validate_accepted(trial.accept, CHECKS)
    return trial


def _refuse_two_roles(trial: Trial) -> None:
    options = ("treatment", "outcome", "id", "cluster", "weight", "strata", "propensity")
    roles = [(option, name) for option in options if (name := getattr(trial, option))]
    seen: dict[str, str] = {}
    for option, name in (*roles, *(("guardrails", name) for name in trial.guardrails)):
        if earlier := seen.get(key := normalize_column_name(name)):
            raise UsageError(f"{name!r} has two roles, in --{earlier} and in --{option}. Name each column only once.")
        seen[key] = option


def describe_trial(data: Table, test: Table | None, options: CheckSettings) -> tuple[Table, Trial, list[Feature]]:
    """Work out the trial and the kinds of its features from the options and the first rows.

    Args:
        data: The table of DATA.
        test: The table of --test, if that was given.
        options: The command's options.

    Returns:
        One table of all rows, with those of --test last and its columns' types declared; the trial; and its features.
    """
    table = data
    if test is not None:
        if shared := {file.path for file in data.files} & {file.path for file in test.files}:
            raise UsageError(f"{quote_names(shared)} is in both DATA and --test. Test rows must be held out.")
        table = dataclasses.replace(data, files=data.files + test.files)
    trial = declare_trial(options, None if test is None else len(data.files))
    features = _infer_features(table, trial, options)
    trial = with_segment_columns(table, trial, features, options.categorical)
    table = declare_trial_types(table, trial, features)

    # A bad value in the first rows stops the command here, before any job has been paid for.
    for batch in Preview.from_table(table, trial.columns_with(features)).batches:
        used = TrialBatch.from_batch(batch, trial).batch
        for feature in features:
            values.feature_values(used, feature)
    return table, trial, features


def with_segment_columns(table: Table, trial: Trial, features: Sequence[Feature], categorical: Sequence[str]) -> Trial:
    """Return the trial with the columns that --segments stands for, each of the kind that its first rows show.

    Raises:
        UsageError: A column is missing, has another role, or has no levels to compare.
    """
    if not trial.segments:
        return trial
    roles = {trial.treatment: "the treatment", trial.outcome: "the outcome", trial.id: "the id"}
    roles |= {trial.cluster: "the cluster"} | dict.fromkeys(trial.guardrails, "a guardrail")
    taken = {normalize_column_name(name): role for name, role in roles.items() if name}
    names = table.expand(trial.segments, taken)
    preview = Preview.from_table(table, names)
    known = {normalize_column_name(feature.name): feature for feature in features}
    labels = set(map(normalize_column_name, [*table.expand(categorical), trial.strata or ""]))
    segments = []
    for name in names:
        if role := taken.get(key := normalize_column_name(name)):
            raise UsageError(
                f"--segments cannot take {name!r}, which is {role}. Name columns that sort the units into groups, and "
                "that were known before the treatment."
            )
        if trial.observational and key not in known:
            raise UsageError(
                f"With --observational, a segment may be a confounder too. Name {name!r} in --features as well."
            )
        segment = known.get(key) or preview.feature(name, key in labels)
        if segment.is_list:
            raise UsageError(f"--segments needs one value a row, but {name!r} holds lists. Derive a plain column.")
        if segment.kind is Kind.NUMBER and _holds_truth_values(preview, name):
            segment = Feature(segment.name, Kind.CATEGORY)  # so that its levels are called yes and no, as in the data
        if key not in labels and key not in known and _id_counts(preview, segment):
            raise UsageError(
                f"The segment {name!r} looks like an id, since nearly all its first values are different. Name a "
                "column whose values repeat or, if these do further on, name it in --categorical too."
            )
        segments.append(segment)
    return dataclasses.replace(trial, segments=tuple(part.name for part in segments), segment_features=tuple(segments))


def _holds_truth_values(preview: Preview, name: str) -> bool:
    texts = casts.to_text(max(preview.stored_batches, key=len)[name]).unique()[:10].to_pylist()
    return any(normalize_name(text) in casts.FLAGS for text in texts)


def declare_trial_types(
    table: Table, trial: Trial, features: Sequence[Feature] = (), scores: Sequence[str] = ()
) -> Table:
    """Return the table with the types of a trial's columns declared.

    Every command that reads the trial must declare the same, so that all reject the same rows.
    """
    numbers = [trial.outcome, trial.weight, trial.propensity, *trial.guardrails, *scores]
    arms = (trial.control, *trial.arms, *(arm for arm, _ in trial.allocation))
    return table.with_types(
        [*features, *trial.segment_features], numbers, labels={trial.treatment: arms, trial.strata: ()}
    )


def _parse_allocation(entries: Sequence[str]) -> tuple[tuple[str, float], ...]:
    """Parse entries such as control=0.5, mail=50% or mail=1/3. Only the ratios of the shares count."""
    shares: dict[str, float] = {}
    for entry in entries:
        arm, _, text = entry.rpartition("=")
        try:
            share = float(Fraction(text.removesuffix("%"))) / (100 if text.endswith("%") else 1)
        except (ValueError, ZeroDivisionError, OverflowError):
            share = 0.0
        if not arm or share <= 0 or normalize_name(arm) in map(normalize_name, shares):
            raise UsageError(f"--allocation cannot take {entry!r}. Give each arm once, as in control=0.1,mail=0.9.")
        shares[arm] = share
    return tuple(shares.items())


def _infer_features(table: Table, trial: Trial, options: CheckSettings) -> list[Feature]:
    """Return the features that --features names, each of the kind that its first rows or --categorical say."""
    names = _expand_features(table, trial, options.features)
    categorical = set(map(normalize_column_name, table.expand(options.categorical, trial.columns)))
    if strays := categorical - set(map(normalize_column_name, [*names, *table.expand(trial.segments)])):
        raise UsageError(
            f"--categorical names {quote_names(strays)}, which --features does not.{suggestion(min(strays), names)}"
        )
    preview = Preview.from_table(table, [*trial.columns, *names])
    features = [preview.feature(name, normalize_column_name(name) in categorical) for name in names]
    for feature in features:
        if normalize_column_name(feature.name) not in categorical:
            refuse_id(preview, feature)
    return features


def _expand_features(table: Table, trial: Trial, patterns: Sequence[str]) -> list[str]:
    """Return the columns that the names and wildcards of --features stand for."""
    if any(not pattern.strip("*") for pattern in patterns):
        raise UsageError(
            "--features '*' would let in whatever was recorded after treatment. Name the columns known before it."
        )
    reserved = [name for name in trial.columns if name not in (trial.strata, trial.weight)]
    names = table.expand(patterns, reserved)
    for name in names:
        if normalize_column_name(name) in map(normalize_column_name, trial.guardrails):
            raise UsageError(
                f"{name!r} is both a feature, known before the treatment, and a guardrail, which comes after it. "
                "Leave it out of --features or of --guardrails."
            )
        if normalize_column_name(name) in map(normalize_column_name, reserved):
            raise UsageError(
                f"{name!r} is the treatment, outcome, id, cluster or propensity. Leave it out of --features."
            )
    return names


def refuse_id(preview: Preview, feature: Feature) -> None:
    """Raise if a category, or a number that is named like an id, has a different value in nearly every row."""
    if counts := _id_counts(preview, feature):
        raise UsageError(
            f"The feature {feature.name!r} looks like an id: {counts[0]:,} of its first {counts[1]:,} values "
            "are different, so a model could learn nothing from it. Leave it out of --features, and give it as "
            "--id or --keep. If its values do repeat further on, name it in --categorical."
        )


def _id_counts(preview: Preview, feature: Feature) -> tuple[int, int] | None:
    """Return the numbers of distinct values and of all values in a column's first rows, if it looks like an id."""
    name = feature.name
    if not (feature.kind is Kind.CATEGORY or (feature.kind is Kind.NUMBER and ID_NAME.search(name))):
        return None
    labels = values.convert_column(max(preview.stored_batches, key=len), name, casts.to_text, "one UTF-8 value a row")
    labels = labels.filter(pc.not_equal(labels, ""))
    distinct, count = len(labels.unique()), len(labels)
    return (distinct, count) if count >= MIN_ID_VALUES and distinct > ID_DISTINCT_SHARE * count else None
