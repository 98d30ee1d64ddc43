"""Uplift modelling and debiased recommendation on Apache Beam and TensorFlow."""

from liftline import lazy, recs, uplift
from liftline.demos import demo
from liftline.errors import Failure, UsageError
from liftline.nightly import nightly  # from here on the name is the function's, and no longer its package's

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "artifacts.click_log": "ClickColumns",
        "artifacts.trial": "Trial",
        "ingest.features": "Feature Kind",
        "runtime.result": "Result",
        "simulate": "simulate",
        "uplift.estimator.gain": "gain_score",
        "uplift.estimator.model": "UpliftModel",
        "uplift.estimator.selection": "GainScorer gain_scorer",
    },
)
__all__ += ["Failure", "UsageError", "demo", "nightly", "recs", "uplift"]
