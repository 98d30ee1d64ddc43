"""`UpliftModel`, the scikit-learn estimator. TensorFlow is loaded only when one is fitted or loaded."""

import dataclasses
import numbers
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from liftline.config import options
from liftline.config.settings import CHECKS, MAX_INT32, UpliftModelSettings, validate_accepted
from liftline.errors import UsageError, quote_names
from liftline.ingest.features import Kind
from liftline.uplift.estimator import gain, inputs
from liftline.uplift.estimator.inputs import FeatureTable, TrialColumns
from liftline.uplift.estimator.session import in_python_terms, quietly, reworded
from liftline.uplift.reasons import Explainer
from liftline.uplift.score_ranges import ScoreRanges
from liftline.uplift.settings import Estimand

if TYPE_CHECKING:
    from liftline.uplift.estimator.runs import FittedRun, StoredRun

MOSTLY_UNSEEN, MIN_ROWS_TO_WARN = 0.5, 20
_METADATA = dict.fromkeys(inputs.METADATA, True)


class UpliftModel(BaseEstimator):
    """Predict each row's uplift from a trial in memory, as a scikit-learn estimator.

    The estimand is the conditional average treatment effect of each treated arm a, E[Y(a) - Y(0) | X = x]. The checks,
    the preprocessing and the model are those of `liftline.uplift.run`, but the model is always fitted to all rows, and
    the average effects are estimated by cross-fitted AIPW (Chernozhukov et al. 2018).

    Args:
        control: The label of the control arm. It is inferred if just one label is 0, False, "no" or "control".
        categorical: The names or the positions of features whose numbers are labels, such as store numbers. Text and
            categorical columns need not be named.
        observational: Nothing was randomised, so estimate the propensities from the features.
        estimand: Whose average effect an observational study estimates: "all", "treated" or "overlap".
        crossover: Rows were randomised singly, so a `cluster` may be in several arms.
        minimize: A lower outcome is better, as with churn or cost. Uplift then means its reduction, so a higher score
            still means treat first. `effect_` stays treated minus control.
        dose: The arms are amounts, such as discounts, and share one response curve.
        accept: Checks to overrule, as their messages name them.
        model: "auto", which needs no tuning, or "plain", the reference two-tower network.
        epochs: The most passes over the rows. Validation usually stops training sooner.
        random_state: Seeds the training. The same seed and rows give the same model, and None draws a new seed.

    Attributes:
        effect_ (float | numpy.ndarray): The average effect, adjusted for the features. With several treated arms it
            has an entry for each.
        effect_interval_ (tuple): The lower and the upper end of its 95% interval.
        oof_uplift_ (pandas.Series | pandas.DataFrame | numpy.ndarray): The uplift of each row of `fit`, as `predict`
            gives it, but from the part of the model that did not train on that row. A loaded model has none.
        oof_propensity_ (pandas.Series | pandas.DataFrame | numpy.ndarray): For an observational study, the estimated
            propensity of each treated arm, likewise.
        metrics_ (pandas.DataFrame): The table of metrics.csv, with the effects and the out-of-fold scores' `gain`.
        findings_ (list): The result of each check, with its `check`, `level` and `message`.
        control_ (str): The label of the control arm.
        arms_ (list[str]): The labels of the treated arms, in the order of the predictions' columns.
        n_features_in_ (int): The number of features.
        feature_names_in_ (numpy.ndarray): Their names, if X had names.
    """

    # With metadata routing on, these arrive without a call of `set_fit_request`.
    __metadata_request__fit: ClassVar = _METADATA
    __metadata_request__score: ClassVar = _METADATA

    def __init__(
        self,
        *,
        control: str | float | None = None,
        categorical: Sequence[str | int] | None = None,
        observational: bool = False,
        estimand: Estimand = "all",
        crossover: bool = False,
        minimize: bool = False,
        dose: bool = False,
        accept: Sequence[str] | None = None,
        model: str = UpliftModelSettings.model,
        epochs: int = UpliftModelSettings.epochs,
        random_state: int | np.random.RandomState | np.random.Generator | None = UpliftModelSettings.seed,
    ) -> None:
        self.control = control
        self.categorical = categorical
        self.observational = observational
        self.estimand = estimand
        self.crossover = crossover
        self.minimize = minimize
        self.dose = dose
        self.accept = accept
        self.model = model
        self.epochs = epochs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        treatment: Any = None,
        *,
        sample_weight: Any = None,
        cluster: Any = None,
        strata: Any = None,
        propensity: Any = None,
    ) -> Self:
        """Check the trial, and fit the model to all its rows. A check's warning is a `UserWarning`.

        Args:
            X: The features that were known before treatment, as a pandas, Polars or Arrow table, or an array. They
                may hold text, dates, lists and missing values.
            y: Each row's outcome: 0 and 1, or an amount. It may instead be a table with the outcome first, the
                treatment second, and then any of the other arguments under their names.
            treatment: Each row's arm.
            sample_weight: How many units each row stands for. Each row is still one observation.
            cluster: The unit that was randomised, such as a store, or a customer with several rows.
            strata: The groups, such as days or matched pairs, within which all rows had the same propensities.
            propensity: Each row's logged probability of the arm that it received.

        Returns:
            The model itself.

        Raises:
            UsageError: The arguments have a mistake, or a check failed. The model is then unfitted.
        """
        for name in [name for name in vars(self) if name == "_run" or (name[-1] == "_" and name[0] != "_")]:
            delattr(self, name)
        design = {"sample_weight": sample_weight, "cluster": cluster, "strata": strata, "propensity": propensity}
        with quietly():
            settings, declared = self._settings(), self._declared()
            rows = FeatureTable.from_argument(X)
            features = rows.infer_features(_as_tuple(self.categorical))
            columns = TrialColumns.from_arguments(
                {"y": y, "treatment": treatment} | design, len(rows.table), rows.index
            )
            columns.refuse_among(rows.table)
            trial, table = columns.declare(self.control, rows.table, **declared)

            from liftline.uplift.estimator.fitting import fit_trial
            from liftline.uplift.estimator.runs import FittedRun

            fit = fit_trial(inputs.to_batches(table), trial, features, settings)
            run = FittedRun(fit, settings)
        self._adopt(run, rows.is_named)
        outcomes = fit.cross_fitted["outcomes"]
        self.oof_uplift_ = self._like_input(trial.direction * (outcomes[:, 1:] - outcomes[:, :1]), rows.index)
        if (propensities := fit.cross_fitted.get("propensities")) is not None:
            self.oof_propensity_ = self._like_input(propensities[:, 1:], rows.index, "propensity")
        for finding in self.findings_:
            if finding.level == "warn":
                warnings.warn(in_python_terms(finding.message), stacklevel=2)
        return self

    def predict(self, X: Any) -> pd.Series | pd.DataFrame | np.ndarray:
        """Return each row's uplift: its predicted outcome in a treated arm, less that in the control.

        With `minimize` it is the reverse.

        Args:
            X: The features. Named columns may come in any order and among others.

        Returns:
            One value for each row or, with several treated arms, a column for each of the `arms_`. For a pandas
            DataFrame that is a Series or a DataFrame with its index, and for anything else an array.
        """
        scores, index = self._score_rows(X)
        uplifts = [scores[column].to_numpy() for column in self._run.scorer.card.uplift_columns.values()]
        return self._like_input(np.column_stack(uplifts), index)

    def predict_scores(self, X: Any) -> pd.DataFrame:
        """Return all that `uplift score` writes: `uplift_ARM`, `uplift`, `best_arm` and the `baseline` outcome.

        The columns `similar_uplift_ARM`, `similar_low_ARM` and `similar_high_ARM` have the uplift that was measured
        among held-out rows with like scores, and its 95% interval. That is no interval of the row's own effect.

        Args:
            X: The features, as for `predict`.

        Returns:
            A row for each row of X, with its index if it has one.
        """
        scores, index = self._score_rows(X)
        ranges = self._run.ranges or ScoreRanges({arm: [] for arm in self.arms_})
        frame = scores.to_pandas().assign(**ranges.columns(scores))
        return frame if index is None else frame.set_axis(index)

    def explain(self, X: Any, arm: str | None = None) -> pd.DataFrame:
        """Return how far each feature moves each row's uplift from that of the average row in training.

        These are the Shapley values from which `uplift score --explain` takes the largest. They describe the model,
        and not what would happen if a feature were changed.

        Args:
            X: The features, as for `predict`.
            arm: The treated arm whose uplift to explain, if not each row's best.

        Returns:
            A column for each feature, and a row for each row of X. A row adds up to its uplift less the average.
        """
        with quietly():
            rows, scorer = self._read_features(X, stacklevel=3), self._run.scorer
            if arm is not None and str(arm) not in self.arms_:
                raise UsageError(f"`arm` must be one of {quote_names(self.arms_)}, not {arm!r}.")
            batches, parts = inputs.to_batches(rows.table), []
            reference = self._run.reference(batches[:1] if len(rows.table) else ())
            explainer = Explainer(scorer, reference, self.n_features_in_)
            for columns in map(scorer.input_columns, batches):
                best = scorer.uplifts(scorer.tensors(columns)).argmax(axis=1)
                chosen = best if arm is None else np.full_like(best, self.arms_.index(str(arm)))
                parts.append(explainer.contributions(columns, chosen))
        if reference.borrowed:
            message = (
                f"The model keeps no values of {quote_names(reference.borrowed)}, so rows are compared with X there."
            )
            warnings.warn(message, stacklevel=2)
        return pd.DataFrame(np.hstack(parts).T.astype(float), rows.index, explainer.names)

    def score(
        self,
        X: Any,
        y: Any,
        treatment: Any = None,
        *,
        sample_weight: Any = None,
        cluster: Any = None,
        strata: Any = None,
        propensity: Any = None,
    ) -> float:
        """Return the model's `gain_score` on rows that it was not fitted to. The arguments are those of `fit`.

        For an observational study the outcomes are the rows' AIPW scores, from the model's own predicted outcomes and
        propensities. A model that was fitted with `strata` or `propensity` needs one of them here too.

        Returns:
            The gain or, with several treated arms, the mean of theirs. Higher is better, and chance gives 0.
        """
        design = {"sample_weight": sample_weight, "cluster": cluster, "strata": strata, "propensity": propensity}
        with reworded():
            rows, scorer = self._read_features(X, stacklevel=3), self._run.scorer
            columns = TrialColumns.from_arguments(
                {"y": y, "treatment": treatment} | design, len(rows.table), rows.index
            )
            if self._has_design and not columns.has_design:
                raise UsageError(
                    "The model was fitted with `strata` or `propensity`, and a gain without them would be biased. "
                    "Pass them here too, by metadata routing or as a column of y."
                )
            study = {"observational": True, "estimand": self._run.record.settings.get("estimand", "all")}
            is_study = scorer.card.observational and not columns.has_design
            declared = (study if is_study else {}) | {"minimize": scorer.card.minimize}
            trial, table = columns.declare(self.control_, rows.table, **declared)
            (batch,) = inputs.to_batches(table, whole=True)
            if set(arms := gain.settle(batch, trial).arms) != set(self.arms_):
                raise UsageError(
                    f"These rows have the treated arms {quote_names(arms)}, but the model has "
                    f"{quote_names(self.arms_)}. To score it, give rows of each of its arms and of no other."
                )
            trial = gain.settle(batch, dataclasses.replace(trial, arms=tuple(self.arms_)))
            return gain.model_gain(scorer, batch, trial)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as a run that `load`, `uplift score`, `uplift target` and `nightly` take. Nothing is pickled.

        Args:
            folder: Where to write. Other files in it are left alone.
            overwrite: Whether to replace an earlier run there, but no file that you added or edited.
        """
        check_is_fitted(self)
        with quietly():
            self._run.save(os.fspath(folder), overwrite)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a model into memory.

        Args:
            folder: What `save`, `uplift run` or `uplift train` wrote, or the model/ folder of that.

        Returns:
            A fitted model, with the parameters that would fit it again.
        """
        with quietly():
            from liftline.uplift.estimator.runs import StoredRun

            run = StoredRun.from_folder(os.fspath(folder))
        card, settings = run.scorer.card, run.record.settings
        stored = {name: settings[name] for name in cls._get_param_names() if settings.get(name)}
        stored |= {
            "control": card.labels[0],
            "categorical": [feature.name for feature in card.features if feature.kind is Kind.CATEGORY] or None,
            "observational": card.observational,
            "minimize": card.minimize,
            "dose": card.dose,
            "random_state": settings.get("seed") or 0,
        }
        model = cls(**stored)
        model._adopt(run, not inputs.has_positional_names([feature.name for feature in card.features]))
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        accepted = tags.input_tags
        accepted.allow_nan = accepted.sparse = accepted.string = accepted.categorical = True
        return tags

    def _settings(self) -> UpliftModelSettings:
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState | np.random.Generator):
            seed = int(np.random.default_rng(seed).integers(MAX_INT32))
        if not isinstance(seed, numbers.Integral) or not 0 <= seed <= MAX_INT32:
            raise UsageError(f"`random_state` must be from 0 to {MAX_INT32}, a NumPy generator or None, not {seed!r}.")
        given = {"model": self.model, "epochs": self.epochs, "seed": int(seed)}
        return options.build_settings(UpliftModelSettings, given)

    def _declared(self) -> dict[str, Any]:
        """Return the fields of the `Trial` that the parameters give."""
        flags = {name: getattr(self, name) for name in ("observational", "crossover", "minimize", "dose")}
        for name, flag in flags.items():
            if not isinstance(flag, bool | np.bool_):
                raise UsageError(f"`{name}` must be True or False, not {flag!r}.")
        if self.estimand not in get_args(Estimand):
            raise UsageError(f"`estimand` must be one of {quote_names(get_args(Estimand))}, not {self.estimand!r}.")
        accept = tuple(map(str, _as_tuple(self.accept)))
        validate_accepted(accept, CHECKS)
        return {name: bool(flag) for name, flag in flags.items()} | {"accept": accept, "estimand": self.estimand}

    def _adopt(self, run: "FittedRun | StoredRun", is_named: bool) -> None:
        """Take a run as this estimator's fit, and set the attributes that follow from it."""
        card, checks = run.scorer.card, run.checks
        self._run, self._has_design = run, bool(checks and (checks.trial.strata or checks.trial.propensity))
        self.control_, *self.arms_ = card.labels
        self.n_features_in_ = len(card.features)
        if is_named:
            self.feature_names_in_ = np.array([feature.name for feature in card.features], object)
        self.metrics_, self.findings_ = run.metrics, list(checks.findings) if checks else []
        adjusted = self.metrics_.query("metric == 'effect_adjusted' and slice == 'all'").set_index("arm")
        figures = adjusted.reindex(self.arms_)[["value", "low", "high"]].to_numpy(float).T
        effect, low, high = figures if len(self.arms_) > 1 else figures[:, 0].tolist()
        self.effect_, self.effect_interval_ = effect, (low, high)

    def _read_features(self, X: Any, stacklevel: int) -> FeatureTable:
        check_is_fitted(self)
        rows = FeatureTable.from_argument(X, [feature.name for feature in self._run.scorer.card.features])
        if rows.is_by_position and rows.is_named != hasattr(self, "feature_names_in_"):
            which = "The model was fitted without" if rows.is_named else "X has no"
            warnings.warn(f"{which} column names, so the features are matched by position.", stacklevel=stacklevel)
        return rows

    def _score_rows(self, X: Any) -> tuple[pa.Table, pd.Index | None]:
        """Return the columns of scores/ for the rows of X, and its index."""
        with reworded():
            rows = self._read_features(X, stacklevel=4)
            scored = [self._run.scorer.score(batch) for batch in inputs.to_batches(rows.table)]
        for name in scored[0].unseen if len(rows.table) >= MIN_ROWS_TO_WARN else ():
            if (share := sum(batch.unseen[name] for batch in scored) / len(rows.table)) > MOSTLY_UNSEEN:
                message = f"{share:.0%} of the rows have a category in {name!r} that training did not see."
                warnings.warn(f"{message} Make sure that it is coded as it was then.", stacklevel=3)
        return pa.Table.from_batches(batch.scores for batch in scored), rows.index

    def _like_input(
        self, by_arm: np.ndarray, index: pd.Index | None, name: str = "uplift"
    ) -> pd.Series | pd.DataFrame | np.ndarray:
        """Return values by [row, treated arm] in the form that `predict` describes."""
        by_arm = by_arm.astype(float)
        if len(self.arms_) == 1:
            return by_arm[:, 0] if index is None else pd.Series(by_arm[:, 0], index, name=name)
        return by_arm if index is None else pd.DataFrame(by_arm, index, [f"{name}_{arm}" for arm in self.arms_])


def _as_tuple(entries: Any) -> tuple[Any, ...]:
    """Return a parameter that takes a list. None is an empty one, and a single entry needs no list."""
    return (
        () if entries is None else (entries,) if np.ndim(entries) == 0 and not isinstance(entries, set) else (*entries,)
    )
