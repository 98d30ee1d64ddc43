"""Reusable PTransforms over Arrow record batches."""

from liftline import lazy

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "check": "CheckTrial",
        "count_clicks": "CountClicks",
        "evaluate": "EvaluateUplift",
        "prepare": "PrepareTrial",
        "read": "ReadTable",
        "recommend": "Recommend",
        "score": "ScoreUplift",
        "write": "WriteParquet",
    },
)
