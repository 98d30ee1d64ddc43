"""Reusable PTransforms over Arrow record batches."""

from liftline import lazy

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "check": "CheckTrial",
        "evaluate": "EvaluateUplift",
        "prepare": "PrepareTrial",
        "read": "ReadTable",
        "score": "ScoreUplift",
        "write": "WriteParquet",
    },
)
