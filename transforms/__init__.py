"""Reusable PTransforms over Arrow record batches."""

from liftline import lazy

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "recs.count_clicks": "CountClicks",
        "recs.recommend": "Recommend",
        "tables.read": "ReadTable",
        "tables.write": "WriteParquet",
        "uplift.check": "CheckTrial",
        "uplift.evaluate": "EvaluateUplift",
        "uplift.prepare": "PrepareTrial",
        "uplift.score": "ScoreUplift",
    },
)
