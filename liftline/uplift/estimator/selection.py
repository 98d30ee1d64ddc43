"""`gain_scorer`, which scikit-learn's cross-validation and searches take as their `scoring`."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from liftline.uplift.estimator.gain import gain_score
from liftline.uplift.estimator.inputs import METADATA
from liftline.uplift.estimator.model import UpliftModel


class GainScorer:
    """The `gain` of an estimator on held-out rows, as a `scoring` for scikit-learn. `liftline.gain_scorer` is one.

    For an `UpliftModel`, alone or at the end of a pipeline, it is the model's own `score`. For any other estimator it
    is the `gain_score` of what that predicts. With metadata routing on, it asks for the treatment and the design.

    Args:
        control: The label of the control arm, for other estimators and where it cannot be inferred.
    """

    def __init__(self, control: str | float | None = None) -> None:
        self.control = control

    def __call__(self, estimator: Any, X: Any, y: Any, treatment: Any = None, **design: Any) -> float:
        """Return the gain of a fitted estimator. The other arguments are those of `UpliftModel.score`."""
        while isinstance(estimator := getattr(estimator, "best_estimator_", estimator), Pipeline):
            X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
        if isinstance(estimator, UpliftModel):
            return estimator.score(X, y, treatment, **design)
        return gain_score(y, estimator.predict(X), treatment, control=self.control, **design)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return what scikit-learn should pass to a call."""
        request = MetadataRequest(owner=type(self).__name__)
        for name in METADATA:
            request.score.add_request(param=name, alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """Tell a search without metadata routing to pass the weights on."""
        return True

    def __repr__(self) -> str:
        return f"GainScorer(control={self.control!r})"


gain_scorer = GainScorer()
