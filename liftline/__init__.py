"""Uplift modelling and debiased recommendation on Apache Beam and TensorFlow."""

from liftline import lazy

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "demonstration": "demo",
        "errors": "Failure UsageError",
        "nights": "nightly",
        "recs": "recs",
        "result": "Result",
        "schemas.click_log": "ClickColumns",
        "schemas.features": "Feature Kind",
        "schemas.trial": "Trial",
        "simulate": "simulate",
        "uplift": "uplift",
    },
)
